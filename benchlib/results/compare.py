"""Stored runs side by side: one tidy table of them, what changed between two, and a gate for CI."""

import os
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from benchlib.errors import BenchlibError, check_choice, check_positive
from benchlib.results.ratios import surely_differ
from benchlib.results.records import CaseResult, Status, Workload
from benchlib.results.store import default_folder, runs_in
from benchlib.results.summary import label
from benchlib.results.table import cases_of, read_results

Run: TypeAlias = str | os.PathLike[str] | pd.DataFrame

LEAST_REPEATS = 3  # fewer say too little of the noise
_NOT_IDENTITY = (*(field.name for field in fields(Workload)), "image_size", "workers", "seed")
# An option that is given at its default makes no other loader.
DEFAULTS = {
    "on_error": "raise",
    "unlabelled": False,
    "exif": True,
    "jpeg_index": True,
    "mode": "disk",
    "variant": "tuned",
    "shuffle_buffer": 1000,
    "quality": 90,
    "resizer": "bilinear",
    "layout": "nhwc",
    "chunk": 1,
    "size": "auto",
    "preshuffle_seed": 0,
    "with_index": False,
    "sampling": "shuffle",
}


def _machine(table: pd.DataFrame) -> str:
    machine = table.attrs["machine"]
    return ", ".join([machine["cpu"], f"{machine['cores']} cores", *dict.fromkeys(machine["gpus"])])


def collect_results(*paths: str | os.PathLike[str], on_error: str = "raise") -> pd.DataFrame:
    """Every case of every run in these files and folders (default: your own runs), oldest first.

    It has the columns of `run`, after `run`, `started`, `machine`, `dataset` and `fingerprint`, and then
    `finished`. With `on_error="skip"`, unreadable files are left out, and listed in `attrs["skipped"]`.
    """
    check_choice("on_error", on_error, ("raise", "skip"))
    files = dict.fromkeys(
        f.resolve() for path in paths or [default_folder()] for f in runs_in(Path(path).expanduser())
    )
    tables, skipped = [], []
    for file in files:
        try:
            table = read_results(file)
        except BenchlibError as error:
            if on_error == "raise":
                raise
            skipped.append(str(error))
            continue
        datasets = [case.dataset for case in cases_of(table)]
        about = {
            "run": file.stem,
            "started": pd.Timestamp(table.attrs["started"]),
            "machine": _machine(table),
        }
        about |= {
            "dataset": [d.name for d in datasets],
            "fingerprint": [d.fingerprint for d in datasets],
        }
        last = {"finished": table.attrs["finished"], "path": str(file)}
        table.attrs = {}
        tables.append(pd.concat([pd.DataFrame(about), table], axis=1).assign(**last))
    if not tables:
        raise BenchlibError("No results could be read.\n" + "\n".join(skipped))
    tidy = pd.concat(tables, ignore_index=True).sort_values("started", kind="stable", ignore_index=True)
    tidy.attrs["skipped"] = skipped
    return tidy


def _table(run: Run) -> pd.DataFrame:
    table = run if isinstance(run, pd.DataFrame) else read_results(run)
    if "cases" not in table.attrs:
        raise BenchlibError("This table is not one run. Give what run or read_results returned, or a path.")
    return table


def _loader(case: CaseResult) -> object:
    """What makes two cases the same loader."""
    return (
        case.backend,
        case.workers,
        {
            name: value
            for name, value in case.options.items()
            if name not in _NOT_IDENTITY and value != DEFAULTS.get(name)
        },
    )


def _differences(old: CaseResult, new: CaseResult) -> list[str]:
    other_copy = old.reads != new.reads or (None not in (old.fit, new.fit) and old.fit != new.fit)
    return old.workload.differences(new.workload) + ["reads"] * other_copy


def _verdict(old: pd.Series, new: pd.Series, differs: list[str], threshold: float, comparisons: int) -> str:
    if old["status"] == "ok" and new["status"] == "failed":
        return "broken"
    if old["status"] != "ok" or new["status"] != "ok":
        return "not timed"
    if differs:
        return "not comparable"
    if min(old["repeats"], new["repeats"]) < LEAST_REPEATS:
        return "too few repeats"
    change = new["images_per_s"] / old["images_per_s"] - 1
    if abs(change) < threshold:
        return "same"
    if not surely_differ(old["images_per_s_by_repeat"], new["images_per_s_by_repeat"], comparisons):
        return "within noise"
    return "faster" if change > 0 else "slower"


