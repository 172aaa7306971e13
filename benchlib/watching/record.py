"""The waits and steps of a training run, in memory that does not grow with its length."""

import heapq
import math
from collections import deque
from typing import NamedTuple

START, TURN, STEADY, STALLS = KINDS = ("start-up", "turn of an epoch", "steady waiting", "stalls")
STEP = "step"
_BINS, _FIRST_BIN_S = 512, 0.01
_LATEST, _LONGEST = 20_000, 20  # spans that are kept whole
_BUCKETS_PER_OCTAVE = 8


class Span(NamedTuple):
    """One wait or one step."""

    seconds: float
    start_s: float  # since the run began
    kind: str  # STEP, START, TURN or STEADY. Which waits were stalls shows only afterwards
    epoch: int
    batch: int


class Timeline:
    """The seconds of each kind in bins of time. The bins double in width when they run out."""

    def __init__(self) -> None:
        self.bin_s = _FIRST_BIN_S
        self.bins = {kind: [0.0] * _BINS for kind in (STEP, START, TURN, STEADY)}

    def _widen(self) -> None:
        self.bin_s *= 2
        for kind, bins in self.bins.items():
            merged = [first + second for first, second in zip(bins[::2], bins[1::2], strict=True)]
            self.bins[kind] = merged + [0.0] * len(merged)

    def add(self, span: Span) -> None:
        start, end = span.start_s, span.start_s + span.seconds
        while end >= self.bin_s * _BINS:
            self._widen()
        bins, last = self.bins[span.kind], int(end / self.bin_s)
        for number in range(int(start / self.bin_s), last):
            bins[number] += (number + 1) * self.bin_s - start
            start = (number + 1) * self.bin_s
        bins[last] += end - start


class Record:
    """What is kept of a run's spans: totals, a timeline, a histogram, and the latest and longest spans."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys((STEP, START, TURN, STEADY), 0.0)
        self.counts = dict.fromkeys(self.seconds, 0)
        self.timeline = Timeline()
        self.latest = deque[Span](maxlen=_LATEST)
        self.longest: list[Span] = []  # a heap of the waits within epochs
        self._histogram: dict[int, tuple[int, float]] = {}  # their count and seconds, by their length

    def add(self, span: Span) -> None:
        self.seconds[span.kind] += span.seconds
        self.counts[span.kind] += 1
        self.timeline.add(span)
        self.latest.append(span)
        if span.kind == STEADY and span.seconds > 0:
            bucket = math.floor(_BUCKETS_PER_OCTAVE * math.log2(span.seconds))
            count, seconds = self._histogram.get(bucket, (0, 0.0))
            self._histogram[bucket] = count + 1, seconds + span.seconds
            if len(self.longest) < _LONGEST:
                heapq.heappush(self.longest, span)
            else:
                heapq.heappushpop(self.longest, span)

    @property
    def waiting(self) -> float:
        """The share of the loop's time that it waited, from 0 to 1."""
        total = sum(self.seconds.values())
        return 1 - self.seconds[STEP] / total if total else 0.0

    def waits_over(self, limit_s: float) -> tuple[int, float]:
        """Returns the count and the seconds of the waits within epochs that took about that long or more."""
        over = [(count, seconds) for count, seconds in self._histogram.values() if seconds >= count * limit_s]
        return sum(count for count, _ in over), sum(seconds for _, seconds in over)
