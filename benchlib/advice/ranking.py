"""The rule by which `recommend` picks a loader from measurements, and its reasons in words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import pandas as pd

from benchlib.base.errors import BenchlibError, check_positive
from benchlib.results.records import CaseResult, Status
from benchlib.results.rows import ratio_of
from benchlib.results.summary import label, not_timed, pixels_text, remote_text, workers_text

AS_GOOD = 0.05  # jobs that take at most this much longer than the shortest
OVER_MEMORY = "max_memory_gb"


@dataclass(frozen=True)
class Job:
    samples: int
    epochs: int
    images_per_s: float  # what the training step can take


@dataclass(frozen=True)
class Limits:
    max_disk_gb: float | None = None
    max_memory_gb: float | None = None
    max_pixel_error: float | None = None

    def __post_init__(self) -> None:
        for limit in fields(self):
            value = getattr(self, limit.name)
            try:
                if value is not None and value != 0:
                    check_positive(limit.name, value)
            except BenchlibError:
                raise BenchlibError(f"{limit.name}={value!r} is not valid. Give 0 or more.") from None


def judged(table: pd.DataFrame, cases: Sequence[CaseResult], job: Job, limits: Limits) -> pd.DataFrame:
    """Adds what each case would cost for the whole job, scaled up from the images that it was measured on."""
    scale = job.samples / np.array([case.samples or math.nan for case in cases])
    table = table.copy()
    table["full_convert_s"] = table["convert_s"] * scale
    table["extra_disk_gb"] = (table["disk_bytes"] * scale / 1e9).where(table["convert_s"] != 0, 0.0)
    if "disk_cache_gb" in table:
        kept = np.minimum(table["disk_cache_gb"].astype(float), table["disk_bytes"] * scale / 1e9)
        table["extra_disk_gb"] += kept.fillna(0)
    table["step_images_per_s"] = job.images_per_s
    table["fed"] = table["images_per_s"] >= job.images_per_s
    for column, rate in (("job_s", ""), ("job_s_low", "_high"), ("job_s_high", "_low")):
        rates = table[f"images_per_s{rate}"].fillna(table["images_per_s"]).clip(upper=job.images_per_s)
        first = table.get("first_epoch_images_per_s", rates).fillna(rates).clip(upper=rates)
        table[column] = table["full_convert_s"] + job.samples / first + (job.epochs - 1) * job.samples / rates
    table["over_limit"] = ""
    for limit, values in (
        (OVER_MEMORY, table["peak_memory_mb"] / 1000),
        ("max_pixel_error", table["pixel_error"]),
        ("max_disk_gb", table["extra_disk_gb"]),
    ):
        if (most := getattr(limits, limit)) is not None:
            table.loc[values > most, "over_limit"] = limit
    return table


def in_order_of_merit(table: pd.DataFrame) -> pd.DataFrame:
    """Ranks the options: the cheapest of those that finish about as soon as any, then the others by time.

    Lossy copies come last, unless there is a step that no loader of the original pixels can feed.
    """
    allowed = table[(table["status"] == "ok") & (table["over_limit"] == "")].sort_values("job_s")
    originals = allowed[allowed["original_pixels"].astype(bool)]
    needless = len(originals) and (originals["fed"].any() or np.isinf(allowed["step_images_per_s"]).all())
    wanted = originals if needless else allowed
    good = wanted[wanted["job_s"] <= (1 + AS_GOOD) * wanted["job_s"].min()]
    costs = ["fed", "original_pixels", "extra_disk_gb", "workers", "cpu_s_per_image"]
    return pd.concat(
        [good.sort_values(costs, ascending=[False, False, True, True, True]), allowed.drop(good.index)]
    )


def _option(row: pd.Series) -> str:
    return f"{label(row)} with {workers_text(row['workers'])}"


def ties(ranking: pd.DataFrame) -> tuple[str, ...]:
    """Options that cost no more than the pick and do as well, or that the noise cannot tell from it."""
    pick, others = ranking.iloc[0], ranking.iloc[1:]
    as_cheap = (others["extra_disk_gb"] <= pick["extra_disk_gb"]) & (others["workers"] <= pick["workers"])
    unclear = np.array(
        [ratio_of(row, pick).low <= 1 <= ratio_of(row, pick).high for row in others.iloc], bool
    )
    as_soon = (others["job_s"] <= (1 + AS_GOOD) * pick["job_s"]) | (unclear & as_cheap)
    tied = as_soon & (as_cheap & others["fed"] if pick["fed"] else True)
    tied &= others["original_pixels"] == pick["original_pixels"]
    return tuple(_option(row) for _, row in others[tied].iterrows())


def duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds < 120 else ("min", 60) if seconds < 7200 else ("h", 3600)
    return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"


def why(ranking: pd.DataFrame, job: Job, tied: tuple[str, ...]) -> str:
    pick = ranking.iloc[0]
    rate, need = f"{pick['images_per_s']:,.0f} images/s", f"{job.images_per_s:,.0f}"
    total = f"{job.epochs} epoch{'s' * (job.epochs > 1)} in about {duration(pick['job_s'])}"
    if pick["fed"]:
        reason = f"it delivers {rate} where the step takes {need}, and nothing cheaper keeps up"
    elif math.isinf(job.images_per_s):
        reason = f"at {rate} it loads {total}, and nothing cheaper with the same pixels comes close"
    elif ranking["fed"].any():
        reason = f"its {rate} fall short of the step's {need}, but converting would not pay: it runs {total}"
    else:
        reason = f"nothing reaches the step's {need} images/s, and with {rate} it runs {total}"
    cost = (
        f"Converting takes about {duration(pick['full_convert_s'])} and {pick['extra_disk_gb']:,.2f} GB"
        if pick["convert_s"]
        else f"Its first epoch keeps {pick['extra_disk_gb']:,.2f} GB on local disk"
        if pick["extra_disk_gb"]
        else "It needs no conversion"
    )
    tie = f" It ties with: {'; '.join(tied)}." if tied else ""
    more = tie + _the_other_kind(ranking) + _where(ranking)
    return f"Use {_option(pick)}: {reason}. {cost}, and {pixels_text(pick)}.{more}"


def _where(ranking: pd.DataFrame) -> str:
    """Returns a sentence on how long a job from a URL takes, with a copy on local disk and without."""
    if "first_epoch_images_per_s" not in ranking:
        return ""
    same = ranking[ranking["original_pixels"] == ranking["original_pixels"].iloc[0]]
    local, streamed = (same["job_s"][(same["extra_disk_gb"] > 0) == copies].min() for copies in (True, False))
    weighed = (
        []
        if np.isnan(local + streamed)
        else [f"The job takes {duration(local)} with a copy on local disk, and {duration(streamed)} without."]
    )
    return "".join(f" {sentence}" for sentence in [*remote_text(ranking.iloc[0]), *weighed])


def _the_other_kind(ranking: pd.DataFrame) -> str:
    """Returns what the originals would give in place of a lossy pick, or a copy in place of the originals."""
    pick = ranking.iloc[0]
    others = ranking[ranking["original_pixels"] != pick["original_pixels"]].sort_values("images_per_s")
    if others.empty:
        return ""
    best = others.iloc[-1]
    rate = f"{best['images_per_s']:,.0f} images/s"
    if best["original_pixels"]:
        job = duration(best["job_s"])
        return f" With the original pixels, {_option(best)} reaches {rate}, and the job takes {job}."
    faster = not pick["fed"] and best["images_per_s"] > pick["images_per_s"]
    return f" A copy is faster: {_option(best)} reaches {rate}, but {pixels_text(best)}." * bool(faster)


def cautions(table: pd.DataFrame, cases: Sequence[CaseResult]) -> list[str]:
    missed = table[(table["over_limit"] == "") & np.array([case.status is Status.PENDING for case in cases])]
    found = []
    if len(missed):
        found.append(f"Time ran out before: {'; '.join(map(_option, missed.iloc))}. Raise budget_s.")
    if in_order_of_merit(table)["repeats"].iloc[0] < 3:
        found.append("The pick was timed fewer than three times. Raise budget_s to be sure of it.")
    return found


def why_not(table: pd.DataFrame) -> list[str]:
    over = table["over_limit"] != ""
    return [f"over {row['over_limit']}: {_option(row)}" for row in table[over].iloc] + not_timed(table[~over])


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the options that were timed, as text."""
    rows = table[table["status"] == "ok"]
    shown = rows[["case", "reads", "workers", "repeats"]].copy()
    shown["images/s"] = rows["images_per_s"].map("{:,.0f}".format)
    shown["step fed"] = rows["fed"].map({True: "yes", False: "no"})
    shown["whole job"] = rows["job_s"].map(duration)
    shown["extra GB"] = rows["extra_disk_gb"].map("{:,.2f}".format)
    shown["memory MB"] = rows["peak_memory_mb"].map("{:,.0f}".format)
    shown["pixel error /255"] = rows["pixel_error"].map("{:.2f}".format)
    shown["loses"] = rows["loses"]
    return shown.assign(**{"over limit": rows["over_limit"]})
