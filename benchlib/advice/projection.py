"""Projects the measured CPU time and bytes of each sample to another machine."""

import math
from dataclasses import dataclass

import pandas as pd

from benchlib.base import display
from benchlib.base.errors import BenchlibError, check_int, check_positive, counted
from benchlib.data.remote.transport import IN_FLIGHT
from benchlib.results.summary import label

_CACHE_SHARE = 0.8  # of the memory
_SLOW_CORE, _FAST_CORE = 0.7, 1.15  # beside the cores that were measured
_STREAMING, _STREAMED_BYTES = ("webdataset", "litdata", "huggingface"), 4e6  # for each request
STEP, CORES, BANDWIDTH, LATENCY = "the step", "the cores", "the bandwidth", "the latency"


@dataclass(frozen=True)
class Machine:
    """The machine to project to. `Diagnosis.project` explains the fields."""

    gpus: int
    cores: int
    memory_gb: float | None
    mb_per_s: float | None
    latency_ms: float

    def __post_init__(self) -> None:
        check_int("gpus", self.gpus, 1)
        check_int("cores", self.cores, 1)
        for name in ("memory_gb", "latency_ms"):
            if getattr(self, name) not in (None, 0):
                check_positive(name, getattr(self, name))
        if self.mb_per_s is not None:
            check_positive("mb_per_s", self.mb_per_s)

    def cached_share(self, data_bytes: float) -> float:
        """Returns the share of the data that the page cache can hold. Data of unknown size gets none."""
        if not self.memory_gb or not data_bytes > 0:
            return 0.0
        return min(1.0, _CACHE_SHARE * 1e9 * self.memory_gb / data_bytes)


def _missed(cached: float) -> float:
    """Returns the share of a shuffled epoch that misses a cache which drops what was used longest ago."""
    return 0.0 if cached == 1 else (1 - cached) * (1 - math.log(1 - cached))


@dataclass(frozen=True)
class _Costs:
    """What one image costs a loader."""

    cpu_s: float
    bytes: float
    requests: float
    reads_ahead: bool  # or else a worker stands still during each request

    @classmethod
    def of(cls, row: pd.Series) -> "_Costs":
        size, requests = row["bytes_per_image"], row.get("requests_per_image", math.nan)
        if not requests > 0:
            requests = size / _STREAMED_BYTES if row["backend"] in _STREAMING else 1
        return cls(row["cpu_s_per_image"], size, requests, bool(row["reads_ahead"]))

    def rates(self, machine: Machine, missed: float, core_speed: float = 1) -> dict[str, float]:
        """Returns the images per second that each resource allows."""
        cpu_s, wait_s = self.cpu_s / core_speed, missed * self.requests * machine.latency_ms / 1000
        rates = {CORES: machine.cores / cpu_s}
        if missed and machine.mb_per_s:
            rates[BANDWIDTH] = 1e6 * machine.mb_per_s / (missed * self.bytes)
        if wait_s and self.reads_ahead:
            rates[LATENCY] = IN_FLIGHT * machine.gpus / wait_s
        elif wait_s:
            rates[LATENCY if wait_s > cpu_s else CORES] = machine.cores / (cpu_s + wait_s)
        return rates


def _projected(row: pd.Series, machine: Machine, step_rate: float, data_bytes: float) -> dict[str, object]:
    costs, cached, wanted = _Costs.of(row), machine.cached_share(data_bytes), machine.gpus * step_rate
    rates = {STEP: wanted} | costs.rates(machine, _missed(cached))
    return {
        **row[["case", "backend", "reads"]],
        "images_per_s": min(rates.values()),
        "images_per_s_low": min(wanted, *costs.rates(machine, float(cached < 1), _SLOW_CORE).values()),
        "images_per_s_high": min(wanted, *costs.rates(machine, 1 - cached, _FAST_CORE).values()),
        "first_epoch_images_per_s": min(wanted, *costs.rates(machine, 1).values()),
        "utilisation": min(rates.values()) / wanted,
        "limit": min(rates, key=rates.__getitem__),
        "cores_per_gpu": costs.cpu_s * step_rate,
        "data_gb": data_bytes / 1e9,
        "fits_in_memory": cached == 1,
    }


