"""The `native` backend: threads that each fill part of a batch with one compiled call, outside the GIL."""

import itertools
import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
import torch

from benchlib.backends.native import NativeOptions
from benchlib.backends.native.buffers import BatchMemory, Buffers
from benchlib.backends.native.kernels.layout import DECODING, READING, normalisation_terms
from benchlib.backends.native.kernels.library import compiled_fill
from benchlib.backends.native.store import Store, in_memory
from benchlib.backends.native.worker import DTYPE_CODES, Worker, new_job
from benchlib.errors import BenchlibError, check_int
from benchlib.loading.chunk_aware import ChunkAware, fill_ring
from benchlib.loading.epochs import Batches
from benchlib.loading.loader import Batch
from benchlib.loading.settings import DTYPES, Settings
from benchlib.loading.stages import Stages, StageTimer, time_stages
from benchlib.parallel import call_off, spans
from benchlib.sources.samples import Samples

_STATE_VERSION = 1
_LEAST_VALUES_PER_PART = 2_400_000  # 16 images of 224 px, so that handing out a part costs little beside it
_STREAMED_BYTES = 8 << 20  # a larger batch would only push everything else out of the cache

# A batch's samples; their places, if they are in the ring; and the tasks that put them there.
_Order = tuple[np.ndarray, np.ndarray | None, list[Future[None]]]


class _Pending(NamedTuple):
    indices: np.ndarray
    height: int
    width: int
    room: BatchMemory
    tasks: list[Future[None]]


