"""The chunk-aware order, for any source that has blocks. `order.chunked` has the arithmetic."""

import math
import warnings
from typing import Any

import numpy as np

from benchlib.base.errors import BenchlibError, Unavailable
from benchlib.base.limits import check_free_memory
from benchlib.data.extents import Blocks
from benchlib.data.samples import Samples
from benchlib.loading.orders.drawn import DrawnOrder
from benchlib.loading.orders.order import Leg, Order
from benchlib.loading.settings import Settings
from benchlib.loading.setup import Setup
from benchlib.order.chunked import Cuts, Schedule, chunk_sequence, smallest_ring, window_rows
from benchlib.order.quality import POOR_MIX
from benchlib.order.sequences import Indices, joined, listed
from benchlib.order.shares import Share

BUFFER_MB = 2000
_FEW_WINDOWS = 12
_CHUNKS_PER_CYCLE = 16


class StretchOrder(Order):
    """Shuffles whole chunks or shards, and gives each rank one stretch of them."""

    fully_random = False

    def __init__(self, settings: Settings, count: int, cuts: Cuts) -> None:
        super().__init__(settings, count)
        self.cuts = cuts

    @property
    def _ranks_take_stretches(self) -> bool:
        """Whether each rank takes one stretch. None does where Accelerate gathers an evaluation in order."""
        return self.settings.shuffle or not self.is_gathered

    def of_all_ranks(self, epoch: int) -> Indices:
        if self.settings.shuffle:
            return chunk_sequence(self.indices, self.cuts, self.settings.seed_of_order, epoch)
        return self.indices

    def _share_of(self, order: Indices, epoch: int) -> Indices:
        return self.share.stretch(order) if self._ranks_take_stretches else super()._share_of(order, epoch)


class WindowOrder(StretchOrder):
    """Also shuffles each rank's stretch, within windows that fit into a ring buffer."""

    def _schedule(self, sequence: Indices, epoch: int, rank: int, batch_size: int) -> Schedule:
        """Returns how a rank delivers its stretch in batches of that size."""
        raise NotImplementedError

    def _share_of(self, order: Indices, epoch: int) -> Schedule:
        return self._schedule(super()._share_of(order, epoch), epoch, self.rank, self.settings.batch_size)

    def _without(self, order: Indices, leg: Leg, epoch: int) -> Indices:
        if not self._ranks_take_stretches:
            return super()._without(order, leg, epoch)
        left = []
        for rank in range(leg.world_size):
            share = Share(rank, leg.world_size, self.share.even)
            schedule = self._schedule(share.stretch(order), epoch, rank, leg.batch_size)
            own = min(len(schedule), len(order) - share.start_of_stretch(len(order)))  # the rest are repeats
            left.append(schedule.left_after(leg.batches * leg.batch_size, own))
        return joined(left)


