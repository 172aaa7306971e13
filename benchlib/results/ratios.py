"""How sure a difference between two rates is. docs/method.md explains the rules."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from benchlib.results.records import CaseResult, Status

NOISY_RATIO = 0.05  # how far a ratio's interval may reach to either side
# Two processes that run the same loader differ a little, which no number of blocks in them would show.
_BETWEEN_PROCESSES = 0.015
_SHARE_OF_WIDEST = 0.4


class Ratio(NamedTuple):
    value: float
    low: float  # with `high`, the 95% interval. NaN with fewer than two rounds
    high: float

    @property
    def reach(self) -> float:
        return math.sqrt(self.high / self.low) - 1

    @property
    def is_clear(self) -> bool:
        return self.low > 1 or self.high < 1


def paired_ratio(rates: Sequence[float], others: Sequence[float]) -> Ratio:
    """Returns the ratio of two cases, from the rounds in which both had the machine in the same state."""
    logs = np.log([a / b for a, b in zip(rates, others, strict=False) if not math.isnan(a / b)])
    if len(logs) < 2:
        return Ratio(math.exp(logs[0]) if len(logs) else math.nan, math.nan, math.nan)
    reach = math.hypot(
        stdtrit(len(logs) - 1, 0.975) * logs.std(ddof=1) / math.sqrt(len(logs)), _BETWEEN_PROCESSES
    )
    return Ratio(*(math.exp(logs.mean() + side * min(reach, 20)) for side in (0, -1, 1)))


def reference_of(case: CaseResult, cases: Sequence[CaseResult]) -> CaseResult:
    """Returns what a case is divided by: the baseline, or else the first with its workload and workers."""
    alike = [
        c
        for c in cases
        if c.status is Status.OK and c.workers == case.workers and c.workload == case.workload
    ]
    return next((other for other in alike if other.is_baseline), alike[0])


def still_open(cases: Sequence[CaseResult]) -> list[list[int]]:
    """Returns the pairs of cases whose ratio more rounds would make clearer, the least clear first.

    Those are a ratio to the reference that is not yet well within `NOISY_RATIO`, and a tie for the lead.
    Pairs that are far clearer than the least clear one wait for it.
    """
    timed = [case for case in cases if case.status is Status.OK]
    places = {id(c): n for n, c in enumerate(cases)}
    pairs = []
    for case in timed:
        rivals = [
            c
            for c in timed
            if (c.workload, c.workers, c.gives_original_pixels)
            == (case.workload, case.workers, case.gives_original_pixels)
        ]
        leader = max(rivals, key=lambda rival: np.nanmedian(rival.rates_by_round))
        for other in (reference := reference_of(case, cases), leader):
            ratio = paired_ratio(case.rates_by_round, other.rates_by_round)
            if (
                other is not case
                and ratio.reach > NOISY_RATIO * (0.7 if other is reference else 0.5)
                and (other is reference or not ratio.is_clear)
            ):
                pairs.append((ratio.reach, [places[id(case)], places[id(other)]]))
    widest = max((reach for reach, _ in pairs), default=0)
    return [pair for reach, pair in sorted(pairs, reverse=True) if reach >= _SHARE_OF_WIDEST * widest]


def ratio_of_runs(old: Sequence[float], new: Sequence[float], chance: float) -> Ratio:
    """Returns the ratio of two runs' mean repeats. The truth is beyond each end with the `chance` given."""
    sides, freedom = (np.log(old), np.log(new)), len(old) + len(new) - 2
    pooled = sum(side.var() * len(side) for side in sides) / freedom
    reach = stdtrit(freedom, 1 - chance) * math.sqrt(pooled * (1 / len(old) + 1 / len(new)))
    return Ratio(*(math.exp(sides[1].mean() - sides[0].mean() + side * reach) for side in (0, -1, 1)))