class NativeLoader(ChunkAware):
    """Also public: `state_dict` and `load_state_dict`."""

    def __init__(self, samples: Samples, settings: Settings, options: NativeOptions) -> None:
        super().__init__(samples, settings)
        self._batch_transform = options.batch_transform
        self._plan_windows(options)
        compiled_fill()
        self._store = Store(samples)
        self._dtype = "uint8" if self.device.type == "cuda" else settings.dtype  # a GPU normalises for itself
        self._terms = normalisation_terms(*settings.mean_std(self.channels))
        self._job = new_job(
            self._store,
            settings,
            channels=self.channels,
            planar=settings.channels_last is False,
            dtype=DTYPE_CODES[self._dtype],
            terms=self._terms.ctypes.data,
        )
        values = settings.batch_size * self.channels * (settings.recipe.size if settings.recipe else 64) ** 2
        self._parts = max(1, min(settings.workers, values // _LEAST_VALUES_PER_PART))
        # Enough to keep every thread busy. Small batches, which are not split, get as many again.
        at_once = math.ceil(settings.workers / self._parts)
        self.batches_ahead = 2 * at_once if values < _LEAST_VALUES_PER_PART else at_once
        self.batches_per_cycle = max(self.batches_per_cycle, at_once)
        self._start_threads()
        self._position = (0, 0)  # the epoch, and how many of its batches were delivered

    def _start_threads(self) -> None:
        workers, self._buffers = self.settings.workers, Buffers(self.batches_ahead + 2)
        self._threads = ThreadPoolExecutor(workers, "benchlib-native") if workers else None
        self._workers: dict[int, Worker] = {}
        self._tasks: set[Future[None]] = set()  # the epoch's, that may not be done
        self._ring: np.ndarray | None = None

    _restart_after_fork = _start_threads

    def _submit(self, work: Callable[..., None], *arguments: Any) -> Future[None]:
        if self._threads:
            return self._threads.submit(work, *arguments)
        work(*arguments)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _draw(self, job: np.ndarray, order: _Order, room: BatchMemory, part: slice) -> None:
        indices, places, after = order
        for task in after:
            task.result()  # tasks start in turn, so these are already running
        after.clear()  # a window's batches share the list, and it can be long
        if (thread := threading.get_ident()) not in self._workers:
            self._workers[thread] = Worker(self._store)
        self._workers[thread].draw(
            job, indices[part], room.memory()[part], None if places is None else places[part]
        )

    def _start(self, job: np.ndarray, order: _Order) -> _Pending:
        indices, count = order[0], len(order[0])
        if recipe := self.settings.recipe:
            height = width = recipe.size
        else:
            height, width = self._store.shape_of(int(indices[0]))
            job = job.copy()
            job["height"], job["width"] = height, width
        room = BatchMemory(
            self._buffers, count, self.channels * height * width * DTYPES[self._dtype].itemsize
        )
        parts = [slice(part.start, part.stop) for part in spans(count, -(-count // self._parts))]
        tasks = [self._submit(self._draw, job, order, room, part) for part in parts]
        return _Pending(indices, height, width, room, tasks)

    def _collect(self, pending: _Pending) -> Batch:
        indices, height, width, room, tasks = pending
        for task in reversed(tasks):  # the last ends last, so this thread wakes only once
            task.exception()
        for task in tasks:
            task.result()
        planar, shape = self.settings.channels_last is False, (self.channels, height, width)
        steps = (height * width, width, 1) if planar else (1, width * self.channels, self.channels)
        images = torch.from_numpy(room.hand_over()).view(DTYPES[self._dtype])
        images = images.as_strided((len(indices), *shape), (math.prod(shape), *steps))
        return images, self.samples.labels[indices]

    def _from_ring(self, batches: list[np.ndarray], epoch: int, tasks: set[Future[None]]) -> Iterator[_Order]:
        """While one window is served, the next is read. `tasks` holds all that may not be done."""
        read_rows, plan, size = self._store.extents.read_rows, self._schedule(epoch), self.batch_size
        assert read_rows is not None
        if self._ring is None:
            shape = (min(self._ring_rows, len(self.samples)), *self._blocks.row_shape)
            self._check_memory(shape, "Lower buffer_mb.")
            self._ring = np.empty(shape, np.uint8)
        ring, per_window, first = self._ring, plan.window // size, len(self) - len(batches)

        def read(rows: range, after: list[Future[None]]) -> None:
            wait(after)
            fill_ring(ring, plan.sequence[rows.start : rows.stop], rows.start, read_rows)

        def start(reads: list[range], after: list[Future[None]]) -> list[Future[None]]:
            started = [self._submit(read, rows, after) for rows in reads]
            tasks.update(started)
            return started

        window = first // per_window
        needed = [
            rows for part in plan.reads[: window + 1] for rows in part if rows.stop > window * plan.window
        ]
        ready = coming = start(needed, [])
        for number, indices in enumerate(batches, first):
            window, turn = divmod(number, per_window)
            if turn == 0 or number == first:
                # The next window takes the place of the one before this, whose batches must be made by then.
                ready, coming, earlier = coming or ready, [], list(tasks)
                unread = [rows for part in plan.reads[window + 1 : window + 2] for rows in part]
            positions = plan.delivery[number * size : (number + 1) * size] % len(ring)
            yield indices, in_memory(ring, positions, self._blocks.planar), ready
            share = math.ceil(len(unread) / (per_window - turn))
            coming += start(unread[:share], earlier)
            del unread[:share]

    def _job_for(self, epoch: int) -> np.ndarray:
        job = self._job.copy()
        job["key"] = np.random.SeedSequence([self.settings.seed, epoch, 1]).generate_state(1, np.uint64)
        image_bytes = self.channels * int(job["height"][0] * job["width"][0]) * DTYPES[self._dtype].itemsize
        job["streams"] = self.batch_size * image_bytes >= _STREAMED_BYTES
        return job

    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        job = self._job_for(epoch)
        call_off(self._tasks)  # those of an epoch that a worker thread ended
        tasks = self._tasks = set()
        plain: Iterator[_Order] = ((indices, None, []) for indices in batches)
        orders = self._from_ring(batches, epoch, tasks) if self._windowed else plain
        pending: deque[_Pending] = deque()
        try:
            for order in orders:
                pending.append(self._start(job, order))
                tasks.difference_update([task for task in tasks if task.done()])
                tasks.update(pending[-1].tasks)
                if len(pending) > self.batches_ahead:
                    yield self._collect(pending.popleft())
            while pending:
                yield self._collect(pending.popleft())
        finally:
            call_off(tasks)

    def _deliver(self, batches: Batches, count: int) -> Iterator[Any]:
        self._position = epoch, first = self._next_epoch - 1, len(self) - count

        def noted(number: int, batch: Any) -> Any:
            if self._batch_transform is not None:
                seed = np.random.SeedSequence([self.settings.seed, epoch, 3, self.rank, number])
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(int(seed.generate_state(1)[0]))
                    batch = self._batch_transform(*batch)
            self._position = epoch, number + 1
            return batch

        return map(noted, itertools.count(first), super()._deliver(batches, count))

    def _identity(self) -> dict[str, Any]:
        """What the batches follow from."""
        if self._between_epochs():
            self._join_ranks()
        settings = self.settings
        ring_rows = min(self._ring_rows, len(self.samples)) if self._windowed and settings.shuffle else 0
        return {
            "format_version": _STATE_VERSION,
            "samples": len(self.samples),
            "world_size": self.world_size,
            "buffer_rows": ring_rows,
            **{name: getattr(settings, name) for name in ("seed", "batch_size", "shuffle", "drop_last")},
        }

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._position = self._resume if self._resume[0] == epoch else (self._next_epoch, 0)

    def state_dict(self) -> dict[str, Any]:
        """How far this loader has delivered, as plain numbers. In training it is the same on every rank."""
        return {**self._identity(), "epoch": self._position[0], "batches": self._position[1]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next `iter()` go on with the batch after those that `state` had delivered."""
        for name, value in self._identity().items():
            if not isinstance(state, Mapping) or state.get(name) != value:
                theirs = state.get(name) if isinstance(state, Mapping) else None
                raise BenchlibError(
                    f"This state is from a loader with {name}={theirs!r}, not {value!r}, so its batches were "
                    "others. Make the loader as it was, or start an epoch afresh with set_epoch."
                )
        epoch = check_int("epoch", state.get("epoch"), 0)
        batches = check_int("batches", state.get("batches"), 0)
        self.stop_epoch()
        self._position = self._resume = epoch, batches
        self._next_epoch = epoch + (batches >= len(self))

    def stages(self) -> Stages:
        """One kernel does all, so it is told to stop after reading, after decoding, and not at all."""

        def one_batch(timer: StageTimer, indices: np.ndarray) -> None:
            for stage in ("read", "decode", "augment"):
                timer(stage, self._make_until, stage, indices)

        times = time_stages(one_batch, len(self.samples), self.batch_size)
        read, decoded, whole = np.maximum.accumulate(list(times.values())).tolist()
        if 2 * self.decoded().get("libjpeg-turbo", 0) < sum(self.decoded().values()):
            return {
                "read and decode": decoded,
                "augment": whole - decoded,
            }  # the others run wherever it stops
        return {"read": read, "decode": decoded - read, "augment": whole - decoded}

    def _make_until(self, stage: str, indices: np.ndarray) -> None:
        """Takes a batch through the stages up to `stage`, on this thread, so that they can be timed apart."""
        job = self._job_for(epoch=0)
        job["stops_after"] = {"read": READING, "decode": DECODING}.get(stage, 0)
        threads, self._threads = self._threads, None
        try:
            self._start(job, (indices, None, []))
        finally:
            self._threads = threads

    def decoded(self) -> dict[str, int]:
        return dict(sum((worker.decoded for worker in list(self._workers.values())), Counter()))

    def _release(self) -> None:
        if self._threads:
            self._threads.shutdown()
        self._tasks.clear()
        self._store.close()
        self._buffers.close()
        self._workers, self._ring = {}, None
