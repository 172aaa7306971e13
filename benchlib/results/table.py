"""From raw timings to one row per case. Every figure is computed here; results store none of them."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from benchlib.base.errors import BenchlibError
from benchlib.results.ratios import NOISY_RATIO, Ratio, paired_ratio, reference_of
from benchlib.results.records import CaseResult, Repeat, Status
from benchlib.results.shown import Results
from benchlib.results.store import default_folder, read_run, runs_in

NOISY_SPREAD = 0.10  # of the median, for a case that has no other to be divided by
NOISY_OTHER_CPU = 0.15  # of the CPU time taken on the case's cores

COLUMNS = (
    "case", "backend", "reads", "workers", "status", "reason", "rank",
    "images_per_s", "images_per_s_low", "images_per_s_high", "noisy",
    "speedup", "speedup_low", "speedup_high",
    "wait_p50_ms", "wait_p99_ms", "cpu_s_per_image", "peak_memory_mb",
    "setup_s", "first_batch_s", "convert_s", "disk_bytes", "bytes_per_image", "read_amplification",
    "disk_share",
    "pixel_error", "pixel_error_worst", "shuffle_quality",
    "repeats", "cores", "split", "batch_size", "dtype", "copy", "cache", "ranks", "decoder", "workload",
    "original_pixels", "loses", "images_per_s_by_repeat", "images_per_s_by_round",
)  # fmt: skip


def median_interval(values: list[float]) -> tuple[float, float]:
    """Returns the narrowest pair of order statistics that holds the true median with 95% confidence.

    Fewer than six values cannot reach that, and give their range: 75% for three. One value gives NaN.
    """
    ordered, count = sorted(values), len(values)
    if count < 2:
        return math.nan, math.nan
    trim = 0
    while 2 * sum(math.comb(count, k) for k in range(trim + 2)) / 2**count <= 0.05:
        trim += 1
    return ordered[trim], ordered[-1 - trim]


def _median(values: Iterable[float | None]) -> float:
    known = [value for value in values if value is not None]
    return float(np.median(known)) if known else math.nan


def _figures(repeats: Sequence[Repeat]) -> dict[str, float]:
    rates = [repeat.images_per_s for repeat in repeats]
    rate, (low, high) = _median(rates), median_interval(rates)
    waits_ms = 1000 * np.concatenate([repeat.waits_s for repeat in repeats])
    return {
        "images_per_s": rate,
        "images_per_s_low": low,
        "images_per_s_high": high,
        "wait_p50_ms": float(np.percentile(waits_ms, 50)),
        "wait_p99_ms": float(np.percentile(waits_ms, 99)),
        "cpu_s_per_image": _median(r.cpu_s and r.cpu_s / r.images for r in repeats),
        "peak_memory_mb": max(r.peak_memory_bytes for r in repeats) / 1e6,
        "setup_s": _median(r.setup_s for r in repeats),
        "first_batch_s": _median(r.first_batch_s for r in repeats),
    }


def _is_disturbed(case: CaseResult) -> bool:
    # Measured against the wall time as well, since a loader that mostly sleeps takes next to no CPU itself.
    shares = (
        r.other_cpu_s and r.other_cpu_s / max((r.cpu_s or 0) + r.other_cpu_s, r.elapsed_s)
        for r in case.repeats
    )
    return _median(shares) > NOISY_OTHER_CPU


def _against_others(case: CaseResult, cases: Sequence[CaseResult]) -> dict[str, object]:
    """Returns a case's speed-up, and whether it is noisy. A reference is, if no ratio to it is sure."""
    reference, own = reference_of(case, cases), _figures(case.repeats)
    others = [c for c in cases if c is not case and c.status is Status.OK and reference_of(c, cases) is case]
    ratios = [
        paired_ratio(case.rates_by_round, other.rates_by_round)
        for other in others or [reference]
        if other is not case
    ]
    spread = (own["images_per_s_high"] - own["images_per_s_low"]) / own["images_per_s"]
    sure = any(ratio.reach <= NOISY_RATIO for ratio in ratios) if ratios else spread <= NOISY_SPREAD
    speedup = Ratio(1.0, 1.0, 1.0) if reference is case else ratios[0]
    if not case.repeats[0].blocks:  # in a run of version 0.1.0, a round took many seconds
        value = own["images_per_s"] / _figures(reference.repeats)["images_per_s"]
        speedup = Ratio(value, min(speedup.low, value), max(speedup.high, value))
    columns = dict(zip(("speedup", "speedup_low", "speedup_high"), speedup, strict=True))
    return {**own, "noisy": not sure or _is_disturbed(case), **(columns if reference.is_baseline else {})}


def _fed(case: CaseResult) -> dict[str, object]:
    """Returns how well a training step was fed."""
    if not case.step:
        return {}
    named: dict[str, object] = {"step": case.step.name, "emulated": case.step.emulated}
    if case.status is not Status.OK:
        return named
    utilisation = _median(r.step_s and r.step_s / r.elapsed_s for r in case.repeats)
    stall_ms = _median(1000 * float(np.mean(r.waits_s)) for r in case.repeats)
    return {**named, "utilisation": utilisation, "stall_ms": stall_ms, "most_gain": 1 / utilisation}


def _per_rank(case: CaseResult) -> dict[str, object]:
    if case.ranks == 1 or case.status is not Status.OK:
        return {}
    rates = np.median(
        [[r["images"] / r["elapsed_s"] for r in repeat.ranks] for repeat in case.repeats], axis=0
    )
    return {
        "images_per_s_by_rank": tuple(rates.tolist()),
        "slowest_rank": int(rates.argmin()),
        "images_per_s_slowest_rank": rates.min(),
    }