def _pairs(old: pd.DataFrame, new: pd.DataFrame) -> Iterable[tuple[Any, Any]]:
    """Row labels. Cases that agree in everything pair off first, and either may be None."""
    cases = cases_of(old), cases_of(new)
    candidates = sorted(
        (len(_differences(cases[0][a], cases[1][b])), a, b)
        for a in old.index
        for b in new.index
        if _loader(cases[0][a]) == _loader(cases[1][b])
    )
    partner: dict[Any, Any] = {}
    for _, a, b in candidates:
        if b not in partner and a not in partner.values():
            partner[b] = a
    return [(partner.get(b), b) for b in new.index] + [
        (a, None) for a in old.index if a not in partner.values()
    ]


def compare(old: Run, new: Run, *, threshold: float = 0.10) -> pd.DataFrame:
    """Sets two runs side by side, with a row for each case.

    `verdict` is `faster` or `slower` only where chance cannot explain the `change`. Where the data or the
    workload differ, it is `not comparable`, and `differs` says in what.

    Args:
        old: A table from `run`, a results file, a run's id, or a folder for its newest run.
        new: Likewise.
        threshold: The smallest change that counts.
    """
    old, new, threshold = _table(old), _table(new), check_positive("threshold", threshold)
    rows, old_cases, new_cases = [], cases_of(old), cases_of(new)
    pairs = list(_pairs(old, new))
    comparisons = sum(
        None not in (a, b) and old["status"][a] == new["status"][b] == Status.OK for a, b in pairs
    )
    for a, b in pairs:
        row = {
            name: (old.loc[a] if b is None else new.loc[b])[name]
            for name in ("case", "backend", "reads", "workers")
        }
        for side, table, index in (("old", old, a), ("new", new, b)):
            for name in ("images_per_s", "images_per_s_low", "images_per_s_high"):
                row[f"{side}_{name}"] = float("nan") if index is None else table.loc[index, name]
        row["change"] = row["new_images_per_s"] / row["old_images_per_s"] - 1
        if a is None or b is None:
            rows.append({**row, "verdict": "only in old" if b is None else "only in new", "differs": ""})
            continue
        differs = _differences(old_cases[a], new_cases[b])
        rows.append(
            {
                **row,
                "verdict": _verdict(old.loc[a], new.loc[b], differs, threshold, comparisons),
                "differs": ", ".join(differs),
            }
        )
    changes = pd.DataFrame(rows)
    was, now = old.attrs["libraries"], new.attrs["libraries"]
    changes.attrs = {
        "threshold": threshold,
        "runs": [
            f"{table.attrs['started']} on {_machine(table)}"
            + " (stopped early)" * (not table.attrs["finished"])
            for table in (old, new)
        ],
        "same_machine": _machine(old) == _machine(new),
        "libraries": {name: (was[name], now[name]) for name in was if name in now and was[name] != now[name]},
    }
    return changes


def check_regression(old: Run, new: Run, *, threshold: float = 0.10) -> pd.DataFrame:
    """Returns `compare`'s table. Raises if a case is slower or broken, or if none could be compared."""
    changes = compare(old, new, threshold=threshold)
    worse = changes[changes["verdict"].isin(["slower", "broken"])]
    if len(worse):
        lines = [
            f"{label(row)}, workers={row['workers']}: "
            + ("fails now" if row["verdict"] == "broken" else f"{row['change']:+.0%}")
            for row in worse.iloc
        ]
        raise BenchlibError("Loading has regressed:\n" + "\n".join(lines))
    if not changes["verdict"].isin(["same", "faster", "within noise"]).any():
        causes = ", ".join(dict.fromkeys(filter(None, [*changes["verdict"], *changes["differs"]])))
        raise BenchlibError(
            f"No case can be compared ({causes}). Measure the same cases on the same data, with at least "
            f"{LEAST_REPEATS} repeats."
        )
    return changes
