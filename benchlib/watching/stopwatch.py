"""Times the waits and steps of a training loop, on the CPU or on the GPU."""

import time
from collections import deque
from typing import Any, NamedTuple

import torch

from benchlib.loading.ranks import own_gpu
from benchlib.watching.record import Record, Span


class Moment(NamedTuple):
    clock_s: float
    event: Any  # CUDA's, once the process uses it


class Stopwatch:
    """Adds spans to a `Record`.

    A GPU works through its queue while the CPU waits for a batch, so only the time that it stands idle is a
    wait. That is the time between two CUDA events. They are read once they have passed, and never waited for.
    """

    def __init__(self) -> None:
        self.record = Record()
        self.began_s: float | None = None
        self._on_gpu = deque[tuple[Span, Any, Any]]()

    def now(self) -> Moment:
        event = None
        if torch.cuda.is_initialized():
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(own_gpu()))
        moment = Moment(time.perf_counter(), event)
        if self.began_s is None:
            self.began_s = moment.clock_s
        return moment

    def add(self, kind: str, start: Moment, end: Moment, epoch: int, batch: int) -> None:
        assert self.began_s is not None
        span = Span(end.clock_s - start.clock_s, start.clock_s - self.began_s, kind, epoch, batch)
        if start.event is None or start.event.device != end.event.device:
            self.record.add(span)
        else:
            self._on_gpu.append((span, start.event, end.event))
            self.collect()

    def collect(self) -> None:
        """Adds the spans that the GPU has finished."""
        while self._on_gpu and self._on_gpu[0][1].query() and self._on_gpu[0][2].query():
            span, start, end = self._on_gpu.popleft()
            self.record.add(span._replace(seconds=max(0.0, start.elapsed_time(end) / 1000)))
