"""Samples that are held in memory."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchlib.base.digest import digest
from benchlib.data.decoding.decode import from_array
from benchlib.data.extents import Extents, coding_of
from benchlib.data.samples import ARRAYS, Samples
from benchlib.data.targets import Targets


class Arrays(Samples):
    """Pictures of one shape, as (N, H, W, C)."""

    format = ARRAYS

    def __init__(self, path: Path, pixels: np.ndarray, targets: Targets | None = None) -> None:
        self.path, self.pixels = path, np.ascontiguousarray(pixels)
        self.targets = targets or Targets.unlabelled(len(pixels))
        self.channels, self.disk_bytes = pixels.shape[3], pixels.nbytes
        self.reads = f"{max(pixels.shape[1:3])}-px raw in memory"
        self.stamp = digest(str(path), hashlib.sha256(self.pixels.data).digest(), self.labels, self.classes)

    def image(self, index: int) -> Image.Image:
        return from_array(self.pixels[index])

    def encoded(self, index: int) -> None:
        return None

    def extents(self) -> Extents:
        size, shapes = self.pixels[0].size, coding_of(self.pixels.shape[1:], planar=False)
        return Extents(np.arange(len(self)) * size, size, shapes, memory=self.pixels)

    def take(self, indices: np.ndarray) -> "Arrays":
        part = Arrays(self.path, self.pixels[indices], self.targets.take(indices))
        part.split = self.split
        part.used = None if self.used is None or self.used[indices].all() else self.used[indices]
        return part

    def files(self) -> Iterator[str]:
        return iter(())
