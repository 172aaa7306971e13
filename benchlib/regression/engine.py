"""The engine behind `load_regression`, which gathers each batch from memory or from disk."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from benchlib.base.parallel import SharedArray
from benchlib.data.datasets import OPAQUE, Opaque
from benchlib.loading.backend import Backend
from benchlib.loading.batch import Batches
from benchlib.loading.description import StepList
from benchlib.loading.engine import Engine
from benchlib.loading.options import Options
from benchlib.loading.orders.by_chunk import WindowOrder
from benchlib.loading.orders.order import Order, Place
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.pool import PREFETCH_FACTOR, Pool
from benchlib.loading.settings import Settings
from benchlib.loading.setup import Setup
from benchlib.loading.workers.ring import batches_in_ring
from benchlib.order.chunked import Read, Schedule, chunk_sequence, chunks_of
from benchlib.order.sequences import Indices, listed
from benchlib.order.shuffle import LISTED
from benchlib.regression.dataset import RegressionDataset
from benchlib.regression.draws import DrawArguments, Draws

_GATHERED_BYTES = 1 << 18
_WINDOW_BYTES, _LEAST_CHUNKS = 1e9, 8  # that rows from disk are shuffled within


@dataclass(frozen=True)
class RegressionOptions(Options):
    drawing: DrawArguments
    weighted: bool


class RowOrder(Order):
    """The order of regression data: whatever its `Draws` give."""

    is_random, version = True, LISTED

    def __init__(self, settings: Settings, count: int, draws: Draws) -> None:
        Order.__init__(self, settings, count)
        self.draws = draws

    def count_of_all_ranks(self) -> int:
        return self.draws.count

    def of_all_ranks(self, epoch: int) -> Indices:
        return self.indices[self.draws.of_epoch(self.settings.seed_of_order, epoch)]


class ChunkedRowOrder(RowOrder, WindowOrder):
    """The same draws chunk by chunk, shuffled within windows, so that each chunk is decompressed once."""

    def __init__(
        self, settings: Settings, dataset: RegressionDataset, draws: Draws, starts: np.ndarray
    ) -> None:
        super().__init__(settings, len(dataset), draws)
        # The ring holds two windows.
        rows = min(_WINDOW_BYTES, dataset.budget / 4) / dataset.inputs(np.zeros(1, np.int64)).nbytes
        self.cuts, self._rows = starts, max(rows, _LEAST_CHUNKS * len(dataset) / len(starts))
        self.batches_per_cycle = min(math.ceil(self._rows / settings.batch_size), max(1, self.batch_count()))

    def of_all_ranks(self, epoch: int) -> Indices:
        drawn = np.sort(listed(super().of_all_ranks(epoch)))
        return chunk_sequence(drawn, self.cuts, self.settings.seed_of_order, epoch)

    def _schedule(self, sequence: Indices, epoch: int, rank: int, batch_size: int) -> Schedule:
        rows, window = listed(sequence), batch_size * math.ceil(self._rows / batch_size)
        longest = int(np.bincount(chunks_of(rows, self.cuts)).max(initial=0))
        return Schedule(rows, self.cuts, window, longest, [self.settings.seed_of_order, epoch, rank])

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"buffer_rows": min(math.ceil(self._rows), self.draws.count)}


@dataclass(frozen=True)
class _Reader:
    """What each worker process does."""

    rows: RegressionDataset
    ring: SharedArray | None

    def inputs(self, indices: np.ndarray) -> np.ndarray:
        return self.rows.inputs(indices)

    def _read_rows(self, first: int, out: np.ndarray) -> None:
        out[:] = self.rows.inputs(np.arange(first, first + len(out)))

    def fill(self, reads: list[Read]) -> None:
        assert self.ring
        for read in reads:
            read.into_ring(self.ring.array, self._read_rows)


class RegressionEngine(Engine):
    """Makes `(x, y)` batches of a `RegressionDataset`."""

    order: RowOrder
    _pool: Pool

    def __init__(self, setup: Setup[Opaque], options: RegressionOptions) -> None:
        dataset: RegressionDataset = setup.samples.dataset
        settings, starts = setup.settings, dataset.chunk_starts()
        targets = dataset.targets if dataset.has_targets else np.zeros(len(dataset))
        chosen = slice(None) if setup.chosen is None else setup.chosen
        draws = Draws(targets[chosen], options.drawing, settings.split == "train")
        if starts is None or draws.pairs or draws.sampling == "sequential":
            super().__init__(setup, RowOrder(settings, len(dataset), draws))
        else:
            super().__init__(setup, ChunkedRowOrder(settings, dataset, draws, starts))
        self._dataset, self._options = dataset, options
        self._ring: SharedArray | None = None
        self._weights = None
        if options.weighted:
            self._weights = np.zeros(len(dataset), np.float32)
            self._weights[chosen] = draws.weights
        self._pool = Pool(settings.workers, None, pin_memory=False)
        self.batches_ahead = PREFETCH_FACTOR * settings.workers
        self.batches_per_cycle = max(settings.workers, self.order.batches_per_cycle)

    @property
    def steps(self) -> StepList:
        return StepList([])

    def keys_of(self, indices: np.ndarray) -> list[Any]:
        keys = super().keys_of(indices)
        return [*map(tuple, keys)] if indices.ndim == 2 else keys

    def _reader(self) -> _Reader:
        self._dataset.close()  # the processes that are about to start must not inherit an open file
        return _Reader(self._dataset, self._ring)

    def _from_ring(self, batches: PlannedBatches, schedule: Schedule) -> Iterator[np.ndarray]:
        rows = min(len(schedule), 2 * schedule.window + schedule.longest_read)
        if self._ring is None or self._ring.shape[0] < rows:
            self._pool.stop()
            example = self._dataset.inputs(np.zeros(1, np.int64))
            self._ring = SharedArray((rows, *example.shape[1:]), None, example.dtype)
        ring, passes = self._ring.array, schedule.passes(batches.numbers, self.batch_size)
        for number in batches_in_ring(
            passes, partial(self._pool.results, self._reader), self.settings.workers
        ):
            yield ring[schedule.positions_of_batch(number, self.batch_size) % len(ring)]

    def _from_disk(self, batches: PlannedBatches) -> Iterator[np.ndarray]:
        """Returns the inputs of each batch."""
        if batches.schedule:
            return self._from_ring(batches, batches.schedule)
        if self.settings.workers:
            return self._pool.results(self._reader, (("inputs", indices) for indices in batches))
        return map(self._dataset.inputs, batches)

    def _from_memory(self, batches: PlannedBatches) -> Batches:
        """Gathers several small batches at once, since a call to NumPy takes as long as many rows do."""
        size, dataset = self.batch_size, self._dataset
        at_once = max(1, _GATHERED_BYTES * dataset.stored_rows // (size * dataset.nbytes))
        for first in range(0, len(batches), at_once):
            indices = np.concatenate(batches[first : first + at_once])
            parts = self._parts(indices, dataset.inputs(indices))
            starts = range(0, len(indices), size)
            yield from zip(*([part[at : at + size] for at in starts] for part in parts), strict=True)

    def _parts(self, indices: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the batch that has those inputs."""
        dataset = self._dataset
        parts = dataset.with_targets(inputs, indices)
        if self._weights is not None:
            parts += (self._weights[indices],)
        if self.settings.with_index:
            parts += (indices.copy() if dataset.rows is None else dataset.rows[indices],)
        return parts

    def _batches(self, batches: PlannedBatches, epoch: int) -> Batches:
        if self._dataset.in_memory:
            return self._from_memory(batches)
        return (self._parts(*both) for both in zip(batches, self._from_disk(batches), strict=True))

    def _as_tensors(self, made: Any) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_numpy, made))

    def _finished(self, made: Any) -> Any:
        return made

    def _whole(self, batches: Iterator[Any], indices: Iterator[np.ndarray], start: Place) -> Iterator[Any]:
        return batches

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"drawing": repr(self._options.drawing)}

    def _release(self) -> None:
        super()._release()
        self._dataset.close()
        self._ring = None

    def __repr__(self) -> str:
        return f"<regression loader: {len(self.order.indices):,} rows, in batches of {self.batch_size}>"


REGRESSION = Backend("regression", RegressionEngine, ("files", OPAQUE), RegressionOptions)
