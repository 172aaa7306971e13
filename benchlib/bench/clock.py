"""Times the steady state of anything that yields batches. docs/method.md explains the rules."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.bench.counting import images_of
from benchlib.bench.resources import Resources, Usage
from benchlib.results.records import Repeat

_WARMUP_SHARE = 0.25  # of `seconds`, at least
_LEAST_WARMUP_S = 0.3  # unless `seconds` is less
_LEAST_WARMUP_BATCHES = 3  # so that the memory for batches has been touched
_WARMUP_LIMIT = 5  # times `seconds`, so that a very slow loader is not kept for its whole queue
_EPOCH_LIMIT = 10  # times `seconds`: how long to wait for the end of an epoch of unknown length
_NEGLIGIBLE_RESTART = 0.04  # of an epoch. To allow for less would add more noise than it takes away
_LEAST_LEFT = 0.1  # of a window, once a restart is taken out of it
_MOST_BATCHES = 100_000  # per phase; only a list in memory gets here


def wait_for_gpu(images: Any) -> None:
    if getattr(images, "is_cuda", False):
        import torch

        # Not the whole device: that would also wait for the batches being prefetched on other streams.
        torch.cuda.current_stream(images.device).synchronize()


class Clock:
    """Takes batches epoch after epoch, and notes when each arrived."""

    def __init__(
        self,
        loader: Iterable[Any],
        resources: Resources,
        *,
        ahead: int,
        cycle: int,
        on_batch: Callable[[Any, int], None] = lambda batch, position: None,
        on_whole_epoch: Callable[[], None] | None = None,
        step: Callable[[Any], None] | None = None,
        now: Callable[[], float] = time.perf_counter,
    ) -> None:
        """Makes a clock for a loader.

        `ahead` is how many batches the loader can hold ready, and `cycle` how many make one burst.
        """
        self._loader, self._resources, self._ahead, self._cycle = loader, resources, ahead, cycle
        self._on_batch, self._on_whole_epoch, self._step, self._now = on_batch, on_whole_epoch, step, now
        self.before_epoch: Callable[[], None] | None = None  # its time and its usage do not count
        self._paused_s, self._paused_usage = 0.0, np.zeros(len(Usage._fields))
        self._epoch: Iterator[Any] = iter(())
        self._position, self._restarts = 0, 0  # batches so far in this epoch, and epochs so far
        self._epoch_length: int | None = None
        self._restart: Repeat | None = None  # the first burst of an epoch, where that matters
        self._steady_s, self._steady_images = (
            0.0,
            0,
        )  # the waits for all other batches since, and their images
        self._arrivals, self._sizes, self._steps_s = [self.now()], [0], [0.0]
        self._used = np.zeros(len(Usage._fields))
        with suppress(TypeError):  # as a DataLoader raises over a dataset that has no length
            self._epoch_length = len(loader)  # type: ignore[arg-type]

    def now(self) -> float:
        return self._now() - self._paused_s

    def _usage(self) -> np.ndarray:
        return np.array(self._resources.usage()) - self._paused_usage

    def restart(self) -> None:
        if self.before_epoch:
            began, used = self.now(), self._usage()
            self.before_epoch()
            self._paused_usage += self._usage() - used
            self._paused_s += self.now() - began
        self._epoch, self._position, self._restarts = iter(self._loader), 0, self._restarts + 1

    def advance(self) -> None:
        """Raises StopIteration when a new epoch brings nothing."""
        try:
            batch = next(self._epoch)
        except StopIteration:
            if self._on_whole_epoch and self._position:
                self._on_whole_epoch()
            self._epoch_length = self._position or self._epoch_length
            self.restart()
            batch = next(self._epoch)
        images = images_of(batch)
        wait_for_gpu(images)
        self._arrivals.append(self.now())
        self._sizes.append(len(images))
        if self._position >= self._cycle:
            self._steady_s += self._arrivals[-1] - self._arrivals[-2] - self._steps_s[-1]
            self._steady_images += len(images)
        self._on_batch(batch, self._position)
        self._position += 1
        self._steps_s.append(0.0)
        if self._step:
            began = self.now()
            self._step(batch)
            self._steps_s[-1] = self.now() - began

    def start(self) -> None:
        try:
            self.advance()
        except StopIteration:
            raise BenchlibError("The loader yields no batch. Check its data, and drop_last.") from None
        self._used = self._usage()

    def warm_up(self, seconds: float, settle: Callable[[], None]) -> Repeat:
        """Empties the loader's queue, so that no batch made before the clock starts is counted.

        If a window of `seconds` could miss the start of an epoch, and that is slow, it is timed here.
        `settle` waits until the loader is idle.
        """
        began, least_batches = self.now(), max(self._ahead, _LEAST_WARMUP_BATCHES)
        least_s = max(_WARMUP_SHARE * seconds, min(seconds, _LEAST_WARMUP_S))
        for count in range(1, _MOST_BATCHES):
            self.advance()
            elapsed = self._arrivals[-1] - began
            if (count >= least_batches and elapsed >= least_s) or elapsed >= _WARMUP_LIMIT * seconds:
                break
        warm_up, batch_s = self.since(2), elapsed / count
        first_burst = min(self._cycle, max(1, self._ahead))
        most_s = warm_up.first_batch_s - batch_s * first_burst  # that a restart can add
        if hasattr(self._loader, "__next__") or most_s < _NEGLIGIBLE_RESTART * seconds:
            return warm_up
        while self._epoch_length is None and self.now() - began < _EPOCH_LIMIT * seconds:
            self.advance()
        length = self._epoch_length or 0
        if length > self._cycle and seconds < length * batch_s < most_s / _NEGLIGIBLE_RESTART:
            start, self.before_epoch = len(self._arrivals), settle
            self.restart()
            self.before_epoch = None
            for _ in range(self._cycle):
                self.advance()
            self._restart, self._steady_s, self._steady_images = self.since(start), 0.0, 0
        self._used = self._usage()
        return warm_up

    def window(self, seconds: float, least: int = 1) -> Repeat:
        """Ends in the phase that it began in, so that as much work is under way at both ends."""
        start, position, restarts = len(self._arrivals), self._position, self._restarts
        for count in range(1, _MOST_BATCHES):
            self.advance()
            whole_epochs = self._epoch_length is not None and count >= self._epoch_length > 0
            period = self._epoch_length if whole_epochs and self._epoch_length else self._cycle
            long_enough = count >= least and self._arrivals[-1] - self._arrivals[start - 1] >= seconds
            if long_enough and (self._position - position) % period == 0:
                break
        timed = self.since(start)
        if self._restart is None or not self._epoch_length or not self._steady_images:
            return timed
        # Each batch bears its share of a restart, however many of them the window has met.
        usual_s = self._restart.images * self._steady_s / self._steady_images
        extra_s = max(0.0, sum(self._restart.waits_s) - usual_s)
        added_s = extra_s * (count / self._epoch_length - (self._restarts - restarts))
        if timed.elapsed_s + added_s < timed.elapsed_s * _LEAST_LEFT:  # the timed restart was no usual one
            return timed
        return replace(timed, elapsed_s=timed.elapsed_s + added_s, restart_s=added_s)

    def from_an_epochs_start(self, batches: int, seconds: float) -> Repeat:
        """Times that many batches, with the wait for the first.

        Whole epochs repeat until `seconds` are up.
        """
        self._paused_s += self.now() - self._arrivals[-1]
        start, self._used = len(self._arrivals), self._usage()
        whole = batches == self._position == self._epoch_length
        if not whole:
            self.restart()
        while len(self) < start or (whole and self.now() - self._arrivals[start - 1] < seconds):
            for _ in range(batches):
                self.advance()
        return self.since(start)

    @property
    def images(self) -> int:
        return sum(self._sizes)

    def since(self, start: int) -> Repeat:
        """Returns the timing from batch `start` on, counted from 1, with the usage since the last call."""
        times, steps_s = self._arrivals[start - 1 :], self._steps_s[start - 1 : -1]
        if len(times) < 2 or start < 2:
            raise BenchlibError("The loader ran out after one batch. Give one that can be iterated again.")
        earlier, self._used = self._used, self._usage()
        used = Usage(*(self._used - earlier).tolist())
        return Repeat(
            first_batch_s=self._arrivals[1] - self._arrivals[0],
            warmup_batches=start - 1,
            elapsed_s=times[-1] - times[0],
            images=sum(self._sizes[start:]),
            waits_s=[
                round(b - a - step_s, 6) for (a, b), step_s in zip(pairwise(times), steps_s, strict=True)
            ],
            step_s=sum(steps_s) if self._step else None,
            peak_memory_bytes=0,
            cpu_s=used.cpu_s,
            other_cpu_s=max(0.0, used.busy_s - used.cpu_s),
            read_bytes=used.read_bytes,
            storage_bytes=used.storage_bytes,
        )

    def __len__(self) -> int:
        return len(self._arrivals) - 1


def time_batches(
    loader: Iterable[Any],
    resources: Resources,
    *,
    seconds: float,
    ahead: int,
    before_epoch: Callable[[], None] | None = None,
    **pace: Any,
) -> Repeat:
    """Times one repeat of a loader. `pace` is for `Clock`.

    With `before_epoch`, which empties the caches off the clock, a new epoch takes the place of the warm-up.
    """
    clock = Clock(loader, resources, ahead=ahead, **pace)
    clock.start()
    memory = resources.memory_bytes()
    try:
        if before_epoch:
            clock.before_epoch = before_epoch
            clock.restart()
        else:
            clock.warm_up(seconds, resources.wait_until_idle)
        # With a cold start, enough batches that filling the queue weighs little.
        timed = clock.window(seconds, 4 * max(1, ahead) if before_epoch else 1)
    except StopIteration:
        # Its first half has to do as the warm-up.
        timed = clock.since((len(clock) + 1) // 2 + 1)
        return replace(
            timed, cut_short=True, peak_memory_bytes=memory, cpu_s=None, other_cpu_s=None, read_bytes=None
        )
    # Reading a process's memory stalls it, so that is done once the clock has stopped.
    stopped, clock.before_epoch = clock.now(), None
    with suppress(StopIteration):
        for _ in range(ahead + 1):
            memory = max(memory, resources.memory_bytes())
            if clock.now() - stopped > _WARMUP_SHARE * seconds / 2:
                break
            clock.advance()
    return replace(timed, peak_memory_bytes=memory)
