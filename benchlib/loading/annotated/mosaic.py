"""YOLO's mosaic: four images around a random centre, scaled and shifted, of which a square is kept."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchlib.data.annotations.objects import Objects
from benchlib.loading.annotated.example import Example
from benchlib.transforms.paired import GRAY
from benchlib.transforms.paired_recipes import Tile

_LEAST_SIDE, _LEAST_SHARE_LEFT = 2, 0.1  # of a box that stays
Transformed = Callable[[Any, Example], tuple[Any, Any]]  # runs a v2 step on an example


def _kept(boxes: np.ndarray, whole_areas: np.ndarray) -> np.ndarray:
    sides = boxes[:, 2:] - boxes[:, :2]
    return (sides > _LEAST_SIDE).all(1) & (sides.prod(1) > _LEAST_SHARE_LEFT * whole_areas)


def _on_canvas(planes: np.ndarray, top: int, left: int, size: int) -> np.ndarray:
    below, beside = size - top - planes.shape[-2], size - left - planes.shape[-1]
    return np.pad(planes, ((0, 0), (top, below), (left, beside)))


def _joined(parts: Sequence[np.ndarray | None], like: np.ndarray | None, shape: tuple[int, ...]) -> Any:
    return None if like is None else np.concatenate([np.zeros((0, *shape), like.dtype), *parts])


def mosaic(four: Sequence[Example], size: int, transformed: Transformed) -> tuple[Image.Image, Example]:
    """Returns the picture, and the first example with all objects that can be seen in it."""
    *centre, scale, down, across = torch.rand(5).tolist()
    scale, shift = 0.5 + scale, (0.4 + 0.2 * np.array([down, across])) * size
    # The four lie on a square of twice the size, whose middle comes to lie at `shift`.
    centre = np.rint((np.array(centre) - 0.5) * size * scale + shift).astype(int)
    low, high = (np.rint(shift + side * size * scale).astype(int).clip(0, size) for side in (-1, 1))
    canvas, found = Image.new("RGB", (size, size), GRAY), []
    for place, example in enumerate(four):
        assert example.objects
        sides = np.maximum(1, np.rint(np.array(example.size) * size * scale / max(example.size))).astype(int)
        corner = centre - sides * (place < 2, place % 2 == 0)
        start, end = np.maximum(corner, low), np.minimum(corner + sides, high)
        if (end <= start).any():
            continue
        window = (*(start - corner).tolist(), *(end - start).tolist())
        picture, target = transformed(Tile(sides.tolist(), window), example)
        canvas.paste(picture, tuple(start[::-1].tolist()))
        stored = example.objects.boxes
        areas = (stored[:, 2:] - stored[:, :2]).prod(1) * (sides / example.size).prod()
        kept, offset = _kept(boxes := target["boxes"].numpy(), areas), start[::-1].astype(np.float32)
        masks = (
            _on_canvas(target["masks"].numpy()[kept], start[0], start[1], size) if "masks" in target else None
        )
        points = None
        if "keypoints" in target:
            points = target["keypoints"].numpy()[kept]
            points[..., 2] *= ((points[..., :2] >= 0) & (points[..., :2] < (end - start)[::-1])).all(2)
            points[..., :2] += offset
        found.append((boxes[kept] + np.tile(offset, 2), example.objects.labels[kept], masks, points))
    first = four[0].objects
    assert first
    shapes = (4,), (), (size, size), () if first.keypoints is None else first.keypoints.shape[1:]
    parts = [_joined([one[n] for one in found], first[n], shapes[n]) for n in range(len(first))]
    return canvas, four[0]._replace(objects=Objects(*parts), size=(size, size))