def _decoder(case: CaseResult) -> str:
    counts = sum((Counter(repeat.decoded) for repeat in case.repeats), Counter[str]())
    if len(counts) < 2:
        return "".join(counts)
    return ", ".join(f"{name} {count / counts.total():.1%}" for name, count in counts.most_common())


def _bytes_read(case: CaseResult) -> dict[str, float]:
    """Returns the bytes for an image: what a cold disk delivered, else what is stored, else what was read."""
    from_disk = [r.storage_bytes / r.images for r in case.repeats if r.storage_bytes and case.cache == "cold"]
    # Workers read ahead, so a batch's bytes may fall in the window before its own. In a total that evens out.
    read = sum(r.read_bytes or 0 for r in case.repeats)
    asked = read / sum(r.images for r in case.repeats if r.read_bytes is not None) if read else math.nan
    stored = case.disk_bytes and case.samples and case.disk_bytes / case.samples
    unmapped = case.status is Status.OK and case.format == "hdf5"  # so that every read is counted
    counted = [r for r in case.repeats if r.storage_bytes is not None and r.first_epoch is None]
    wanted = (stored or 0) * sum(r.images for r in counted)
    delivered = sum(r.storage_bytes or 0 for r in counted)
    return {
        "disk_share": delivered / wanted if wanted else math.nan,
        "bytes_per_image": _median(from_disk) if from_disk else stored or asked,
        "read_amplification": asked / stored if unmapped and stored else math.nan,
    }


def _remote(case: CaseResult) -> dict[str, float]:
    firsts = [r.first_epoch for r in case.repeats if r.first_epoch]
    if not firsts:
        return {}
    columns = {"first_epoch_images_per_s": _median(one["images"] / one["elapsed_s"] for one in firsts)}
    for prefix, epochs in (("", [*map(vars, case.repeats)]), ("first_epoch_", firsts)):
        for name in ("requests", "remote_bytes"):
            columns[f"{prefix}{name}_per_image"] = _median(one[name] / one["images"] for one in epochs)
    return columns


def _name(case: CaseResult, cases: Sequence[CaseResult]) -> str:
    """Returns a case's backend, and whatever sets it apart from others beyond `reads` and `workers`."""
    parts = [case.backend, *filter(None, [case.options.get("variant")])]
    peers = [other.options for other in cases if other.backend == case.backend]
    for option, value in case.options.items():
        varies = any(other.get(option, value) != value for other in peers)
        varies |= option == "format" or (option == "disk_cache_gb" and bool(value))  # `reads` shows neither
        if varies and option not in ("variant", "workers", "encoding", "size"):
            parts.append(f"{option}={value}")
    if any(other.cache != case.cache for other in cases):
        parts.append(f"cache={case.cache}")
    if case.step and any(other.step != case.step for other in cases):
        parts.append(f"step={case.step.name}")
    return " ".join(parts)


def _row(case: CaseResult, cases: Sequence[CaseResult]) -> dict[str, object]:
    described = {**case.settings, **vars(case.verification), **vars(case)}
    return {
        **case.options,
        **{name: described[name] for name in COLUMNS if name in described},
        "case": _name(case, cases),
        "status": str(Status.SKIPPED if case.status is Status.PENDING else case.status),
        "repeats": len(case.repeats),
        "noisy": False,
        **(_against_others(case, cases) if case.status is Status.OK else {}),
        "images_per_s_by_repeat": tuple(repeat.images_per_s for repeat in case.repeats),
        "images_per_s_by_round": tuple(None if math.isnan(rate) else rate for rate in case.rates_by_round),
        "original_pixels": case.gives_original_pixels,
        "loses": ", ".join(case.verification.loses or ["detail"] * (not case.gives_original_pixels)),
        **({"caveats": "; ".join(case.verification.caveats)} if case.verification.caveats else {}),
        **({} if case.verification.agreement is None else {"agreement": case.verification.agreement}),
        **(
            {"samples_used": case.samples_used, "dataset_samples": case.dataset.samples}
            if case.samples_used
            else {}
        ),
        "decoder": _decoder(case),
        **_bytes_read(case),
        **({"index_s": case.index_s, "index_bytes": case.index_bytes} if case.index_bytes else {}),
        **_remote(case),
        **_fed(case),
        **_per_rank(case),
    }


def table_of(cases: Sequence[CaseResult]) -> pd.DataFrame:
    table = pd.DataFrame([_row(case, cases) for case in cases])
    table = table.reindex(columns=[*COLUMNS, *(name for name in table.columns if name not in COLUMNS)])
    figures = list(COLUMNS[COLUMNS.index("images_per_s") : COLUMNS.index("repeats")])
    figures.remove("noisy")
    table[figures] = table[figures].astype(float)
    workloads = list(dict.fromkeys(case.workload for case in cases))
    table["workload"] = [workloads.index(case.workload) for case in cases]
    rates = table["images_per_s"]
    table["rank"] = rates.groupby(table["workload"]).rank(ascending=False, method="min").astype("Int64")
    return Results.of(table)


def read_results(path: str | os.PathLike[str] | None = None) -> pd.DataFrame:
    """Returns the table of a stored run: a file, a run's id, or a folder's newest (by default your own).

    `table.attrs` holds the file's `path`, and the run's `machine`, `libraries`, `method` and `cases`.
    """
    file = runs_in(default_folder() if path is None else Path(path).expanduser())[-1]
    content = read_run(file)
    try:
        table = table_of([CaseResult.from_json(case) for case in content["cases"]])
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
