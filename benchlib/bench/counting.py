"""How many samples a batch has."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from benchlib.base.errors import BenchlibError


def _are_single_images(part: Any) -> bool:
    """Returns True for a list of (C, H, W) images, as detection models take them."""
    return isinstance(part, list | tuple) and bool(part) and all(getattr(one, "ndim", 0) == 3 for one in part)


def images_of(batch: Any) -> Any:
    """Returns the first array in a batch, whose length is the number of samples."""
    if isinstance(batch, tuple | list) and batch and _are_single_images(batch[0]):
        return np.empty((len(batch[0]), 0))
    while isinstance(batch, tuple | list | Mapping) and batch:
        parts = list(batch.values() if isinstance(batch, Mapping) else batch)
        batch = next((part for part in parts if getattr(part, "shape", ())), parts[0])
    if not isinstance(batch, Sized) or not getattr(batch, "shape", ()):
        raise BenchlibError(
            f"Cannot count the samples in a batch that holds {type(batch).__name__}. "
            "Yield a tensor or array with one row per sample, or a tuple or dict that has one."
        )
    return batch


class CountedBatch(NamedTuple):
    rows: np.ndarray  # an empty one for each sample
    batch: Any


class _Counted:
    def __init__(self, loader: Any, sizes: Sequence[int]) -> None:
        self._loader, self._sizes = loader, sizes

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[CountedBatch]:
        return map(CountedBatch, (np.empty((size, 0)) for size in cycle(self._sizes)), self._loader)


def _sizes_of_batches(loader: Any) -> list[int]:
    if not (size := loader.batch_size):
        return [len(indices) for indices in loader.batch_sampler or ()]
    try:
        whole, rest = divmod(len(loader.sampler), size)
    except TypeError:  # a stream
        return [size]
    return [size] * whole + [rest] * bool(rest and not loader.drop_last)


def counted(loader: Iterable[Any]) -> Iterable[Any]:
    """Returns a loader whose batches can be counted.

    A `collate_fn` may give anything, such as a list of images. Then the sampler tells a batch's size.
    """
    from torch.utils.data import default_collate

    own = getattr(loader, "collate_fn", default_collate) is not default_collate
    like_dataloader = all(hasattr(type(loader), name) for name in ("__len__", "__iter__")) and all(
        hasattr(loader, name) for name in ("batch_size", "sampler", "drop_last")
    )
    sizes = _sizes_of_batches(loader) if own and like_dataloader else []
    return _Counted(loader, sizes) if sizes else loader
