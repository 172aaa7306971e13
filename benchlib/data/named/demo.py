"""The `demo` source: an ImageNet-like tree of JPEGs, generated from photographs that ship with scikit-image.

Decoding cost follows from dimensions, chroma subsampling and file size, so those imitate ImageNet's.
"""

from functools import cache, partial
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

from benchlib.base.cache import cache_dir, derived
from benchlib.base.limits import usable_cores
from benchlib.base.parallel import ordered_map, spans
from benchlib.base.progress import Bar

# Class name: file in skimage/data. All are CC0 or in the public domain; docs/data.md credits them.
PHOTOS = {
    "astronaut": "astronaut.png",
    "brick": "brick.png",
    "camera": "camera.png",
    "cat": "chelsea.png",
    "coffee": "coffee.png",
    "galaxies": "hubble_deep_field.jpg",
    "grass": "grass.png",
    "gravel": "gravel.png",
    "retina": "retina.jpg",
    "rocket": "rocket.jpg",
}
PER_CLASS = {"train": 200, "val": 50}

_VERSION = 1  # raise it with any change to the images: it names the folder in the cache
_SHAPES = {(500, 375): 0.5, (500, 333): 0.2, (375, 500): 0.12, (333, 500): 0.08, (640, 480): 0.1}
_QUALITIES = {96: 0.72, 92: 0.1, 80: 0.18}
_SHARE_444 = 0.78  # the rest is 4:2:0


@cache
def _photo(name: str) -> Image.Image:
    with (files("skimage") / "data" / PHOTOS[name]).open("rb") as file:
        return Image.open(file).convert("RGB")


def write_image(path: Path, name: str, seed: tuple[int, ...]) -> None:
    """Writes one view of the photograph `name`, with its own framing, coloured light and sensor noise."""
    rng = np.random.default_rng(seed)
    photo = _photo(name)
    width, height = list(_SHAPES)[rng.choice(len(_SHAPES), p=list(_SHAPES.values()))]
    zoom = min(photo.width / width, photo.height / height) * rng.uniform(0.65, 1.0)
    left, top = rng.uniform(0, photo.width - width * zoom), rng.uniform(0, photo.height - height * zoom)
    box = (left, top, left + width * zoom, top + height * zoom)
    view = photo.resize((width, height), Image.Resampling.BICUBIC, box)

    # The light makes any two views differ at a glance, which verification needs to tell them apart.
    corners = Image.fromarray(rng.integers(150, 256, (3, 3, 3), dtype=np.uint8))
    light = np.asarray(corners.resize((width, height), Image.Resampling.BILINEAR), dtype=np.float32) / 200
    grain = rng.standard_normal((height, width, 1), dtype=np.float32) * rng.uniform(2, 9)
    pixels = np.clip((np.asarray(view) + np.float32(12)) * light + grain, 0, 255).astype(np.uint8)

    quality = int(rng.choice(list(_QUALITIES), p=list(_QUALITIES.values())))
    Image.fromarray(pixels).save(path, quality=quality, subsampling=0 if rng.random() < _SHARE_444 else 2)


def _write_some(root: Path, task: tuple[str, str, range]) -> int:
    split, name, numbers = task
    (root / split / name).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        seed = (list(PER_CLASS).index(split), list(PHOTOS).index(name), number)
        write_image(root / split / name / f"{number:04}.jpg", name, seed)
    return len(numbers)


def _generate(root: Path) -> None:
    tasks = [(s, name, part) for s, n in PER_CLASS.items() for name in PHOTOS for part in spans(n, 25)]
    with Bar("Generating the demo set", len(PHOTOS) * sum(PER_CLASS.values())) as bar:
        for count in ordered_map(partial(_write_some, root), tasks, usable_cores()):
            bar.update(count)


def demo_folder() -> Path:
    """Returns the folder of the demo set in the cache. It is generated on first use."""
    return derived(cache_dir("demo") / f"v{_VERSION}", _generate).path
