"""How sure a difference between two rates is. docs/method.md explains the rules."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from benchlib.results.records import CaseResult, Status

NOISY_RATIO = 0.05  # how far a ratio's interval may reach to either side
# Two processes that run the same loader differ a little, which no number of blocks in them would show.
_BETWEEN_PROCESSES = 0.015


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


def _open_pairs(cases: Sequence[CaseResult]) -> Iterator[tuple[float, CaseResult, CaseResult]]:
    """Yields each pair of cases whose ratio is still open, after the reach of its interval."""
    timed = [case for case in cases if case.status is Status.OK]
    for case in timed:
        rivals = [
            c
            for c in timed
            if (c.workload, c.workers, c.gives_original_pixels)
            == (case.workload, case.workers, case.gives_original_pixels)
        ]
        reference = reference_of(case, cases)
        leader = max(rivals, key=lambda rival: np.nanmedian(rival.rates_by_round))
        speedup = paired_ratio(case.rates_by_round, reference.rates_by_round)
        if case is not reference and speedup.reach > NOISY_RATIO / 2:
            yield speedup.reach, case, reference
        lag = paired_ratio(case.rates_by_round, leader.rates_by_round)
        if case is not leader and lag.reach > NOISY_RATIO / 2 and not lag.is_clear:
            yield lag.reach, case, leader


def still_open(cases: Sequence[CaseResult]) -> list[int]:
    """Returns the places of the cases that the next round should time, or none if all ratios are clear.

    A ratio is open if it is to the reference and not yet well within `NOISY_RATIO`, or is a tie for the lead.
    A few rounds say little about one case's noise. So all open ratios with the same number of workers get
    a round together, and those go first whose intervals are widest on average.
    """
    reaches, chosen = defaultdict[object, list[float]](list), defaultdict[object, set[int]](set)
    for reach, case, other in _open_pairs(cases):
        reaches[case.workers].append(reach)
        chosen[case.workers] |= {id(case), id(other)}
    workers = max(reaches, key=lambda workers: float(np.mean(reaches[workers])), default=None)
    return [place for place, case in enumerate(cases) if id(case) in chosen[workers]]


def ratio_of_runs(old: Sequence[float], new: Sequence[float], chance: float) -> Ratio:
    """Returns the ratio of two runs' mean repeats. The truth is beyond each end with the `chance` given."""
    sides, freedom = (np.log(old), np.log(new)), len(old) + len(new) - 2
    pooled = sum(side.var() * len(side) for side in sides) / freedom
    reach = stdtrit(freedom, 1 - chance) * math.sqrt(pooled * (1 / len(old) + 1 / len(new)))
    return Ratio(*(math.exp(sides[1].mean() - sides[0].mean() + side * reach) for side in (0, -1, 1)))
