"""What `diagnose` returns: its figures, and their meaning in sentences."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from benchlib.advice import diagnosis_plots as plots
from benchlib.advice.advice import Advice
from benchlib.advice.projection import Machine, Projection
from benchlib.base import display
from benchlib.base.errors import check_int
from benchlib.results.records import BASELINE
from benchlib.results.summary import label, remote_text, workers_text

_FROM_FREE = ["case", "backend", "reads", "workers", "images_per_s", "cpu_s_per_image", "bytes_per_image"]
_FROM_FED = ["utilisation", "stall_ms", "most_gain"]


def _break_even(free: pd.DataFrame, fed: pd.DataFrame, samples: int) -> pd.Series:
    """Epochs of training after which a conversion has paid, against the best loader that needs none."""
    converts = free["convert_s"] > 0
    if converts.all() or not converts.any():
        return pd.Series(math.nan, free.index)
    best = fed.loc[fed["images_per_s"][~converts].idxmax()]
    saved_s = samples / best["images_per_s"] - samples / fed["images_per_s"]
    # A gain within the noise, or with the step as good as fed already, is none.
    gains = (fed["images_per_s"] > 1.02 * best["images_per_s"]) & ~(
        fed["images_per_s_low"] <= best["images_per_s_high"]
    )
    return (free["convert_s"] / saved_s).where(gains, math.inf).where(converts)


class Diagnosis:
    """`table` has one row per loader, and `stages` its milliseconds per image. It prints as findings."""

    advice: Advice | None = None  # for a user's DataLoader that is the bottleneck

    def __init__(
        self, free: pd.DataFrame, fed: pd.DataFrame, stages: list[dict[str, float]], samples: int | None
    ) -> None:
        """Takes two tables of the same cases: running `free`, and when they have `fed` the step."""
        ok = (free["status"] == "ok") & (fed["status"] == "ok")
        self._others = pd.concat([free, fed])[lambda table: table["status"] != "ok"]
        free, fed = free[ok], fed[ok]
        self._is_baseline = (free.reindex(columns=["backend", "variant"]) == BASELINE).all(axis=1)
        self.step, self.emulated = str(fed["step"].iloc[0]), bool(fed["emulated"].iloc[0])
        # What the step would take in if it never waited.
        self.step_images_per_s = float((fed["images_per_s"] / fed["utilisation"]).median())
        table = pd.concat([free[_FROM_FREE], fed[_FROM_FED]], axis=1)
        table = table.join(free.filter(regex="^first_epoch_|^requests_|^remote_"))
        table["fed_images_per_s"] = fed["images_per_s"]
        table["projected_mb_per_s"] = table["bytes_per_image"] * self.step_images_per_s / 1e6
        table["projected_cores"] = table["cpu_s_per_image"] * self.step_images_per_s
        table["convert_s"] = free["convert_s"]
        table["extra_disk_bytes"] = free["disk_bytes"].where(free["convert_s"] > 0)
        table["break_even_epochs"] = math.nan if samples is None else _break_even(free, fed, samples)
        self._samples = samples
        # native reads ahead from the sources that it reads itself, but cannot for a user's Dataset.
        reads_ahead = (free["backend"] == "native") & free["disk_bytes"].notna()
        self._costs = table.assign(reads_ahead=reads_ahead, original_pixels=free["original_pixels"])
        table.attrs = {name: value for name, value in free.attrs.items() if name != "cases"}
        self.table = table
        self.stages = (1000 * pd.DataFrame(stages, dtype=float)[ok.to_numpy()]).dropna(how="all")
        self.stages = self.stages[[stage for stage in plots.STAGES if stage in self.stages]]

    @property
    def _step(self) -> str:
        return f"{self.step} step{' (emulated)' * self.emulated}"

    @property
    def _yours(self) -> pd.Series:
        """The user's own loader, or else textbook PyTorch, which most start from."""
        usual = self.table[self._is_baseline]
        return (usual if len(usual) else self.table).sort_values("utilisation").iloc[-1]

    @property
    def is_bottleneck(self) -> bool:
        return bool(self._yours["utilisation"] < plots.PASS_MARK)

    def _bottleneck(self) -> str:
        row, verdict = self._yours, "is" if self.is_bottleneck else "is not"
        busy = f"{row['case']} keeps the {self._step} {row['utilisation']:.0%} busy"
        return f"Loading {verdict} the bottleneck: {busy}"

    def _time_goes(self) -> str:
        if self.stages.empty:
            return "None of these pipelines can be taken apart"
        index = self._yours.name if self._yours.name in self.stages.index else self.stages.index[0]
        stages = self.stages.loc[index].dropna()
        return (
            f"{label(self.table.loc[index])} takes {stages.max() / stages.sum():.0%} of its "
            f"{stages.sum():.2g} ms per image to {stages.idxmax()}"
        )

    def _projection(self, column: str, unit: str) -> str:
        known = self.table.dropna(subset=column).sort_values(column)
        if known.empty:
            return "No projection: this loader's reads or CPU time could not be measured"
        low, high = (
            f"{plots.rounded(row[column])} {unit} ({label(row)})" for row in known.iloc[[0, -1]].iloc
        )
        return f"Projection: the {self._step} needs " + (low if len(known) == 1 else f"from {low} to {high}")

    def _bandwidth(self) -> str:
        return self._projection("projected_mb_per_s", "MB/s")

    def _cores(self) -> str:
        return self._projection("projected_cores", "cores")

    def _converting(self) -> str:
        rows = self.table.dropna(subset="break_even_epochs").sort_values("break_even_epochs")
        if rows.empty:
            return "To see whether converting pays, measure loaders with and without it"
        best = rows.iloc[0]
        if math.isinf(best["break_even_epochs"]):
            return (
                "Converting does not pay: no copy trains faster than the best loader of the source as it is"
            )
        return (
            f"Converting pays after {plots.rounded(best['break_even_epochs'])} epochs at the earliest: "
            f"{label(best)}, for {best['extra_disk_bytes'] / 1e6:,.0f} MB of disk"
        )

    def findings(self) -> list[str]:
        yours, best = self._yours, self.table.sort_values(["utilisation", "images_per_s"]).iloc[-1]
        sentences = [
            self._bottleneck(),
            f"Each step waits {yours['stall_ms']:,.1f} ms, and a perfect loader would make training at most "
            f"{yours['most_gain']:.2f}x as fast",
        ]
        if best["utilisation"] > 1.05 * yours["utilisation"]:
            sentences.append(
                f"{label(best)} with {workers_text(best['workers'])} keeps it {best['utilisation']:.0%} busy"
            )
        for row in self.table.loc[list(dict.fromkeys([yours.name, best.name]))].iloc:
            sentences += [sentence.rstrip(".") for sentence in remote_text(row)]
        sentences += [self._time_goes(), self._bandwidth(), self._cores()]
        sentences += [self._converting()] * bool(self.table["convert_s"].notna().any())
        failed = self._others[self._others["status"] == "failed"]
        sentences += dict.fromkeys(f"{label(row)} failed: {row['reason'].rstrip('.')}" for row in failed.iloc)
        return [f"{sentence}." for sentence in sentences]

    def __repr__(self) -> str:
        return "\n".join([*self.findings(), *([repr(self.advice)] if self.advice else [])])

    def _repr_html_(self) -> str:
        remedy = self.advice._repr_html_() if self.advice else ""
        return display.paragraphs(self.findings()) + display.tables(self.readable()) + remedy

    def readable(self) -> pd.DataFrame:
        """Returns `table` as text."""
        rows = self.table.sort_values("images_per_s", ascending=False)
        columns = {
            "images/s alone": (rows["images_per_s"], "{:,.0f}"),
            "utilisation": (rows["utilisation"], "{:.0%}"),
            "stall ms": (rows["stall_ms"], "{:,.1f}"),
            "most gain": (rows["most_gain"], "{:.2f}x"),
            "kB/image": (rows["bytes_per_image"] / 1000, "{:,.1f}"),
            "disk MB": (rows["extra_disk_bytes"] / 1e6, "{:,.0f}"),
            "pays after epochs": (rows["break_even_epochs"], "{:,.1f}"),
        }
        shown = rows[["case", "reads", "workers"]].copy()
        for name, (values, pattern) in columns.items():
            shown[name] = [
                "" if np.isnan(v) else "never" if np.isinf(v) else pattern.format(v) for v in values
            ]
        return shown

    def project(
        self,
        *,
        gpus: int,
        cores: int,
        memory_gb: float | None = None,
        mb_per_s: float | None = None,
        latency_ms: float = 0.0,
        samples: int | None = None,
    ) -> Projection:
        """Returns what each loader would deliver on another machine, and what would limit it.

        Args:
            gpus: How many GPUs it has. Each runs the step.
            cores: Its cores, counted as this machine's are.
            memory_gb: Its memory, for the page cache. Leave it out for a URL, which is not cached there.
            mb_per_s: The bandwidth of its storage.
            latency_ms: How long its storage takes to answer a request.
            samples: How many samples the job there has. By default as many as here.
        """
        machine = Machine(gpus, cores, memory_gb, mb_per_s, latency_ms)
        count = self._samples if samples is None else check_int("samples", samples, 1)
        return Projection(self._costs, self._yours.name, self.step_images_per_s, count or math.nan, machine)

    def plot_utilisation(self, ax: Axes | None = None) -> Axes:
        return plots.utilisation(self.table, self._bottleneck(), ax)

    def plot_stages(self, ax: Axes | None = None) -> Axes:
        return plots.stages(self.table, self.stages, self._time_goes(), ax)

    def plot_bandwidth(self, ax: Axes | None = None) -> Axes:
        return plots.bandwidth(self.table, self.step_images_per_s, self._bandwidth(), ax)

    def plot_cores(self, ax: Axes | None = None) -> Axes:
        return plots.cores(self.table, self._cores(), ax)

    def plot_break_even(self, ax: Axes | None = None) -> Axes:
        return plots.break_even(self.table, self._converting(), ax)