class Projection:
    """What each loader would deliver on another machine. It prints as findings.

    Attributes:
        table: A row for each loader, with its `images_per_s` from `images_per_s_low` to `images_per_s_high`,
            its `limit`, the `cores_per_gpu` that would feed the step, and whether it `fits_in_memory`.
        assumptions: What the figures rest on, as sentences.
    """

    def __init__(
        self, measured: pd.DataFrame, yours: object, step_rate: float, samples: float, machine: Machine
    ) -> None:
        """Projects the measured loaders to a machine.

        `yours` is the row to speak of first, `step_rate` one GPU's images/s, and `samples` may be NaN.
        """
        reads_storage = machine.mb_per_s or machine.latency_ms
        measured = measured.dropna(subset=["cpu_s_per_image", *["bytes_per_image"] * bool(reads_storage)])
        if measured.empty:
            raise BenchlibError("No projection: this loader's reads or CPU time could not be measured.")
        rows = [
            _projected(row, machine, step_rate, samples * row["bytes_per_image"]) for row in measured.iloc
        ]
        self.table, self._yours, self._machine = pd.DataFrame(rows, measured.index), yours, machine
        self._originals = measured["original_pixels"]
        self.assumptions = self._assumptions()

    def _assumptions(self) -> list[str]:
        machine = self._machine
        assumptions = [
            "Every GPU runs the step that was given, and the ranks do not wait for each other.",
            "All of the cores load, with a worker each. Keep some more for the training loops.",
            f"A core there is as fast as one here. The range is for {_SLOW_CORE} to {_FAST_CORE} times that.",
        ]
        if not machine.mb_per_s and not machine.latency_ms:
            return [*assumptions, "Storage is no limit, since neither mb_per_s nor latency_ms was given."]
        assumptions.append(
            "An image takes one request, unless it was measured or is streamed. A worker waits for each, but "
            f"native reads up to {IN_FLIGHT} ahead. Requests take no CPU time."
        )
        if not machine.memory_gb:
            return [*assumptions, "Every epoch comes from the storage, since no memory_gb was given."]
        if self.table["data_gb"].isna().any():
            return [*assumptions, "Every epoch comes from the storage, since the data's size is not known."]
        return [*assumptions, f"{_CACHE_SHARE:.0%} of the memory caches the data, and epochs are shuffled."]

    def _about(self, row: pd.Series) -> str:
        sentence = (
            f"{label(row)} would deliver {row['images_per_s']:,.0f} images/s ({row['images_per_s_low']:,.0f} "
            f"to {row['images_per_s_high']:,.0f}), and keep {counted(self._machine.gpus, 'GPU')} "
            f"{row['utilisation']:.0%} busy. The limit is {row['limit']}. Each GPU needs "
            f"{row['cores_per_gpu']:,.1f} cores."
        )
        if not self._machine.memory_gb or not row["data_gb"] > 0:
            return sentence
        fit = "fit" if row["fits_in_memory"] else "do not fit"
        return f"{sentence} Its {row['data_gb']:,.3g} GB {fit} in the page cache."

    def findings(self) -> list[str]:
        """Returns a sentence for the user's own loader, for the best of the original pixels, and the best."""
        ranked = self.table.sort_values(["images_per_s", "cores_per_gpu"], ascending=[False, True]).index
        originals = [row for row in ranked if self._originals[row]]
        rows = [row for row in dict.fromkeys([self._yours, *originals[:1], ranked[0]]) if row in ranked]
        return [f"Projection: {self._about(self.table.loc[row])}" for row in rows]

    def __repr__(self) -> str:
        return "\n".join([*self.findings(), "It assumes:", *(f"- {one}" for one in self.assumptions)])

    def _repr_html_(self) -> str:
        return display.paragraphs([*self.findings(), "It assumes: " + " ".join(self.assumptions)])
