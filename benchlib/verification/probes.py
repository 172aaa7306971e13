"""Probe images, whose pixels say which image they are and where in it they lie.

In colour, red is the same all over and names the probe, green rises to the right, and blue downwards. A
delivered crop therefore gives away its own box. Gray has room for only one of the two, so there the even
probes are flat and name themselves, and the odd ones rise to the right and, half as fast, downwards.
"""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchlib.base.cache import cache_dir, derived
from benchlib.data.image_files import ImageFiles
from benchlib.data.targets import Targets
from benchlib.order.spread import spread

COUNT = 128
VERSION = 1  # raise it with any change to the images or to `read_probes`, since both are cached
WIDTH, HEIGHT = 160, 120
_RISE = 195  # of green and blue, from edge to edge
_GRAY_RISES = (120, 60)
_BLACK = 15  # no probe has a pixel this dark
_FLAT = 0.02
_GRID = 24  # pixels per side that are looked at


def _level(probe: Any) -> Any:
    return 40 + 3 * (probe * 37 % 64)  # neighbours lie far apart


def _picture(probe: int, gray: bool) -> Image.Image:
    y, x = (np.indices((HEIGHT, WIDTH)) + 0.5) / np.reshape((HEIGHT, WIDTH), (2, 1, 1))
    planes = [np.full_like(x, _level(probe)), 30 + _RISE * x, 30 + _RISE * y]
    if gray:
        planes = [40 + _GRAY_RISES[0] * x + _GRAY_RISES[1] * y if probe % 2 else planes[0]] * 3
    return Image.fromarray(np.rint(np.dstack(planes)).astype(np.uint8))


def probe_files(gray: bool, channels: int) -> ImageFiles:
    """Class folders with one JPEG each, so that a probe's label is its number."""
    classes = [f"{probe:03}" for probe in range(COUNT)]

    def build(root: Path) -> None:
        for probe, name in enumerate(classes):
            (root / name).mkdir(parents=True)
            _picture(probe, gray).save(root / name / "probe.jpg", quality=98, subsampling=0)

    root = derived(cache_dir("probes") / f"{'gray' if gray else 'colour'}-v{VERSION}", build).path
    names = [f"{name}/probe.jpg" for name in classes]
    return ImageFiles.named(root, names, Targets.of_classes(np.arange(COUNT), classes), channels=channels)


def grid(side: int) -> np.ndarray:
    """Returns the rows, or the columns, that `read_probes` needs."""
    return spread(side, _GRID)


def read_probes(pixels: np.ndarray, probes: np.ndarray, gray: bool) -> dict[str, np.ndarray]:
    """Returns what was done to each image, from its (N, grid, grid, C) levels. NaN where a probe cannot tell.

    Lengths are shares of the probe's sides. `level` and `tint` are out of 255.
    """
    count, side = len(pixels), pixels.shape[1]
    levels = pixels.reshape(count, side * side, -1).astype(np.float64)
    lit = levels.max(axis=2) > _BLACK
    # The plane through each channel, without the black that padding and rotation leave.
    y, x = np.indices((side, side)).reshape(2, -1) / (side - 1) - 0.5
    terms = np.stack([np.ones_like(x), x, y], axis=1) * lit[..., None]
    planes = np.linalg.solve(terms.mT @ terms + 1e-6 * np.eye(3), terms.mT @ levels)
    roughness = np.sqrt(((terms @ planes - levels * lit[..., None]) ** 2).mean(axis=(1, 2)))
    middle, right, down = planes[:, 0], planes[:, 1], planes[:, 2]
    flat = probes % 2 == 0 if gray else np.ones(count, bool)
    if gray:
        a, d = (
            np.where(flat, np.nan, slope[:, 0] / rise)
            for slope, rise in zip((right, down), _GRAY_RISES, strict=True)
        )
        b = c = 0 * a
        u = v = middle[:, 0] / sum(_GRAY_RISES) + 0 * a
    else:
        (a, c), (b, d), (u, v) = (part[:, 1:].T / _RISE for part in (right, down, middle))
    return {
        "black": 1 - lit.mean(axis=1),
        "tint": np.where(flat, np.hypot(right[:, 0], down[:, 0]), np.nan),
        "level": np.where(flat, middle[:, 0] - _level(probes), np.nan),
        # A change of colour can leave a channel almost flat, and then the sign of its slope is chance.
        "upside_down": np.sign(-d) * (np.abs(d) > _FLAT),
        "mirrored": np.sign(-a) * (np.abs(a) > _FLAT),
        "size": np.sqrt(np.abs(a * d - b * c)),
        "shape": np.hypot(a, c) - np.hypot(b, d),
        "left": u,
        "top": v,
        "slant": b,
        "roughness": roughness,
    }
