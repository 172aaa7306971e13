"""What the notebooks call, so that they hold no logic.

compare.ipynb runs without torch, so whatever needs that is imported where it is used.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from benchlib.base.display import tables
from benchlib.base.errors import counted, printable
from benchlib.data.options import SOURCE_ARGUMENTS
from benchlib.data.remote.address import holds_secrets
from benchlib.notebook.settings import parameters as parameters
from benchlib.notebook.settings import tidy as tidy
from benchlib.results import changes as changes
from benchlib.results import summary
from benchlib.results.store import default_folder as default_folder

_RUN_ONLY = (
    "repeats", "seconds", "baseline", "cores", "timeout_s", "results_dir", "progress", "cache", "step",
    "ranks", "sample", "judge",
)  # fmt: skip


def check(arguments: Mapping[str, Any]) -> None:
    """Fails at once for a bad value, and for a backend that was asked for alone and cannot run."""
    from benchlib.bench.cases import backend_asked_alone, expand

    options = {
        name: value for name, value in arguments.items() if name not in (*_RUN_ONLY, "source", "backend")
    }
    cases = expand(arguments["source"], arguments.get("backend", "auto"), options, baseline=False)
    if backend_asked_alone(arguments):
        next(case.plan for case in cases if case.plan).backend.loader_class()


def of_the_images(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those arguments that say how the source is read, and what is done to each image."""
    names = (*SOURCE_ARGUMENTS, "recipe", "image_size", "transform", "seed")
    return {name: value for name, value in arguments.items() if name in names}


def describe_source(arguments: Mapping[str, Any]) -> str:
    from benchlib.data.formats.source import open_source

    lines = []
    splits = arguments.get("split")
    for split in splits if isinstance(splits, list | tuple) else [splits]:
        options = {
            name: arguments[name]
            for name in SOURCE_ARGUMENTS
            if isinstance(arguments.get(name), str | bool | float)
            or (name in ("y", "classes", "palette", "bits", "storage_options") and arguments.get(name))
        }
        samples = open_source(arguments["source"], **options | {"split": split})
        size = float(f"{samples.disk_bytes / len(samples) / 1000:.2g}")
        images = counted(len(samples.in_use()), "image")
        lines.append(f"{samples.split}: {images} {samples.targets}, about {size:,g} kB each")
    return "\n".join(lines)


def verdict(table: pd.DataFrame, arguments: Mapping[str, Any]) -> str:
    """Says which cases failed, and raises if nothing that was asked for ran."""
    from benchlib.bench.runner import check_something_ran

    check_something_ran(table, arguments)
    failed = summary.not_timed(table[table["status"] == "failed"])
    return "\n".join(failed) or "No case failed: each one that ran passed verification."


def display(shown: pd.DataFrame) -> None:
    """Shows a table, with names never taken for HTML. It is plain text too, which nbval compares."""
    from IPython.display import publish_display_data

    text = shown.to_string(index=False)
    publish_display_data({"text/html": tables(shown), "text/plain": text})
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
    figure.savefig(folder / f"{name}.png", dpi=110, bbox_inches="tight")


def locations(table: pd.DataFrame) -> str:
    folder = Path(table.attrs["path"]).with_suffix("")
    # Relative where that is short, so that a shared notebook does not tell where its author keeps things.
    where = os.path.relpath(folder) if folder.is_relative_to(Path.cwd().parent) else folder
    return printable(f"\nResults: {where}.json\nPlots:   {where}/")


def code_for_fastest(table: pd.DataFrame, arguments: Mapping[str, Any]) -> str:
    source, root = ("YOUR URL" if holds_secrets(a) else a for a in map(arguments.get, ("source", "root")))
    access = ", storage_options=storage_options" * bool(arguments.get("storage_options"))
    return f"loader = {summary.code_for_fastest(table, source or '', root)[:-1]}{access})"


def conclude(table: pd.DataFrame, arguments: Mapping[str, Any]) -> str:
    findings = [*summary.conclusion(table), *summary.how_to_ask_for_more(arguments.get("backend"))]
    return "\n".join([*findings, "", code_for_fastest(table, arguments), locations(table)])
