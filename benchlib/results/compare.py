"""Stored runs side by side: one tidy table of them, what changed between two, and a gate for CI."""

import math
import os
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from benchlib.base.errors import BenchlibError, check_choice, check_positive
from benchlib.results.ratios import Ratio, ratio_of_runs
from benchlib.results.records import CaseResult, Status, Workload
from benchlib.results.rows import cases_of
from benchlib.results.store import default_folder, runs_in
from benchlib.results.summary import label
from benchlib.results.table import read_results

Run: TypeAlias = str | os.PathLike[str] | pd.DataFrame

LEAST_REPEATS = 3  # fewer say too little of the noise
_CHANCE = 0.025  # at each end of a 95% interval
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
# Runs of earlier releases do not name what was then the default.
_IMPLIED: dict[object, dict[str, Any]] = {("hdf5", "crop"): {"encoding": "raw"}}


def _machine(table: pd.DataFrame) -> str:
    machine = table.attrs["machine"]
    return ", ".join([machine["cpu"], f"{machine['cores']} cores", *dict.fromkeys(machine["gpus"])])


def collect_results(*paths: str | os.PathLike[str], on_error: str = "raise") -> pd.DataFrame:
    """Returns every case of every run in these files and folders (default: your own runs), oldest first.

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
    """Returns what makes two cases the same loader."""
    return (
        case.backend,
        case.workers,
        {
            name: value
            for name, value in {**_IMPLIED.get((case.backend, case.fit), {}), **case.options}.items()
            if name not in _NOT_IDENTITY and value != DEFAULTS.get(name)
        },
    )


def _differences(old: CaseResult, new: CaseResult) -> list[str]:
    other_copy = old.reads != new.reads or (None not in (old.fit, new.fit) and old.fit != new.fit)
    return old.workload.differences(new.workload) + ["reads"] * other_copy


def _interval(old: pd.Series, new: pd.Series, chance: float = _CHANCE) -> Ratio:
    if old["status"] != "ok" or new["status"] != "ok" or min(old["repeats"], new["repeats"]) < LEAST_REPEATS:
        return Ratio(math.nan, math.nan, math.nan)
    return ratio_of_runs(old["images_per_s_by_repeat"], new["images_per_s_by_repeat"], chance)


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
    interval = _interval(old, new)
    if abs(change) < threshold and 1 - threshold < interval.low and interval.high < 1 + threshold:
        return "same"
    # Of that many unchanged cases, any is called slower in 1 of 40 tables.
    strict = _interval(old, new, _CHANCE / comparisons)
    if change >= threshold and strict.low > 1:
        return "faster"
    return "slower" if change <= -threshold and strict.high < 1 else "within noise"


def _pairs(old: pd.DataFrame, new: pd.DataFrame) -> Iterable[tuple[Any, Any]]:
    """Pairs two tables' row labels. Cases that agree in everything pair off first, and either may be None."""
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

    `verdict` is `faster` or `slower` only where chance cannot explain the `change`, and `same` only where its
    interval, from `change_low` to `change_high`, is inside the threshold. Where the data or the workload
    differ, it is `not comparable`, and `differs` says in what.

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
        row["change_low"] = row["change_high"] = math.nan
        if a is None or b is None:
            rows.append({**row, "verdict": "only in old" if b is None else "only in new", "differs": ""})
            continue
        differs, interval = _differences(old_cases[a], new_cases[b]), _interval(old.loc[a], new.loc[b])
        row["change_low"], row["change_high"] = interval.low - 1, interval.high - 1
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


def _doubt(row: pd.Series, threshold: float) -> str | None:
    """Returns why a case that the old run timed may be slower now, unless that is ruled out."""
    if row["verdict"] in ("same", "faster") or pd.isna(row["old_images_per_s"]):
        return None
    if row["verdict"] == "within noise":
        is_ruled_out = min(row["change"], row["change_low"]) > -threshold
        return None if is_ruled_out else f"{row['change']:+.0%}, and may be {row['change_low']:+.0%}"
    return ": ".join(filter(None, [row["verdict"], row["differs"]]))


def check_regression(old: Run, new: Run, *, threshold: float = 0.10) -> pd.DataFrame:
    """Returns `compare`'s table. Raises unless a slowdown is ruled out for each case that `old` timed."""
    changes = compare(old, new, threshold=threshold)
    worse = changes[changes["verdict"].isin(["slower", "broken"])]
    if len(worse):
        lines = [
            f"{label(row)}, workers={row['workers']}: "
            + ("fails now" if row["verdict"] == "broken" else f"{row['change']:+.0%}")
            for row in worse.iloc
        ]
        raise BenchlibError("Loading has regressed:\n" + "\n".join(lines))
    doubts = [
        f"{label(row)}, workers={row['workers']}: {doubt}"
        for row in changes.iloc
        if (doubt := _doubt(row, threshold))
    ]
    if doubts or changes["old_images_per_s"].isna().all():
        raise BenchlibError(
            "A slowdown cannot be ruled out:\n"
            + "\n".join(doubts or ["the old run timed no case"])
            + f"\nMeasure the same cases on the same data, with {LEAST_REPEATS} repeats or more, on a quiet "
            "machine. Where noise is the cause, add repeats or raise the threshold."
        )
    return changes
