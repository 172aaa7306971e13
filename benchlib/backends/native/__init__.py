"""The `native` backend: benchlib's own compiled loader."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from benchlib.loading.backend import Backend
from benchlib.loading.chunk_aware import ChunkOptions
from benchlib.recipes.steps import Flip, PaddedCrop, RandomResizedCrop, ResizedCentreCrop, Rotate


@dataclass(frozen=True)
class NativeOptions(ChunkOptions):
    format: Literal["beton", "hdf5"] | None = None
    batch_transform: Callable[[torch.Tensor, torch.Tensor], Any] | None = None


NATIVE = Backend(
    "native",
    f"{__name__}.loader:NativeLoader",
    ("beton", "hdf5"),
    NativeOptions,
    steps=((RandomResizedCrop, ResizedCentreCrop), (PaddedCrop,), (Flip,), (Rotate,)),
    reads_any_format=True,
    has_stages=True,
    lineup={"encoding": (None, "jpeg", "raw")},  # None reads the source as it is
)
