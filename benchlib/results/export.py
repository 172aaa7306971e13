"""`benchlib.export_results`."""

import html
import os
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from benchlib.base.errors import BenchlibError
from benchlib.base.system import atomic
from benchlib.results import changes, summary
from benchlib.results.plots import plot_throughput
from benchlib.results.rows import cases_of
from benchlib.results.style import png_of

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>benchlib report</title>
<style>
body {{ font: 15px/1.4 system-ui, sans-serif; margin: 2em; }}
table {{ border-collapse: collapse; font-size: 13px; }}
th, td {{ border: 0; border-bottom: 1px solid #ccc; padding: 3px 8px;
  text-align: right; white-space: nowrap; }}
img {{ max-width: 100%; }}
</style>
<h1>benchlib report</h1>
{}
</html>
"""


def _text(value: Any) -> Any:
    """Returns a cell that stays text. A spreadsheet would run a name that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def _section(heading: str, sentences: list[str], picture: bytes, shown: pd.DataFrame) -> str:
    paragraphs = "".join(f"<p>{html.escape(sentence)}</p>" for sentence in sentences)
    image = f'<img alt="The table as a chart" src="data:image/png;base64,{b64encode(picture).decode()}">'
    with pd.option_context("display.max_colwidth", None):
        rows = shown.to_html(index=False, escape=True, border=0)
    return f"<h2>{html.escape(heading)}</h2>{paragraphs}{image}{rows}"


def _run_section(heading: str, table: pd.DataFrame) -> str:
    picture = png_of(
        lambda ax: plot_throughput(table, ax), 1.4 + 0.52 * len(table.groupby(["case", "reads"]))
    )
    return _section(
        heading, [*summary.conclusion(table), *summary.not_timed(table)], picture, summary.readable(table)
    )


def _sections(table: pd.DataFrame) -> list[str]:
    if "verdict" in table:
        picture = png_of(lambda ax: changes.plot_changes(table, ax), 1.6 + 0.46 * len(table))
        return [_section("What changed", changes.conclusion(table), picture, changes.readable(table))]
    if "run" not in table:
        names = [case.dataset.name for case in cases_of(table)] if "cases" in table.attrs else []
        datasets = dict.fromkeys(filter(None, names))
        return [_run_section(", ".join(datasets) or "Results", table)]
    return [
        _run_section(
            f"{', '.join(rows['dataset'].dropna().unique())} on {rows['machine'].iloc[0]}, run {run}", rows
        )
        for run, rows in table.groupby("run", sort=False)
    ]


def _is_an_export(path: Path) -> bool:
    """Returns True for a report, or for a CSV file that has the columns of results."""
    with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        start = file.read(10_000)
        columns = set(start.partition("\n")[0].split(","))
        is_results = {"case", "backend", "reads", "workers"} <= columns and bool(
            {"status", "verdict"} & columns
        )
        return is_results or start.startswith(_PAGE[: _PAGE.index("<style>")])
    return False


def export_results(
    tables: pd.DataFrame | list[pd.DataFrame], dest: str | os.PathLike[str], *, overwrite: bool = False
) -> Path:
    """Writes results as a `.csv` file or as an `.html` page, and returns its path.

    Args:
        tables: One from `run`, `collect_results` or `compare`. A page takes a list of them too.
        dest: Its suffix picks the format.
        overwrite: Needed to replace anything but an earlier export.
    """
    path, tables = Path(dest).expanduser().absolute(), tables if isinstance(tables, list) else [tables]
    if not all(isinstance(table, pd.DataFrame) and {"status", "verdict"} & set(table) for table in tables):
        raise BenchlibError("That is no table of results. Give one from run, collect_results or compare.")
    if path.suffix.lower() == ".csv" and len(tables) == 1:
        text = (
            tables[0]
            .drop(columns=["path", "images_per_s_by_repeat", "images_per_s_by_round"], errors="ignore")
            .map(_text)
            .to_csv(index=False)
        )
    elif path.suffix.lower() in (".html", ".htm"):
        text = _PAGE.format("\n".join(section for table in tables for section in _sections(table)))
    else:
        raise BenchlibError(f"Cannot export to {path.name}. End its name in .html or, for one table, .csv.")
    if path.exists() and not overwrite and not _is_an_export(path):
        raise BenchlibError(f"{path} exists, and is no earlier export. To replace it, pass overwrite=True.")
    with atomic(path) as unfinished:
        unfinished.write_text(text, encoding="utf-8", errors="backslashreplace")
    return path
