"""The `ffcv` backend's loader.

FFCV's own epoch thread hangs its caller on any exception, leaks when an epoch is left early, and allocates
its buffers anew for each epoch. So this module runs the pipeline from a thread of its own.
"""

import fcntl
import math
import mmap
import os
import signal
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numba
import numba.typed
import numpy as np
import torch

from benchlib.backends.ffcv import FfcvOptions
from benchlib.base.errors import BenchlibError
from benchlib.base.parallel import call_off
from benchlib.base.system import swapped
from benchlib.data.formats.beton import Beton
from benchlib.loading.batch import Batches, Made
from benchlib.loading.engine import Engine
from benchlib.loading.orders.choice import refuse_repeats
from benchlib.loading.orders.order import Order
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.setup import Setup
from benchlib.order.sequences import Indices, listed
from benchlib.order.shuffle import sample_seeds


@contextmanager
def torch_threads_kept() -> Iterator[None]:
    """Restores torch's thread count afterwards.

    FFCV sets torch's thread count when it is imported, and again for each loader.
    """
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _unpinned_buffer(query: Any, batch_size: int, slots: int) -> np.ndarray:
    """Returns a buffer in ordinary memory.

    FFCV pins every buffer, even the scratch memory for whole decoded photos, which no GPU ever reads.
    """
    shape, dtype = (slots, batch_size, *query.shape), np.dtype(query.dtype)
    return (
        torch.empty(math.prod(map(int, shape)) * dtype.itemsize, dtype=torch.uint8)
        .numpy()
        .view(dtype)
        .reshape(shape)
    )


# On import FFCV compiles a Numba dict for two constants that only Python reads. That takes seconds.
with torch_threads_kept(), swapped(numba.typed, "Dict", dict):
    import ffcv
    from ffcv.loader import OrderOption
    from ffcv.loader.epoch_iterator import EpochIterator
    from ffcv.memory_managers import OSCacheManager
    from ffcv.pipeline import graph
    from ffcv.pipeline.compiler import Compiler
    from ffcv.transforms import NormalizeImage
    from ffcv.traversal_order import QuasiRandom

    from benchlib.backends.ffcv.decoder import RecipeDecoder, compile_once

_BATCHES_AHEAD = 3  # FFCV's default; its ring has two more slots
_users: set[int] = set()  # the processes that have made a loader: this one, or those that it was forked from


def check_not_forked() -> None:
    if _users - {os.getpid()}:
        raise BenchlibError(
            "FFCV was used before this process was forked, and Numba's threads do not survive that. "
            "Start the process by spawn, or use backend='native'."
        )
    _users.add(os.getpid())


@contextmanager
def _writers_held_back(file: BinaryIO) -> Iterator[None]:
    """Makes writers of a file wait while a batch is read.

    Reading a mapped file that shrinks kills the process. With a lease, a writer waits until it ends.

    Only Linux has leases, and it grants them to a file's owner, on most local file systems.
    """
    leased = False
    with suppress(OSError, AttributeError):
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # ignored, where the usual signal would kill
        leased = not fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    try:
        yield
    finally:
        if leased:
            with suppress(OSError):  # the system has ended it
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)


class _Ring(EpochIterator):
    """FFCV's ring of buffers and its `run_pipeline`, without its thread."""

    def start(self) -> None:
        pass


class QuasiRandomOrder(Order):
    """FFCV's order that reads a few pages of the file at a time."""

    fully_random = False
    pages: QuasiRandom | None = None  # which FFCV makes from its open loader

    def __init__(self, setup: Setup) -> None:
        refuse_repeats(setup.settings, "quasi-random")
        super().__init__(setup.settings, len(setup.samples))

    def of_all_ranks(self, epoch: int) -> Indices:
        if self.pages is None:
            return self.indices
        self.pages.seed = self.settings.seed_of_order % 2**31
        # It shuffles this table in place, so that no epoch could be replayed.
        table = self.pages.page_to_samples_array.copy()
        order = self.pages.sample_order(epoch)
        self.pages.page_to_samples_array = table
        return order[np.isin(order, listed(self.indices))]

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"buffer_rows": -1}  # FFCV's own buffer


