"""A table of results for people: its columns formatted, and its findings in sentences."""

from typing import Any

import numpy as np
import pandas as pd

from benchlib.results.records import BASELINE, CaseResult
from benchlib.results.table import cases_of

_FORMATS = {
    "speedup": ("speed-up", "{:.2f}x"),
    "wait_p50_ms": ("wait p50 ms", "{:,.1f}"),
    "wait_p99_ms": ("wait p99 ms", "{:,.1f}"),
    "cpu_ms": ("CPU ms/image", "{:.2f}"),
    "peak_memory_mb": ("memory MB", "{:,.0f}"),
    "setup_s": ("set-up s", "{:.1f}"),
    "first_batch_s": ("first batch s", "{:.1f}"),
    "convert_s": ("convert s", "{:.1f}"),
    "disk_mb": ("disk MB", "{:,.0f}"),
    "pixel_error": ("pixel error /255", "{:.2f}"),
}


def ranked(table: pd.DataFrame) -> pd.DataFrame:
    """The cases that were verified and timed, fastest first."""
    return table[table["status"] == "ok"].sort_values("images_per_s", ascending=False)


def workers_text(count: Any) -> str:
    return "" if pd.isna(count) else f"{count:.0f} worker{'' if count == 1 else 's'}"


def label(row: Any) -> str:
    return f"{row['case']} on {row['reads']}" if row["reads"] else str(row["case"])


def two_line_label(row: Any) -> str:
    return f"{row['case']}\n{', '.join(filter(None, [row['reads'], workers_text(row['workers'])]))}"


def interval(row: pd.Series) -> str:
    low, high = row["images_per_s_low"], row["images_per_s_high"]
    return "one repeat" if pd.isna(low) else f"{low:,.0f} to {high:,.0f}" + " (noisy)" * row["noisy"]


def error_bars(rows: pd.DataFrame) -> np.ndarray:
    """The intervals as Matplotlib takes them."""
    rate = rows["images_per_s"]
    return np.nan_to_num([rate - rows["images_per_s_low"], rows["images_per_s_high"] - rate])


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """The timed cases as text, fastest first. `not_timed` has the others."""
    rows = ranked(table).assign(
        cpu_ms=lambda t: 1000 * t["cpu_s_per_image"], disk_mb=lambda t: t["disk_bytes"] / 1e6
    )
    shown = rows[["rank", "case", "reads", "workers"]].copy()
    shown["images/s"] = rows["images_per_s"].map("{:,.0f}".format)
    shown["interval"] = [interval(row) for _, row in rows.iterrows()]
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


def headline(table: pd.DataFrame) -> str:
    """Names a winner only among cases that do the same work: the first kind, if the table has several."""
    rows = ranked(table)
    if rows.empty:
        return "No case was timed"
    alike, kinds = rows[rows["workload"] == rows["workload"].min()], rows["workload"].nunique()
    return _winner(alike) + f", in the first of {kinds} workloads" * (kinds > 1)


def _winner(rows: pd.DataFrame) -> str:
    """Only when its interval is clear of the runner-up's."""
    rows = rows.drop_duplicates(["case", "reads"])
    best = rows.iloc[0]
    rate = f"{best['images_per_s']:,.0f} images/s"
    if len(rows) == 1:
        return f"{label(best)} delivers {rate}"
    second = rows.iloc[1]
    if pd.isna(best["images_per_s_low"]) or pd.isna(second["images_per_s_high"]):
        return f"{label(best)} led with {rate}, in a single repeat"
    if best["images_per_s_low"] <= second["images_per_s_high"]:
        return f"{label(best)} and {label(second)} are too close to call, at up to {rate}"
    gain = f", {best['speedup']:.1f}x textbook PyTorch" if best["speedup"] > 1 else ""
    return f"{label(best)} is fastest: {rate}{gain}"


def conclusion(table: pd.DataFrame) -> list[str]:
    rows, sentences = ranked(table), [headline(table) + "."]
    if rows.empty:
        return sentences
    alike = rows[rows["workload"] == rows["workload"].min()]
    best, unconverted = alike.iloc[0], alike[alike["convert_s"] == 0]
    if best["convert_s"] > 0:
        sentences.append(
            f"{label(best)} needs a conversion of {best['convert_s']:,.1f} s and "
            f"{best['disk_bytes'] / 1e6:,.0f} MB, and its evaluation pixels are "
            f"{best['pixel_error']:.1f}/255 from torchvision's."
        )
        if not unconverted.empty:
            sentences.append(f"Without converting: {headline(unconverted)}.")
    if best["ranks"] > 1:
        sentences.append(
            f"That is the total of {best['ranks']} ranks. Training goes at the pace of the slowest, which is "
            f"rank {best['slowest_rank']:.0f} with {best['images_per_s_slowest_rank']:,.0f} images/s."
        )
    if rows["decoder"].str.startswith("imagecodecs").any():
        sentences.append("native lacked libjpeg-turbo 3 and used a slower decoder: see `benchlib doctor`.")
    if noisy := int(rows["noisy"].sum()):
        sentences.append(
            f"{noisy} of {len(rows)} figures are noisy. Close other programs, or raise `seconds`."
        )
    if not (rows["speedup"] > 0).any():
        sentences.append(f"There are no speed-ups, since the baseline ({' '.join(BASELINE)}) was not timed.")
    return sentences


def code_for_fastest(table: pd.DataFrame, source: str, root: str | None = None) -> str:
    return code_for(cases_of(table)[ranked(table)["workload"].idxmin()], source, root)


def code_for(case: CaseResult, source: str, root: str | None = None) -> str:
    """The call that gives a stored case's loader."""
    options = {"backend": case.backend, **({"root": root} if root else {}), **case.options}

    def written(name: str, value: Any) -> str:
        if name.endswith("transform"):  # results hold a function's name
            return str(value)
        return f"benchlib.Recipe(**{value!r})" if isinstance(value, dict) else repr(value)

    arguments = [f"{name}={written(name, value)}" for name, value in options.items()]
    return f"benchlib.load({', '.join([repr(source), *arguments])})"