class ChunkOrder(WindowOrder):
    """The order for images of which one cannot be read without reading or decompressing many."""

    _why_it_mixes_badly = (
        "its chunks are sorted. Write it in shuffled order (convert with shuffle=True, or load with "
        "preshuffle=True), or raise buffer_mb."
    )

    def __init__(self, settings: Settings, samples: Samples, blocks: Blocks, buffer_mb: float | None) -> None:
        super().__init__(settings, len(samples), blocks.cuts)
        self._samples, self.blocks = samples, blocks
        self.ring_rows = self._rows_within(buffer_mb)
        self.fully_random = self.ring_rows >= self._most_rows()
        self.batches_per_cycle = self._cycle()

    def _most_rows(self) -> int:
        """Returns the size of a ring that holds any epoch whole."""
        return max(len(self._samples), self.count_of_all_ranks())

    def ring_shape(self) -> tuple[int, ...]:
        """Returns the shape of the ring, once it has seen that there is memory for it."""
        rows = min(self.ring_rows, self._most_rows())
        check_free_memory(rows * self.blocks.row_bytes, self._samples.path, "Lower buffer_mb.")
        return (rows, *self.blocks.row_shape)

    def _rows_within(self, buffer_mb: float | None) -> int:
        chunk_rows, row_bytes, settings = self.blocks.rows, self.blocks.row_bytes, self.settings
        least = smallest_ring(chunk_rows, settings.batch_size)
        rows = int((buffer_mb or BUFFER_MB) * 1e6 / row_bytes)
        if buffer_mb and rows < least and (rows < len(self._samples) or self._samples.grows):
            raise BenchlibError(
                f"buffer_mb={buffer_mb} is too small for chunks of {chunk_rows} and batches of "
                f"{settings.batch_size}. Give at least {math.ceil(least * row_bytes / 1e5) / 10}."
            )
        if not settings.shuffle:  # nothing to mix: it is enough that each worker has a chunk to read
            rows = min(rows, least + 2 * max(1, settings.workers) * max(chunk_rows, 4 * settings.batch_size))
        return max(rows, least)

    def _cycle(self) -> int:
        """Returns how many batches the clock must see for the reading meanwhile to be their fair share."""
        size, count = self.settings.batch_size, self.batch_count()
        window = self._window(count * size, size)
        cycle = math.ceil(_CHUNKS_PER_CYCLE * self.blocks.rows / window) * window // size
        # An epoch reads ahead at its start and not at its end, which only a long one averages out.
        return cycle if count > max(2 * cycle, _FEW_WINDOWS * window // size) else max(1, count)

    def check_mixing(self, is_chosen: bool) -> None:
        """Refuses this order if it mixes the classes badly. If the user chose it, it only warns."""
        if not self.settings.shuffle or self.fully_random:
            return
        quality = self.mixing_of(self._samples.targets.strata)
        if quality >= POOR_MIX:
            return
        things = "quantiles of the target" if self._samples.targets.kind == "float" else "classes"
        problem = (
            f"Batches from {self._samples.path} hold only {quality:.0%} as many {things} as with a true "
            f"shuffle, because {self._why_it_mixes_badly}"
        )
        if not is_chosen:
            raise Unavailable(f"{problem} To accept it, give order='chunk-aware'.")
        if self.rank == 0:
            warnings.warn(problem, stacklevel=6)

    def _window(self, count: int, batch_size: int) -> int:
        # A restricted epoch gets a ring to scale, so that verification sees as many windows as training does.
        rows = self.blocks.rows
        ring = min(self.ring_rows, rows + self.ring_rows * len(self.indices) // len(self._samples))
        return window_rows(max(1, count), max(ring, smallest_ring(rows, batch_size)), rows, batch_size)

    def _schedule(self, sequence: Indices, epoch: int, rank: int, batch_size: int) -> Schedule:
        seed = [self.settings.seed_of_order, epoch, 2, rank] if self.settings.shuffle else None
        return Schedule(sequence, self.cuts, self._window(len(sequence), batch_size), self.blocks.rows, seed)

    def identity(self) -> dict[str, Any]:
        rows = min(self.ring_rows, self._most_rows()) if self.settings.shuffle else 0
        return super().identity() | {"buffer_rows": rows}


class DrawnChunkOrder(ChunkOrder):
    """The draws of `sampling` chunk by chunk, so that a chunk is decompressed once for all that it gives."""

    _why_it_mixes_badly = "all draws from a chunk come close together. Raise buffer_mb."

    def __init__(self, setup: Setup, blocks: Blocks, buffer_mb: float | None) -> None:
        self._drawn = DrawnOrder(setup.settings, len(setup.samples), setup.origin)
        super().__init__(setup.settings, setup.samples, blocks, buffer_mb)

    def grow_to(self, count: int) -> None:
        super().grow_to(count)
        self._drawn.grow_to(count)

    def count_of_all_ranks(self) -> int:
        return self._drawn.count_of_all_ranks()

    def of_all_ranks(self, epoch: int) -> Indices:
        self._drawn.settings = self.settings  # whose seed a loaded state may have changed
        drawn = np.sort(listed(self._drawn.of_all_ranks(epoch)))
        return chunk_sequence(drawn, self.cuts, self.settings.seed_of_order, epoch)

    def _schedule(self, sequence: Indices, epoch: int, rank: int, batch_size: int) -> Schedule:
        window = window_rows(max(1, len(sequence)), self.ring_rows, self.blocks.rows, batch_size)
        return Schedule(sequence, self.cuts, window, 0, [self.settings.seed_of_order, epoch, 2, rank])
