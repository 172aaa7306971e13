"""Times the steady state of anything that yields batches. docs/method.md explains the rules."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from benchlib.bench.resources import Resources, Usage
from benchlib.errors import BenchlibError
from benchlib.results.records import Repeat

_WARMUP_SHARE = 0.25  # of `seconds`, at least
_WARMUP_LIMIT = 5  # times `seconds`, so that a very slow loader is not kept for its whole queue
_MOST_BATCHES = 100_000  # per phase; only a list in memory gets here


def images_of(batch: Any) -> Any:
    """The first array in a batch, whose length is the number of samples."""
    while isinstance(batch, tuple | list | Mapping) and batch:
        parts = list(batch.values() if isinstance(batch, Mapping) else batch)
        batch = next((part for part in parts if getattr(part, "shape", ())), parts[0])
    if not isinstance(batch, Sized) or not getattr(batch, "shape", ()):
        raise BenchlibError(
            f"Cannot count the samples in a batch that holds {type(batch).__name__}. "
            "Yield a tensor or array with one row per sample, or a tuple or dict that has one."
        )
    return batch


def wait_for_gpu(images: Any) -> None:
    if getattr(images, "is_cuda", False):
        import torch

        # Not the whole device: that would also wait for the batches being prefetched on other streams.
        torch.cuda.current_stream(images.device).synchronize()


class _Stream:
    """Epoch after epoch, noting when each batch arrived and where in its epoch."""

    def __init__(
        self,
        loader: Iterable[Any],
        resources: Resources,
        now: Callable[[], float],
        on_batch: Callable[[Any, int], None],
        step: Callable[[Any], None] | None,
    ) -> None:
        self._loader, self._resources, self._now, self._on_batch = loader, resources, now, on_batch
        self.step = step
        self.before_epoch: Callable[[], None] | None = None  # its time and its usage do not count
        self._paused_s, self._paused_usage = 0.0, np.zeros(len(Usage._fields))
        self.steps_s: list[float] = []
        self._epoch: Iterator[Any] = iter(())
        self.position = 0  # batches so far in this epoch
        self.epoch_length: int | None = None  # known once an epoch has ended
        self.arrivals: list[float] = []
        self.sizes: list[int] = []

    def now(self) -> float:
        return self._now() - self._paused_s

    def usage(self) -> np.ndarray:
        return np.array(self._resources.usage()) - self._paused_usage

    def restart(self) -> None:
        if self.before_epoch:
            began, used = self.now(), self.usage()
            self.before_epoch()
            self._paused_usage += self.usage() - used
            self._paused_s += self.now() - began
        self._epoch, self.position = iter(self._loader), 0

    def advance(self) -> None:
        """Raises StopIteration when a new epoch brings nothing."""
        try:
            batch = next(self._epoch)
        except StopIteration:
            self.epoch_length = self.position or None
            self.restart()
            batch = next(self._epoch)
        images = images_of(batch)
        wait_for_gpu(images)
        self.arrivals.append(self.now())
        self.sizes.append(len(images))
        self._on_batch(batch, self.position)
        self.position += 1
        self.steps_s.append(0.0)
        if self.step:
            began = self.now()
            self.step(batch)
            self.steps_s[-1] = self.now() - began


def time_batches(
    loader: Iterable[Any],
    resources: Resources,
    *,
    seconds: float,
    ahead: int,
    cycle: int,
    on_batch: Callable[[Any, int], None] = lambda batch, position: None,
    step: Callable[[Any], None] | None = None,
    before_epoch: Callable[[], None] | None = None,
    now: Callable[[], float] = time.perf_counter,
) -> Repeat:
    """`ahead` is how many batches the loader can hold ready, and `cycle` how many make one burst.

    With `before_epoch`, which empties the caches off the clock, a new epoch takes the place of the warm-up.
    """
    stream, began = _Stream(loader, resources, now, on_batch, step), now()
    try:
        stream.advance()
    except StopIteration:
        raise BenchlibError("The loader yields no batch. Check its data, and drop_last.") from None
    memory = resources.memory_bytes()
    try:
        if before_epoch:
            stream.before_epoch = before_epoch
            stream.restart()
        else:
            _warm_up(stream, seconds, ahead)
        start, before = len(stream.arrivals), stream.usage()
        # With a cold start, enough batches that filling the queue weighs little.
        _run_window(stream, seconds, cycle, 4 * max(1, ahead) if before_epoch else 1)
    except StopIteration:
        # Its first half has to do as the warm-up.
        return replace(_timing(stream, began, (len(stream.arrivals) + 1) // 2, memory), cut_short=True)
    used, stream.before_epoch = Usage(*(stream.usage() - before).tolist()), None
    timing = _timing(stream, began, start, memory)

    # Reading PSS stalls the process that is read, so memory is sampled once the clock has stopped.
    stopped = now()
    with suppress(StopIteration):
        for _ in range(ahead + 1):
            memory = max(memory, resources.memory_bytes())
            if now() - stopped > _WARMUP_SHARE * seconds / 2:
                break
            stream.advance()
    return replace(
        timing,
        peak_memory_bytes=memory,
        cpu_s=used.cpu_s,
        other_cpu_s=max(0.0, used.busy_s - used.cpu_s),
        read_bytes=used.read_bytes,
        storage_bytes=used.storage_bytes if before_epoch else None,
    )


def _warm_up(stream: _Stream, seconds: float, ahead: int) -> None:
    """Empties the loader's queue, so that no batch made before the clock starts is counted."""
    began = stream.now()
    for count in range(1, _MOST_BATCHES):
        stream.advance()
        elapsed = stream.arrivals[-1] - began
        if (count >= ahead and elapsed >= _WARMUP_SHARE * seconds) or elapsed >= _WARMUP_LIMIT * seconds:
            return


def _run_window(stream: _Stream, seconds: float, cycle: int, least: int) -> None:
    """Stops in the phase that it started in, so that as much work is under way at the end as at the start."""
    began, position = stream.arrivals[-1], stream.position
    for count in range(1, _MOST_BATCHES):
        stream.advance()
        whole_epochs = stream.epoch_length is not None and count >= stream.epoch_length
        period = stream.epoch_length if whole_epochs and stream.epoch_length else cycle
        if (
            count >= least
            and stream.arrivals[-1] - began >= seconds
            and (stream.position - position) % period == 0
        ):
            return


def _timing(stream: _Stream, began: float, start: int, memory: int) -> Repeat:
    times, steps_s = stream.arrivals[start - 1 :], stream.steps_s[start - 1 : -1]
    if len(times) < 2:
        raise BenchlibError("The loader ran out after one batch. Give one that can be iterated again.")
    return Repeat(
        first_batch_s=stream.arrivals[0] - began,
        warmup_batches=start,
        elapsed_s=times[-1] - times[0],
        images=sum(stream.sizes[start:]),
        waits_s=[round(b - a - step_s, 6) for (a, b), step_s in zip(pairwise(times), steps_s, strict=True)],
        step_s=sum(steps_s) if stream.step else None,
        peak_memory_bytes=memory,
    )
