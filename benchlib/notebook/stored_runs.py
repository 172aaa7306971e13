"""Which runs compare.ipynb looks at, and where it exports them."""

from pathlib import Path
from typing import Any

import pandas as pd

from benchlib.base.errors import BenchlibError
from benchlib.notebook import display
from benchlib.results.store import default_folder, runs_in
from benchlib.results.summary import label
from benchlib.results.table import read_results


def results_folders(results: str | None, *runs: str | None) -> list[Any]:
    """Returns the folder that was asked for or the usual one, and any run that is given as a path."""
    paths = [run for run in runs if run and Path(run).expanduser().exists()]
    usual = [] if results or len(paths) == 2 else [default_folder().parent]
    return [*filter(None, [results]), *paths, *usual]


def show_runs(runs: pd.DataFrame) -> None:
    """Shows one line for each run in a table from `collect_results`."""
    lines = []
    for run, rows in runs.groupby("run", sort=False):
        best = rows.sort_values(["original_pixels", "images_per_s"], ascending=False).iloc[0]
        fastest = f"{label(best)}: {best['images_per_s']:,.0f} images/s" if best["status"] == "ok" else ""
        cases = (
            f"{len(rows)}"
            if best["finished"]
            else f"{(rows['status'] == 'ok').sum()} of {len(rows)}, stopped"
        )
        lines.append({"run": run, **best[["machine", "dataset"]], "cases": cases, "fastest": fastest})
    display(pd.DataFrame(lines))
    for problem in runs.attrs["skipped"]:
        print(f"Left out: {problem}")


def _place_of(given: str, runs: pd.DataFrame) -> int:
    if given in runs["run"].to_numpy():
        return int((runs["run"] == given).argmax())
    if not (path := Path(given).expanduser()).exists():
        raise BenchlibError(f"{given} is no file or folder, and none of the runs: {', '.join(runs['run'])}.")
    if not (found := runs["path"] == str(runs_in(path)[-1].resolve())).any():
        read_results(path)  # which says what is wrong with it
    return int(found.argmax())


def two_runs(runs: pd.DataFrame, old: str | None, new: str | None) -> tuple[str, str]:
    """Returns the files of two runs, the earlier first.

    By default they are the last that were not stopped.
    """
    each = runs.drop_duplicates("path").reset_index(drop=True)
    usable = list(each.index[each["finished"]]) if each["finished"].sum() > 1 else list(each.index)
    later = _place_of(new, each) if new else usable[-1]
    earlier = _place_of(old, each) if old else max((n for n in usable if n < later), default=later)
    if earlier == later:
        print("There is no earlier run, so this one is compared with itself.")
    if each["started"][earlier] > each["started"][later]:
        print("The run that was given as old is the later one, so the two have changed places.")
        earlier, later = later, earlier
    return each["path"][earlier], each["path"][later]
