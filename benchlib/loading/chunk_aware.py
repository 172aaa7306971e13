"""The chunk-aware order, for backends that read compressed HDF5. `order.chunked` has the arithmetic."""

import math
import warnings
from collections.abc import Callable

import numpy as np

from benchlib.errors import BenchlibError
from benchlib.formats.hdf5.read import Hdf5Images
from benchlib.limits import free_memory
from benchlib.loading.loader import Loader
from benchlib.order.chunked import Schedule, chunk_sequence, schedule, smallest_ring, window_rows

BUFFER_MB = 2000
_POOR_MIX = 0.75
_FEW_WINDOWS = 12
_CHUNKS_PER_CYCLE = 16


def fill_ring(
    ring: np.ndarray, indices: np.ndarray, position: int, read_into: Callable[[int, np.ndarray], None]
) -> None:
    """Puts samples that lie in one chunk into the ring, from `position` on."""
    first, start = int(indices[0]), position % len(ring)
    span = int(indices[-1]) + 1 - first
    if span == len(indices) and start + span <= len(ring):
        read_into(first, ring[start : start + span])
    else:  # it wraps around, or verification asks for only some rows
        rows = np.empty((span, *ring.shape[1:]), np.uint8)
        read_into(first, rows)
        ring[np.arange(start, start + len(indices)) % len(ring)] = rows[indices - first]


class ChunkAware(Loader):
    """Where one image cannot be read without decompressing many, each chunk goes once into a ring buffer."""

    _windowed = False

    def _plan_windows(self, samples: Hdf5Images, order: str | None, buffer_mb: float | None) -> None:
        # With one image per chunk, or all in memory, a true shuffle is as chunk-aware as any order.
        asked = order == "chunk-aware" and samples.chunk_rows > 1 and samples.memory is None
        self._windowed = asked or (samples.slow_to_shuffle and order != "random")
        if self._windowed:
            self._chunk_rows, self._row_bytes = samples.chunk_rows, math.prod(samples.row_shape)
            self._ring_rows = self._rows_within(buffer_mb, samples.swmr)
            self.fully_random = self._ring_rows >= len(samples)
            samples.handle.chunk_cache = (0, 0)  # the ring takes its place
            self.batches_per_cycle = self._cycle()
            self._warn_if_mixed_badly()

    def _check_memory(self, shape: tuple[int, ...], remedy: str) -> None:
        size, free = math.prod(shape), free_memory()
        if size > free:
            raise BenchlibError(
                f"{self.samples.path} needs {size / 1e6:,.0f} MB of memory, "
                f"and {free / 1e6:,.0f} MB are free. {remedy}"
            )

    def _rows_within(self, buffer_mb: float | None, grows: bool) -> int:
        chunk_rows, settings = self._chunk_rows, self.settings
        least = smallest_ring(chunk_rows, settings.batch_size)
        rows = int((buffer_mb or BUFFER_MB) * 1e6 / self._row_bytes)
        if buffer_mb and rows < least and (rows < len(self.samples) or grows):
            raise BenchlibError(
                f"buffer_mb={buffer_mb} is too small for chunks of {chunk_rows} and batches of "
                f"{settings.batch_size}. Give at least {math.ceil(least * self._row_bytes / 1e5) / 10}."
            )
        if not settings.shuffle:  # nothing to mix: it is enough that each worker has a chunk to read
            rows = min(rows, least + 2 * max(1, settings.workers) * max(chunk_rows, 4 * settings.batch_size))
        return max(rows, least)

    def _cycle(self) -> int:
        """How many batches the clock must see for the reading done meanwhile to be their fair share."""
        size = self.settings.batch_size
        window = self._window(len(self) * size)
        cycle = math.ceil(_CHUNKS_PER_CYCLE * self._chunk_rows / window) * window // size
        # An epoch reads ahead at its start and not at its end, which only a long one averages out.
        long = len(self) > max(2 * cycle, _FEW_WINDOWS * window // size)
        return cycle if long else max(1, len(self))

    def _warn_if_mixed_badly(self) -> None:
        if self.settings.shuffle and self.rank == 0 and (quality := self.shuffle_quality()) < _POOR_MIX:
            warnings.warn(
                f"Batches from {self.samples.path} hold only {quality:.0%} as many classes as with a true "
                "shuffle, because its chunks are sorted by class. Write it in shuffled order (convert with "
                "shuffle=True, or load with preshuffle=True), or raise buffer_mb.",
                stacklevel=6,
            )

    def _window(self, count: int) -> int:
        # A restricted epoch gets a ring to scale, so that verification sees as many windows as training does.
        rows, batch_size = self._chunk_rows, self.settings.batch_size
        ring = min(self._ring_rows, rows + self._ring_rows * len(self._indices) // len(self.samples))
        return window_rows(max(1, count), max(ring, smallest_ring(rows, batch_size)), rows, batch_size)

    def _schedule(self, epoch: int) -> Schedule:
        settings, rows = self.settings, self._chunk_rows
        sequence = (
            chunk_sequence(self._indices, rows, settings.seed, epoch) if settings.shuffle else self._indices
        )
        sequence = self._shard(sequence, contiguous=True)
        rng = np.random.default_rng([settings.seed, epoch, 2, self.rank]) if settings.shuffle else None
        return schedule(sequence, rows, self._window(len(sequence)), rng)

    def _order(self, epoch: int) -> np.ndarray:
        return self._schedule(epoch).order if self._windowed else super()._order(epoch)
