"""What a watched run has shown so far, as figures and as sentences."""

import math
import os
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from benchlib.base import display
from benchlib.base.errors import BenchlibError, counted
from benchlib.watching.causes import Cause, cause_of
from benchlib.watching.evidence import Evidence
from benchlib.watching.record import KINDS, STALLS, START, STEADY, STEP, TURN, Record
from benchlib.watching.trace import write_trace

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from benchlib.advice.diagnosis import Diagnosis

_WORTH_A_FIX = 0.05  # of the loop's time
_SHORTEST_STALL_S, _LEAST_STALL_BATCHES = 0.1, 5


@dataclass(frozen=True)
class RankRun:
    """One rank's part of a run."""

    rank: int
    record: Record
    evidence: Evidence
    workers: int
    is_remote: bool
    batches: int

    @cached_property
    def shortest_stall_s(self) -> float:
        """Workers deliver in bursts, so a wait for as many batches as there are workers is no stall."""
        seconds, counts = self.record.seconds, self.record.counts
        batch_s = seconds[STEP] / max(1, counts[STEP]) + seconds[STEADY] / max(1, counts[STEADY])
        return max(_SHORTEST_STALL_S, max(_LEAST_STALL_BATCHES, 2 * self.workers) * batch_s)

    @cached_property
    def seconds(self) -> dict[str, float]:
        seconds, stalls_s = self.record.seconds, self.record.waits_over(self.shortest_stall_s)[1]
        steady_s = max(0.0, seconds[STEADY] - stalls_s)
        return {START: seconds[START], TURN: seconds[TURN], STEADY: steady_s, STALLS: stalls_s}

    def share(self, kind: str) -> float:
        return self.seconds[kind] / (sum(self.record.seconds.values()) or 1)

    @property
    def cause(self) -> Cause | None:
        if self.share(STEADY) < _WORTH_A_FIX:
            return None
        return cause_of(self.evidence, self.workers, self.is_remote)


def _duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


class Report:
    """How long a training loop has waited for data, and why. Of several ranks, it is about the slowest.

    Attributes:
        waiting: The share of the loop's time that it waited, from 0 to 1.
        seconds: The waits by kind: start-up, turn of an epoch, steady waiting and stalls.
        step_s: The mean time that the loop spent on a batch.
        batches: How many batches it got.
    """

    def __init__(self, runs: Sequence[RankRun], loader: Iterable[Any]) -> None:
        self._runs, self._loader = runs, loader
        self._slowest = max(runs, key=lambda run: run.record.waiting)
        record = self._slowest.record
        self.waiting, self.seconds, self.batches = (
            record.waiting,
            self._slowest.seconds,
            self._slowest.batches,
        )
        self.step_s = record.seconds[STEP] / record.counts[STEP] if record.counts[STEP] else math.nan

    @property
    def slow_rank(self) -> int | None:
        """The rank that waits much longer than most others, and so holds them up."""
        others = [run.record.waiting for run in self._runs if run is not self._slowest]
        if others and self.waiting > 2 * statistics.median(others) + _WORTH_A_FIX:
            return self._slowest.rank
        return None

    @property
    def cause(self) -> str | None:
        """The likely cause of steady waiting, or None if there is little of that.

        It is one of: one slow rank, the main thread, busy cores, too few workers, storage, idle workers
        and unknown.
        """
        if self.slow_rank is not None:
            return "one slow rank"
        return self._slowest.cause.name if self._slowest.cause else None

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each rank, with its seconds of each kind."""
        import pandas as pd

        rows = [
            {"rank": run.rank, "batches": run.batches, "waiting": run.record.waiting, **run.seconds}
            | {"cause": run.cause and run.cause.name}
            for run in self._runs
        ]
        return pd.DataFrame(rows)

    def metrics(self) -> dict[str, float]:
        """Returns plain numbers, for any logger."""
        names = ("start_up_s", "epoch_turns_s", "steady_waiting_s", "stalls_s")
        seconds = {f"data/{name}": self.seconds[kind] for name, kind in zip(names, KINDS, strict=True)}
        return {"data/waiting": self.waiting, "data/step_s": self.step_s, **seconds}

    def _saving(self, kind: str) -> str:
        return f"{_duration(self.seconds[kind])}, or {self._slowest.share(kind):.0%} of the time"

    def _about_stalls(self) -> str:
        record = self._slowest.record
        count, longest = record.waits_over(self._slowest.shortest_stall_s)[0], max(record.longest)
        return (
            f"{counted(count, 'stall')} took {self._saving(STALLS)}. The longest was "
            f"{_duration(longest.seconds)}, at batch {longest.batch:,} of epoch {longest.epoch:,}. Look for "
            "a huge sample, the start of a shard, or a pause of the storage"
        )

    def _headline(self) -> str:
        if not self.batches:
            return "The loop has not had a batch yet"
        who = f"Rank {self._slowest.rank}" if len(self._runs) > 1 else "The loop"
        return f"{who} waits for data {self.waiting:.0%} of the time, over {counted(self.batches, 'batch')}"

    def findings(self) -> list[str]:
        run, sentences = self._slowest, [self._headline()]
        if self.step_s > 0:
            sentences.append(
                f"A step takes {_duration(self.step_s)}. With no waits, training would be "
                f"{1 / (1 - self.waiting):.2f}x as fast"
            )
        if self.slow_rank is not None:
            usual = statistics.median(other.record.waiting for other in self._runs if other is not run)
            sentences.append(f"That one slow rank holds up the others, which wait for data {usual:.0%}")
        if cause := run.cause:
            sentences.append(
                f"Ending the steady waiting would save {self._saving(STEADY)}. The likely cause is: "
                f"{cause.name}. {cause.why}"
            )
        if run.share(TURN) >= _WORTH_A_FIX:
            are_kept = not run.workers or getattr(self._loader, "persistent_workers", False)
            remedy = "Longer epochs" if are_kept else "persistent_workers=True, or longer epochs,"
            sentences.append(
                f"The turns of epochs took {self._saving(TURN)}. {remedy} would save some of that"
            )
        if self.seconds[STALLS]:
            sentences.append(self._about_stalls())
        if run.share(START) >= _WORTH_A_FIX:
            sentences.append(f"Start-up took {self._saving(START)}. It comes only once")
        return [f"{sentence}." for sentence in sentences]

    def __repr__(self) -> str:
        return "\n".join(self.findings())

    def _repr_html_(self) -> str:
        return display.paragraphs(self.findings())

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the share of waiting over time."""
        from benchlib.watching.plot import plot_waiting

        return plot_waiting(self._slowest.record, self._slowest.shortest_stall_s, self._headline(), ax)

    def save_trace(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes each rank's latest 10,000 batches and its longest waits, as JSON that Perfetto opens."""
        write_trace({run.rank: run.record for run in self._runs}, path, overwrite)

    def diagnose(self, **options: Any) -> "Diagnosis":
        """Calls `benchlib.diagnose` on the loader, with the step that was measured. It starts new epochs."""
        from benchlib.advice.diagnose import diagnose

        if not self.step_s > 0:
            raise BenchlibError("No step has been measured yet. Train for a few batches first.")
        return diagnose(self._loader, step=float(f"{self.step_s:.3g}"), **options)
