"""A table of results for people: its columns formatted, and its findings in sentences."""

import math
from typing import Any

import numpy as np
import pandas as pd

from benchlib.results.records import BASELINE, WARM_DISK_SHARE, CaseResult
from benchlib.results.rows import cases_of, ratio_of

_FORMATS = {
    "wait_p50_ms": ("wait p50 ms", "{:,.1f}"),
    "wait_p99_ms": ("wait p99 ms", "{:,.1f}"),
    "cpu_ms": ("CPU ms/image", "{:.2f}"),
    "peak_memory_mb": ("memory MB", "{:,.0f}"),
    "setup_s": ("set-up s", "{:.1f}"),
    "first_batch_s": ("first batch s", "{:.1f}"),
    "convert_s": ("convert s", "{:.1f}"),
    "disk_mb": ("disk MB", "{:,.0f}"),
}
_REMOTE_FORMATS = {
    "first_epoch_images_per_s": ("first epoch", "{:,.0f}", 1),
    "requests_per_image": ("requests /image", "{:.2f}", 1),
    "remote_bytes_per_image": ("kB fetched /image", "{:,.0f}", 1000),
}


def ranked(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the cases that were verified and timed, fastest first."""
    return table[table["status"] == "ok"].sort_values("images_per_s", ascending=False)


def originals_first(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the timed cases that give the original pixels, then the lossy copies, each fastest first."""
    return ranked(table).sort_values("original_pixels", ascending=False, kind="stable")


def speedup_text(row: pd.Series) -> str:
    value, low, high = row[["speedup", "speedup_low", "speedup_high"]]
    pattern = "{:.2f}" if value < 10 else "{:.1f}"
    reach = f" ({pattern} to {pattern})".format(low, high) if low < high else ""
    return "" if pd.isna(value) else f"{pattern.format(value)}x{reach}"


def pixels_text(row: pd.Series) -> str:
    """Returns what a case's pixels cost."""
    loses = f"it loses {row['loses']}: " if row["loses"] else ""
    judged = f", and the judge agrees on {row['agreement']:.1%}" if pd.notna(row.get("agreement")) else ""
    return f"{loses}its evaluation pixels are {row['pixel_error']:.1f}/255 from torchvision's{judged}"


def workers_text(count: Any) -> str:
    return "" if pd.isna(count) else f"{count:.0f} worker{'' if count == 1 else 's'}"


def remote_text(row: pd.Series) -> list[str]:
    """Returns one sentence on what a case fetches, if it reads from a URL."""

    def cost(prefix: str) -> str:
        rate, requests = row[f"{prefix}images_per_s"], row[f"{prefix}requests_per_image"]
        size = row[f"{prefix}remote_bytes_per_image"] / 1000
        return f"{rate:,.0f} images/s, with {requests:.2f} requests and {size:,.0f} kB per image"

    if pd.isna(row.get("first_epoch_images_per_s")):
        return []
    return [f"In its first epoch, {label(row)} gives {cost('first_epoch_')}. Later ones give {cost('')}."]


def label(row: Any) -> str:
    return f"{row['case']} on {row['reads']}" if row["reads"] else str(row["case"])


def two_line_label(row: Any) -> str:
    return f"{row['case']}\n{', '.join(filter(None, [row['reads'], workers_text(row['workers'])]))}"


def interval(row: pd.Series) -> str:
    low, high = row["images_per_s_low"], row["images_per_s_high"]
    return "one repeat" if pd.isna(low) else f"{low:,.0f} to {high:,.0f}" + " (noisy)" * bool(row["noisy"])


def error_bars(rows: pd.DataFrame) -> np.ndarray:
    """Returns the intervals as Matplotlib takes them."""
    rate = rows["images_per_s"]
    return np.nan_to_num([rate - rows["images_per_s_low"], rows["images_per_s_high"] - rate])


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the timed cases as text, as `originals_first` orders them. `not_timed` has the others."""
    rows = originals_first(table).assign(
        cpu_ms=lambda t: 1000 * t["cpu_s_per_image"], disk_mb=lambda t: t["disk_bytes"] / 1e6
    )
    shown = rows[["rank", "case", "reads", "workers"]].copy()
    shown["images/s"] = [f"{row['images_per_s']:,.0f}" + " (noisy)" * bool(row["noisy"]) for row in rows.iloc]
    if (rows["speedup"] > 0).any():
        shown["speed-up"] = [speedup_text(row) for row in rows.iloc]
    else:
        shown["interval"] = [interval(row).removesuffix(" (noisy)") for row in rows.iloc]
    for column, (title, pattern, unit) in _REMOTE_FORMATS.items():
        if column in rows:
            shown[title] = ["" if pd.isna(value) else pattern.format(value / unit) for value in rows[column]]
    shown["loses"] = rows["loses"].replace("", "nothing")
    shown["pixel error /255"] = rows["pixel_error"].map(
        lambda error: "" if pd.isna(error) else f"{error:.2f}"
    )
    if "agreement" in rows:
        shown["agreement"] = rows["agreement"].map("{:.1%}".format)
    if (rows["ranks"] > 1).any():
        shown["per rank"] = [
            ", ".join(f"{rate:,.0f}" for rate in rates) for rates in rows["images_per_s_by_rank"]
        ]
        shown["slowest rank"] = rows["slowest_rank"].astype(int)
    if "utilisation" in rows and rows["utilisation"].notna().any():
        shown["utilisation"] = ["" if pd.isna(share) else f"{share:.0%}" for share in rows["utilisation"]]
    for column, (title, pattern) in _FORMATS.items():
        shown[title] = ["" if pd.isna(value) else pattern.format(value) for value in rows[column]]
    return shown.reset_index(drop=True)


def not_timed(table: pd.DataFrame) -> list[str]:
    others = table[table["status"] != "ok"]
    return list(
        dict.fromkeys(f"{row['status']}: {label(row)}: {row['reason']}" for _, row in others.iterrows())
    )


def _contenders(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the cases that lead, and the copies that stand apart. All have the table's first workload."""
    rows = ranked(table)
    rows = rows[rows["workload"] == rows["workload"].min()]
    originals = rows["original_pixels"].astype(bool)
    return (rows[originals], rows[~originals]) if originals.any() else (rows, rows[:0])


def headline(table: pd.DataFrame) -> str:
    """Names a winner only among cases that do the same work and, if any does, give the original pixels."""
    leading, copies = _contenders(table)
    if leading.empty:
        return "No case was timed"
    kinds = ranked(table)["workload"].nunique()
    among = "With the original pixels, " * bool(len(copies))
    return among + _winner(leading) + f", in the first of {kinds} workloads" * (kinds > 1)


def _winner(rows: pd.DataFrame) -> str:
    """Returns a sentence that names a winner only if its ratio to the runner-up is clear of 1."""
    rows = rows.drop_duplicates(["case", "reads"])
    best = rows.iloc[0]
    rate = f"{best['images_per_s']:,.0f} images/s"
    gain = f", {speedup_text(best)} textbook PyTorch" if best["speedup"] > 1 else ""
    if len(rows) == 1:
        return f"{label(best)} delivers {rate}{gain}"
    lead = ratio_of(best, second := rows.iloc[1])
    if math.isnan(lead.low) or (lead.low <= 1 and min(best["repeats"], second["repeats"]) < 2):
        return f"{label(best)} led with {rate}, in a single repeat: too few to tell"
    if lead.low <= 1:
        return f"{label(best)} and {label(second)} are too close to call, at up to {rate}"
    return f"{label(best)} is fastest: {rate}{gain}"


def _conversion_text(
    row: pd.Series, doing: str = "Converting", seconds: str = "convert_s", size: str = "disk_bytes"
) -> str:
    sampled = pd.notna(row.get("samples_used"))
    scale = row["dataset_samples"] / row["samples_used"] if sampled else 1
    cost = f"{scale * row[seconds]:,.1f} s and {scale * row[size] / 1e6:,.0f} MB"
    return f"{doing} all images would take about {cost}" if sampled else f"{doing} took {cost}"


def conclusion(table: pd.DataFrame) -> list[str]:
    rows, (leading, copies), sentences = ranked(table), _contenders(table), [headline(table) + "."]
    if rows.empty:
        return sentences
    best = leading.iloc[0]
    sentences += remote_text(best)
    if best["convert_s"] > 0:
        sentences.append(f"{label(best)} reads a copy, and {pixels_text(best)}. {_conversion_text(best)}.")
    if best.get("index_bytes", 0) > 0:
        cost = _conversion_text(best, "Indexing", "index_s", "index_bytes")
        sentences.append(
            f"That is with the index of the JPEGs that {best['case']} builds in its first epoch. {cost}."
        )
    if len(copies):
        copy = copies.iloc[0]
        sentences.append(
            f"Among lossy copies, {_winner(copies)}. But {pixels_text(copy)}. {_conversion_text(copy)}."
        )
    if "samples_used" in rows and (sampled := rows.dropna(subset="samples_used")).size:
        used, whole = sampled.iloc[0][["samples_used", "dataset_samples"]]
        sentences.append(
            f"Only {used:,.0f} of the {whole:,.0f} images, evenly spread, were converted and timed "
            "(`sample`)."
        )
    for row in rows.dropna(subset="caveats").drop_duplicates("case").iloc if "caveats" in rows else ():
        sentences.append(f"With {row['case']}, {row['caveats']}.")
    if best["ranks"] > 1:
        sentences.append(
            f"That is the total of {best['ranks']} ranks. Training goes at the pace of the slowest, which is "
            f"rank {best['slowest_rank']:.0f} with {best['images_per_s_slowest_rank']:,.0f} images/s."
        )
    if rows["decoder"].str.startswith("imagecodecs").any():
        sentences.append("Most JPEGs are not baseline ones. native is faster on those with libjpeg-turbo 3.")
    if from_disk := int(((rows["cache"] == "warm") & (rows["disk_share"] > WARM_DISK_SHARE)).sum()):
        sentences.append(
            f"{from_disk} of {len(rows)} cases waited for the disk, since their data could not be kept in "
            "the page cache. To compare them on equal terms, give a smaller `sample`, or cache='cold'."
        )
    if rows["repeats"].max() < 2:
        sentences.append(
            "One repeat is too few to tell how far these figures can be trusted. Raise `repeats`."
        )
    elif noisy := int(rows["noisy"].sum()):
        sentences.append(
            f"{noisy} of {len(rows)} figures are noisy. Close other programs, or raise `seconds`."
        )
    if not (rows["speedup"] > 0).any():
        sentences.append(f"There are no speed-ups, since the baseline ({' '.join(BASELINE)}) was not timed.")
    return sentences


def how_to_ask_for_more(backend: object) -> list[str]:
    more = "To add WebDataset, LitData, Hugging Face datasets, SPDL and stock FFCV, give backend all."
    return [more] * (backend == "usual")


def code_for_fastest(table: pd.DataFrame, source: str, root: str | None = None) -> str:
    return code_for(cases_of(table)[_contenders(table)[0].index[0]], source, root)


def code_for(case: CaseResult, source: str, root: str | None = None) -> str:
    """Returns the call that gives a stored case's loader."""
    options = {"backend": case.backend, **({"root": root} if root else {}), **case.options}

    def written(name: str, value: Any) -> str:
        if name.endswith("transform"):  # results hold a function's name
            return str(value)
        return f"benchlib.Recipe(**{value!r})" if isinstance(value, dict) else repr(value)

    arguments = [f"{name}={written(name, value)}" for name, value in options.items()]
    return f"benchlib.load({', '.join([repr(source), *arguments])})"
