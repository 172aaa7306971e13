"""The chunk-aware order, for any source that has blocks. `order.chunked` has the arithmetic."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from benchlib.base.errors import BenchlibError, Unavailable, check_positive
from benchlib.base.limits import free_memory
from benchlib.data.extents import Blocks
from benchlib.loading.backend import Options
from benchlib.loading.engine import Engine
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
        rows = np.empty((span, *ring.shape[1:]), ring.dtype)
        read_into(first, rows)
        ring[np.arange(start, start + len(indices)) % len(ring)] = rows[indices - first]


@dataclass(frozen=True)
class ChunkOptions(Options):
    order: Literal["sequential", "random", "chunk-aware"] | None = None
    buffer_mb: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffer_mb is not None:
            check_positive("buffer_mb", self.buffer_mb)


class ChunkAware(Engine):
    """Where one image cannot be read without decompressing many, each chunk goes once into a ring buffer."""

    _windowed = False

    def _plan_windows(self, options: ChunkOptions, blocks: Blocks | None = None) -> None:
        """`blocks` take the place of the source's own."""
        # With one image per chunk, or all in memory, a true shuffle is as chunk-aware as any order.
        blocks, order = blocks or self.samples.blocks(), options.order
        if order == "chunk-aware":
            self._refuse_repeats(order)
        if self.settings.selection.repeats:
            if blocks and blocks.costly and order != "random":
                warnings.warn(
                    f"With sampling or a sampler, each image costs a whole chunk of {self.samples.path}. "
                    "Convert it with chunk=1.",
                    stacklevel=6,
                )
        elif blocks and (
            (order == "chunk-aware" and blocks.rows > 1) or (blocks.costly and order != "random")
        ):
            self._windowed, self._blocks = True, blocks
            self._chunk_rows, self._row_bytes = blocks.rows, blocks.row_bytes
            self._ring_rows = self._rows_within(options.buffer_mb, self.samples.grows)
            self.fully_random = self._ring_rows >= len(self.samples)
            self.samples.will_read_blocks()
            self.batches_per_cycle = self._cycle()
            self._check_mixing(is_chosen=order is not None or options.buffer_mb is not None)

    def _ring_shape(self) -> tuple[int, ...]:
        rows = min(self._ring_rows, len(self.samples))
        self._check_memory(rows * self._row_bytes, "Lower buffer_mb.")
        return (rows, *self._blocks.row_shape)

    def _check_memory(self, size: int, remedy: str) -> None:
        free = free_memory()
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

    def _check_mixing(self, is_chosen: bool) -> None:
        """Refuses an order that mixes the classes badly. If the user chose it, it only warns."""
        if not self.settings.shuffle or self.fully_random or (quality := self.shuffle_quality()) >= _POOR_MIX:
            return
        problem = (
            f"Batches from {self.samples.path} hold only {quality:.0%} as many classes as with a true "
            "shuffle, because its chunks are sorted by class. Write it in shuffled order (convert with "
            "shuffle=True, or load with preshuffle=True), or raise buffer_mb."
        )
        if not is_chosen:
            raise Unavailable(f"{problem} To accept it, give order='chunk-aware'.")
        if self.rank == 0:
            warnings.warn(problem, stacklevel=6)

    def _window(self, count: int) -> int:
        # A restricted epoch gets a ring to scale, so that verification sees as many windows as training does.
        rows, batch_size = self._chunk_rows, self.settings.batch_size
        ring = min(self._ring_rows, rows + self._ring_rows * len(self._indices) // len(self.samples))
        return window_rows(max(1, count), max(ring, smallest_ring(rows, batch_size)), rows, batch_size)

    def _schedule(self, epoch: int) -> Schedule:
        settings, rows = self.settings, self._blocks.cuts
        sequence = (
            chunk_sequence(self._indices, rows, settings.seed_of_order, epoch)
            if settings.shuffle
            else self._indices
        )
        sequence = self._shard(sequence, contiguous=True)
        rng = (
            np.random.default_rng([settings.seed_of_order, epoch, 2, self.rank]) if settings.shuffle else None
        )
        return schedule(sequence, rows, self._window(len(sequence)), rng)

    def _order(self, epoch: int) -> np.ndarray:
        return self._schedule(epoch).order if self._windowed else super()._order(epoch)

    @property
    def _ranks_take_turns(self) -> bool:
        return super()._ranks_take_turns and not self._windowed

    def _identity(self) -> dict[str, Any]:
        shuffles_in_ring = self._windowed and self.settings.shuffle
        return super()._identity() | (
            {"buffer_rows": min(self._ring_rows, len(self.samples))} if shuffles_in_ring else {}
        )
