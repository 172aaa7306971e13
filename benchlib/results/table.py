"""From raw timings to one row per case. Every figure is computed here; results store none of them."""

import json
import math
import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchlib.errors import BenchlibError
from benchlib.results.store import default_folder, read_run, runs_in

BASELINE = ("pytorch", "textbook")  # backend and variant

NOISY_SPREAD = 0.10  # of the median
NOISY_OTHER_CPU = 0.15  # of the CPU time taken on the case's cores

COLUMNS = (
    "case", "backend", "reads", "workers", "status", "reason", "rank",
    "images_per_s", "images_per_s_low", "images_per_s_high", "noisy", "speedup",
    "wait_p50_ms", "wait_p99_ms", "cpu_s_per_image", "peak_memory_mb",
    "setup_s", "first_batch_s", "convert_s", "disk_bytes", "bytes_per_image", "read_amplification",
    "pixel_error", "pixel_error_worst", "shuffle_quality",
    "repeats", "cores", "split", "batch_size", "dtype", "copy", "cache", "ranks", "decoder",
)  # fmt: skip

# Cases are ranked against each other only where they deliver the same kind of batch.
_WORKLOAD = ("split", "recipe", "dtype", "device")


def median_interval(values: list[float]) -> tuple[float, float]:
    """The narrowest pair of order statistics that holds the true median with 95% confidence.

    Fewer than six values cannot reach that, and give their range: 75% for three. One value gives NaN.
    """
    ordered, count = sorted(values), len(values)
    if count < 2:
        return math.nan, math.nan
    trim = 0
    while 2 * sum(math.comb(count, k) for k in range(trim + 2)) / 2**count <= 0.05:
        trim += 1
    return ordered[trim], ordered[-1 - trim]


def _median(values: list[float | None]) -> float:
    known = [value for value in values if value is not None]
    return float(np.median(known)) if known else math.nan


def _figures(repeats: list[dict[str, Any]]) -> dict[str, Any]:
    rates = [repeat["images"] / repeat["elapsed_s"] for repeat in repeats]
    rate, (low, high) = _median(list(rates)), median_interval(rates)
    waits_ms = 1000 * np.concatenate([repeat["waits_s"] for repeat in repeats])
    counted = [repeat for repeat in repeats if repeat["cpu_s"] is not None]
    # Measured against the wall time as well, since a loader that mostly sleeps takes next to no CPU itself.
    disturbed = _median(
        [r["other_cpu_s"] / max(r["cpu_s"] + r["other_cpu_s"], r["elapsed_s"]) for r in counted]
    )
    return {
        "images_per_s": rate,
        "images_per_s_low": low,
        "images_per_s_high": high,
        "noisy": not (high - low) / rate <= NOISY_SPREAD or disturbed > NOISY_OTHER_CPU,
        "wait_p50_ms": np.percentile(waits_ms, 50),
        "wait_p99_ms": np.percentile(waits_ms, 99),
        "cpu_s_per_image": _median([repeat["cpu_s"] / repeat["images"] for repeat in counted]),
        "peak_memory_mb": max(repeat["peak_memory_bytes"] for repeat in repeats) / 1e6,
        "setup_s": _median([repeat.get("setup_s") for repeat in repeats]),
        "first_batch_s": _median([repeat["first_batch_s"] for repeat in repeats]),
    }


def _fed(case: dict[str, Any]) -> dict[str, Any]:
    """How well a training step was fed."""
    if not case.get("step"):
        return {}
    named = {"step": case["step"]["name"], "emulated": case["step"]["emulated"]}
    if case["status"] != "ok":
        return named
    utilisation = _median([r["step_s"] / r["elapsed_s"] for r in case["repeats"]])
    stall_ms = _median([1000 * np.mean(r["waits_s"]) for r in case["repeats"]])
    return {**named, "utilisation": utilisation, "stall_ms": stall_ms, "most_gain": 1 / utilisation}


def _per_rank(case: dict[str, Any]) -> dict[str, Any]:
    if case.get("ranks", 1) == 1 or case["status"] != "ok":
        return {}
    rates = np.median(
        [[r["images"] / r["elapsed_s"] for r in rep["ranks"]] for rep in case["repeats"]], axis=0
    )
    return {
        "images_per_s_by_rank": tuple(rates.tolist()),
        "slowest_rank": int(rates.argmin()),
        "images_per_s_slowest_rank": rates.min(),
    }


def _decoder(case: dict[str, Any]) -> str:
    counts = sum((Counter(repeat.get("decoded", {})) for repeat in case["repeats"]), Counter[str]())
    if len(counts) < 2:
        return "".join(counts)
    return ", ".join(f"{name} {count / counts.total():.1%}" for name, count in counts.most_common())