class FfcvLoader(Engine):
    samples: Beton
    batches_ahead = _BATCHES_AHEAD

    def __init__(self, setup: Setup[Beton], options: FfcvOptions) -> None:
        samples, settings = setup.samples, setup.settings
        super().__init__(setup, QuasiRandomOrder(setup) if options.order == "quasi-random" else None)
        check_not_forked()
        # FFCV takes 0 for all cores, and refuses more threads than Numba has.
        threads = min(max(1, settings.workers), numba.config.NUMBA_NUM_THREADS)
        self._decoder = RecipeDecoder(samples, self._shape(), settings.steps, self.channels)
        # On a GPU, FFCV normalises with CuPy. Sending uint8 to the shared last step needs none.
        self._normalises = settings.dtype != "uint8" and self.device.type == "cpu" and self.channels == 3
        steps = [self._decoder, self._normaliser()] if self._normalises else [self._decoder]
        most = settings.batch_size if settings.selection.repeats else len(samples)
        pipelines = dict.fromkeys(samples.fields) | {samples.image_field: steps}
        with (
            torch_threads_kept(),
            swapped(Compiler, "compile", compile_once),
            swapped(OSCacheManager, "compile_reader", lambda manager: None),
        ):
            self._ffcv = ffcv.Loader(
                str(samples.path),
                batch_size=min(settings.batch_size, most),
                num_workers=threads,
                os_cache=True,
                order=OrderOption.SEQUENTIAL,  # unused: `self.order` decides
                pipelines=pipelines,
                batches_ahead=_BATCHES_AHEAD,
            )
        with swapped(graph, "allocate_query", _unpinned_buffer):
            self._ring = _Ring(self._ffcv, [])
        self._file, self._slot = samples.open(), 0  # which also checks that FFCV has mapped the same file
        if isinstance(self.order, QuasiRandomOrder):
            self.order.pages = QuasiRandom(self._ffcv) if settings.shuffle else None
        self._thread = ThreadPoolExecutor(1, "benchlib-ffcv", numba.set_num_threads, (threads,))

    def _shape(self) -> tuple[int, int]:
        if shape := self.settings.shape:
            return shape
        if self.samples.shapes_differ:
            raise BenchlibError(
                f"A batch needs images of one shape, but those in {self.samples.path} differ. "
                "Use a recipe that crops."
            )
        return int(self.samples.images["height"][0]), int(self.samples.images["width"][0])

    def _normaliser(self) -> NormalizeImage:
        mean, std = (255 * np.array(values) for values in self.settings.mean_std(3))
        if self.settings.dtype == "float32":
            return NormalizeImage(mean, std, np.float32)
        # It looks 16-bit results up in a table of int16 bit patterns, which serves bfloat16 as well.
        normaliser = NormalizeImage(mean, std, np.float16)
        table = torch.from_numpy((np.arange(256)[:, None] - mean) / std).to(self.settings.torch_dtype)
        normaliser.lookup_table = table.view(torch.int16).numpy()
        return normaliser

    def _make(self, indices: np.ndarray, draws: np.ndarray, epoch: int, slot: int) -> Made:
        settings = self.settings
        (node,) = self._ffcv.graph.operation_to_node[self._decoder]
        notes = self._ring.memory_allocations["operation"][node.id][-1][slot][: len(indices), 0]
        notes[:] = sample_seeds(draws, settings.seed, epoch)
        with _writers_held_back(self._file):
            self.samples.check_unchanged()
            (pixels,) = self._ring.run_pipeline(0, np.ascontiguousarray(indices, np.int64), slot, None)
        if notes.any():
            name = self.samples.name(indices[notes.nonzero()[0][0]])
            raise BenchlibError(f"FFCV cannot decode {name}: its JPEG is damaged. Write the file again.")
        pixels = pixels[..., : self.channels]
        images = torch.from_numpy(pixels.copy() if settings.copy else np.ascontiguousarray(pixels))
        if self._normalises:
            images = images.view(settings.torch_dtype)
        return images.permute(0, 3, 1, 2), self.samples.labels[indices]

    def _batches(self, batches: PlannedBatches, epoch: int) -> Batches:
        check_not_forked()
        pending: deque[Future[Made]] = deque()
        try:
            for indices, draws in batches.with_draws():
                self._slot = (self._slot + 1) % (_BATCHES_AHEAD + 2)
                pending.append(self._thread.submit(self._make, indices, draws, epoch, self._slot))
                if len(pending) > _BATCHES_AHEAD:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            call_off(pending)

    def unmap(self) -> None:
        self._ring.memory_context.mmap.base.madvise(mmap.MADV_DONTNEED)

    def _release(self) -> None:
        self._thread.shutdown()
        self._file.close()
        # FFCV's objects refer to each other, so the file would stay mapped until a garbage collection.
        self._ring.storage_state = self._ring.memory_allocations = self._ring.memory_context.mmap = None
