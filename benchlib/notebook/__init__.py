"""What the notebooks call, so that they hold no logic. Users keep copies of them, so its names must last.

compare.ipynb runs without torch, so whatever needs that is imported where it is used.
"""

import ast
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from benchlib.arguments import argument_of
from benchlib.errors import check_names, printable
from benchlib.limits import usable_cores
from benchlib.results import summary
from benchlib.sources.options import SOURCE_OPTIONS

_RUN_ONLY = (
    "repeats", "seconds", "baseline", "cores", "timeout_s", "results_dir", "progress", "cache", "step",
    "ranks", "sample", "judge",
)  # fmt: skip


def _injected_names() -> list[str]:
    """The names that papermill set. It only warns about one that the notebook does not have."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cells = [cell for cell in (shell.user_ns["In"] if shell else []) if cell.startswith("# Parameters\n")]
    nodes = ast.walk(ast.parse(cells[-1])) if cells else ()
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def parameters(**given: Any) -> dict[str, Any]:
    """Turns a notebook's parameters into arguments. "auto" leaves one to its default, or is a backend.

    With BENCHLIB_QUICK set, as in `make test`, timing is cut to the least that still runs every step.
    """
    check_names("parameter", _injected_names(), given)
    parsed = {name: argument_of(name, value) for name, value in given.items()}
    if parsed.get("workers") == "auto" and "step" not in parsed:  # a diagnosis is of all cores
        ranks = parsed["ranks"] if isinstance(parsed.get("ranks"), int) else 1
        parsed["workers"] = sorted({1, max(1, usable_cores() // max(1, ranks))})
    if plugins := [
        name for name in np.atleast_1d(parsed.pop("plugin", None)).tolist() if name not in (None, "auto")
    ]:
        from benchlib.loading.registry import import_plugins

        import_plugins(plugins)
    if os.environ.get("BENCHLIB_QUICK"):
        least: dict[str, Any] = {
            "repeats": 1,
            "seconds": 0.05,
            "workers": usable_cores(),
            "seeds": 2,
            "steps": 50,
            "budget_s": 1,
            "sample": 64,
            "start": True,
        }
        least |= {
            name: [v[0], v[-1]]
            for name in ("chunk", "compression")
            if isinstance(v := parsed.get(name), list)
        }
        if (
            "step" in parsed or parsed.get("backend") == "all"
        ):  # today's bench.ipynb shows that the others run
            least["backend"] = ["pytorch", "native"]
        parsed |= {name: value for name, value in least.items() if name in parsed}
    return {name: value for name, value in parsed.items() if value != "auto" or name == "backend"}


def check(arguments: Mapping[str, Any]) -> None:
    """Fails at once for a bad value, and for a backend that was asked for alone and cannot run."""
    from benchlib.bench.cases import backend_asked_alone, expand

    options = {
        name: value for name, value in arguments.items() if name not in (*_RUN_ONLY, "source", "backend")
    }
    cases = expand(arguments["source"], arguments.get("backend", "auto"), options, baseline=False)
    if backend_asked_alone(arguments):
        next(case.plan for case in cases if case.plan).backend.loader_class()


def describe_source(arguments: Mapping[str, Any]) -> str:
    from benchlib.formats.source import open_source

    lines = []
    for split in np.atleast_1d(arguments.get("split", "train")).tolist():
        options = {
            name: arguments[name]
            for name in ("root", *SOURCE_OPTIONS)
            if isinstance(arguments.get(name), str | bool | float) or (name == "y" and arguments.get(name))
        }
        samples = open_source(arguments["source"], split, **options)
        size = float(f"{samples.disk_bytes / len(samples) / 1000:.2g}")
        lines.append(f"{split}: {len(samples.in_use()):,} images {samples.targets}, about {size:,g} kB each")
    return "\n".join(lines)


def verdict(table: pd.DataFrame, arguments: Mapping[str, Any]) -> str:
    """Says which cases failed, and raises if nothing that was asked for ran."""
    from benchlib.bench.runner import check_something_ran

    check_something_ran(table, arguments)
    failed = summary.not_timed(table[table["status"] == "failed"])
    return "\n".join(failed) or "No case failed: each one that ran passed verification."


def display(shown: pd.DataFrame) -> None:
    """As plain text too, which nbval compares, and with names never taken for HTML."""
    from IPython.display import publish_display_data

    text = shown.to_string(index=False)
    style = shown.style.hide(axis="index").format(str, escape="html").set_uuid("results")
    style.set_table_styles([{"selector": "td", "props": "white-space: nowrap"}])
    publish_display_data({"text/html": style.to_html(), "text/plain": text})
    if os.environ.get("BENCHLIB_PRINT"):  # `make bench` passes on only what is printed
        print(f"\n{text}\n")


def show(table: pd.DataFrame, readable: Callable[[pd.DataFrame], pd.DataFrame] = summary.readable) -> None:
    display(readable(table))
    for line in summary.not_timed(table):
        print(line)


def save(ax: Axes, table: pd.DataFrame, name: str) -> None:
    """Saves the plot beside the run's results."""
    folder = Path(table.attrs["path"]).with_suffix("")
    folder.mkdir(exist_ok=True)
    figure = ax.get_figure(root=True)
    assert figure is not None
    figure.savefig(folder / f"{name}.png", dpi=110)


def locations(table: pd.DataFrame) -> str:
    folder = Path(table.attrs["path"]).with_suffix("")
    # Relative where that is short, so that a shared notebook does not tell where its author keeps things.
    where = os.path.relpath(folder) if folder.is_relative_to(Path.cwd().parent) else folder
    return printable(f"\nResults: {where}.json\nPlots:   {where}/")


def conclude(table: pd.DataFrame, arguments: Mapping[str, Any]) -> str:
    code = summary.code_for_fastest(table, arguments["source"], arguments.get("root"))
    findings = [*summary.conclusion(table), *summary.how_to_ask_for_more(arguments.get("backend"))]
    return "\n".join([*findings, "", f"loader = {code}", locations(table)])