def _bytes_per_image(case: dict[str, Any]) -> float:
    """What the disk delivered with a cold cache; else what is stored; else what was asked for."""
    repeats = case["repeats"]
    if from_disk := [r["storage_bytes"] / r["images"] for r in repeats if r.get("storage_bytes")]:
        return _median(from_disk)
    if case.get("disk_bytes"):
        return case["disk_bytes"] / case["dataset"]["samples"]
    return _median([r["read_bytes"] / r["images"] for r in repeats if r.get("read_bytes")])


def _read_amplification(case: dict[str, Any]) -> float:
    """Bytes read over the bytes that the delivered images take on disk. For HDF5, which maps nothing."""
    if case["status"] != "ok" or case.get("format") != "hdf5":
        return math.nan
    stored = case["disk_bytes"] / case["dataset"]["samples"]
    return _median([r["read_bytes"] / r["images"] / stored for r in case["repeats"] if r.get("read_bytes")])


def _name(case: dict[str, Any], cases: list[dict[str, Any]]) -> str:
    """The backend, and whatever sets the case apart from others beyond `reads` and `workers`."""
    parts = [case["backend"], *filter(None, [case["options"].get("variant")])]
    peers = [other["options"] for other in cases if other["backend"] == case["backend"]]
    for option, value in case["options"].items():
        varies = any(other.get(option, value) != value for other in peers)
        varies |= option == "format"  # `reads` does not show it
        if varies and option not in ("variant", "workers", "encoding", "size"):
            parts.append(f"{option}={value}")
    if len({other.get("cache") for other in cases}) > 1:
        parts.append(f"cache={case['cache']}")
    if case.get("step") and any(other.get("step") != case["step"] for other in cases):
        parts.append(f"step={case['step']['name']}")
    return " ".join(parts)


def _row(case: dict[str, Any], cases: list[dict[str, Any]]) -> dict[str, Any]:
    settings, verification = case.get("settings", {}), case.get("verification", {})
    return {
        **case["options"],
        **{name: settings[name] for name in COLUMNS if name in settings},
        **{name: verification.get(name) for name in ("pixel_error", "pixel_error_worst", "shuffle_quality")},
        **{
            name: case.get(name)
            for name in ("backend", "status", "reason", "cores", "convert_s", "disk_bytes")
        },
        "case": _name(case, cases),
        "reads": case.get("reads", ""),
        "repeats": len(case["repeats"]),
        "noisy": False,
        **(_figures(case["repeats"]) if case["status"] == "ok" else {}),
        "read_amplification": _read_amplification(case),
        "bytes_per_image": _bytes_per_image(case),
        "cache": case.get("cache", "warm"),
        "ranks": case.get("ranks", 1),
        "decoder": _decoder(case),
        **_fed(case),
        **_per_rank(case),
    }


def _key(case: dict[str, Any], settings: tuple[str, ...]) -> str:
    return json.dumps(
        [
            case.get("dataset"),
            [case["options"].get(hook) for hook in ("transform", "batch_transform")],
            case.get("cache"),
            case.get("step"),
            *(case.get("settings", {}).get(name) for name in settings),
        ]
    )


def table_of(cases: list[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame([_row(case, cases) for case in cases])
    table = table.reindex(columns=[*COLUMNS, *(name for name in table.columns if name not in COLUMNS)])
    figures = list(COLUMNS[COLUMNS.index("images_per_s") : COLUMNS.index("repeats")])
    figures.remove("noisy")
    table[figures] = table[figures].astype(float)

    rates = table["images_per_s"]
    table["rank"] = (
        rates.groupby(pd.Series([_key(case, _WORKLOAD) for case in cases]))
        .rank(ascending=False, method="min")
        .astype("Int64")
    )
    is_baseline = [(case["backend"], case["options"].get("variant")) == BASELINE for case in cases]
    alike = [_key(case, (*_WORKLOAD, "batch_size", "workers")) for case in cases]
    table["speedup"] = rates / rates.where(is_baseline).groupby(pd.Series(alike)).transform("max")
    return table


def read_results(path: str | os.PathLike[str] | None = None) -> pd.DataFrame:
    """The table of a stored run: a results file, or the newest run in a folder (default: your own runs).

    `table.attrs` holds the file's `path`, and the run's `machine`, `libraries`, `method` and `cases`.
    """
    file = runs_in(default_folder() if path is None else Path(path).expanduser())[-1]
    content = read_run(file)
    try:
        table = table_of(content["cases"])
        table.attrs = {
            name: content[name] for name in ("started", "finished", "machine", "libraries", "method")
        }
        table.attrs["cases"] = [
            {k: v for k, v in case.items() if k != "repeats"} for case in content["cases"]
        ]
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise BenchlibError(f"{file} is damaged ({error!r}). Run the benchmark again.") from error
    table.attrs["path"] = str(file.absolute())
    return table
