"""Chooses the order that a loader's settings ask for."""

import warnings
from dataclasses import dataclass
from typing import Literal

from benchlib.base.errors import BenchlibError, check_positive
from benchlib.data.extents import Blocks
from benchlib.loading.options import Options
from benchlib.loading.orders.by_aspect import AspectOrder
from benchlib.loading.orders.by_chunk import ChunkOrder, DrawnChunkOrder
from benchlib.loading.orders.drawn import DrawnOrder
from benchlib.loading.orders.order import Order
from benchlib.loading.orders.own_sampler import BatchSamplerOrder, SamplerOrder
from benchlib.loading.settings import Settings
from benchlib.loading.setup import Setup


@dataclass(frozen=True)
class ChunkOptions(Options):
    """The options of a backend that can read in chunk-aware order."""

    order: Literal["sequential", "random", "chunk-aware"] | None = None
    buffer_mb: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffer_mb is not None:
            check_positive("buffer_mb", self.buffer_mb)


def refuse_repeats(settings: Settings, order: str) -> None:
    """Refuses sampling or a sampler together with an order that gives each sample once."""
    if settings.selection.repeats:
        raise BenchlibError(f"order={order!r} gives each sample once. Leave it out, or sampling and sampler.")


def _refuse_aspect(settings: Settings) -> None:
    if settings.group_by_aspect:
        raise BenchlibError(
            "group_by_aspect decides the order. Leave out any sampler, and give order='random'."
        )


def usual_order(setup: Setup) -> Order:
    """Returns the order for a backend that reads any sample as fast as any other."""
    settings, selection, count = setup.settings, setup.settings.selection, len(setup.samples)
    if not selection.repeats:
        return AspectOrder(settings, setup.samples) if settings.group_by_aspect else Order(settings, count)
    _refuse_aspect(settings)
    if selection.own_sampler is None:
        return DrawnOrder(settings, count, setup.origin)
    kind = BatchSamplerOrder if selection.sampler is None else SamplerOrder
    return kind(settings, count, setup.origin, setup.chosen)


def order_for_blocks(setup: Setup, blocks: Blocks | None, options: ChunkOptions) -> Order:
    """Returns the chunk-aware order where it is asked for or saves reading, and else the usual one."""
    samples, settings = setup.samples, setup.settings
    saves_reading = blocks and blocks.costly and options.order != "random"
    has_sampler = settings.selection.own_sampler is not None
    if options.order == "chunk-aware" and has_sampler:
        raise BenchlibError("A sampler decides the order. Leave it out, or order='chunk-aware'.")
    if saves_reading and settings.selection.repeats and options.order != "chunk-aware":
        warnings.warn(
            f"With sampling or a sampler, each sample costs a whole chunk of {samples.path}. "
            f"Convert it with chunk=1{'' if has_sampler else ', or ask for the chunk-aware order'}.",
            stacklevel=6,
        )
        return usual_order(setup)
    # With one image in a chunk, or all in memory, a true shuffle is as chunk-aware as any order.
    if not blocks or not (saves_reading or (options.order == "chunk-aware" and blocks.rows > 1)):
        return usual_order(setup)
    _refuse_aspect(settings)
    order: ChunkOrder
    if settings.selection.repeats:
        order = DrawnChunkOrder(setup, blocks, options.buffer_mb)
    else:
        order = ChunkOrder(settings, samples, blocks, options.buffer_mb)
    samples.will_read_blocks()
    order.check_mixing(is_chosen=options.order is not None or options.buffer_mb is not None)
    return order
