"""Which runs compare.ipynb looks at, and where it exports them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from benchlib.notebook import display
from benchlib.results.compare import collect_results
from benchlib.results.export import export_results
from benchlib.results.store import default_folder
from benchlib.results.summary import label


class StoredRuns:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        given = [arguments[name] for name in ("results", "old", "new") if name in arguments]
        everything = [] if "results" in arguments or len(given) == 2 else [default_folder().parent]
        self.tidy = collect_results(*given, *everything, on_error="skip")
        paths = list(self.tidy["path"].unique())
        self.old, self.new = arguments.get("old", paths[-2:][0]), arguments.get("new", paths[-1])
        self._folder = Path(arguments.get("export_dir", default_folder()))

    def show_runs(self) -> None:
        runs = []
        for run, rows in self.tidy.groupby("run", sort=False):
            best = rows.sort_values("images_per_s", ascending=False).iloc[0]
            fastest = f"{label(best)}: {best['images_per_s']:,.0f} images/s" if best["status"] == "ok" else ""
            runs.append(
                {
                    "run": run,
                    "machine": best["machine"],
                    "dataset": best["dataset"],
                    "cases": len(rows),
                    "fastest": fastest,
                }
            )
        display(pd.DataFrame(runs))
        for problem in self.tidy.attrs["skipped"]:
            print(f"Left out: {problem}")
        if self.old == self.new:
            print("There is one run, so it is compared with itself.")

    def export(self, changes: pd.DataFrame) -> str:
        tables = {"results.csv": self.tidy, "changes.csv": changes, "report.html": [changes, self.tidy]}
        return "\n".join(
            os.path.relpath(export_results(table, self._folder / name)) for name, table in tables.items()
        )
