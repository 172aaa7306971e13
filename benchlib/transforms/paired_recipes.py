"""The recipes for masks and boxes, as v2 transforms. docs/annotations.md lists them."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from benchlib.transforms.changes import scale_hsv
from benchlib.transforms.paired import GRAY, PairedTransform
from benchlib.transforms.recipe import Recipe

_IGNORE = 255  # what a mask of classes is padded with
_MEAN_COLOUR = (123, 117, 104)


def adjust_hsv_saturation(image: Image.Image, gain: float) -> Image.Image:
    return scale_hsv(image, gain, is_value=False)


def adjust_hsv_value(image: Image.Image, gain: float) -> Image.Image:
    return scale_hsv(image, gain, is_value=True)


class OwnStep(v2.Transform):
    """A step that torchvision lacks. It reaches pixels only through `_call_kernel`, so it can be compiled."""

    def _padded(self, value: Any, padding: list[int], colour: Any) -> Any:
        fill = colour
        if isinstance(value, tv_tensors.Mask):
            fill = _IGNORE if value.ndim == 2 else 0
        return self._call_kernel(F.pad, value, padding=padding, fill=fill) if any(padding) else value


class CropOrPad(OwnStep):
    """Takes a random square, and pads on the right and below where the image is smaller."""

    def __init__(self, size: int, colour: Any = 0) -> None:
        super().__init__()
        self.size, self.colour = size, colour

    def make_params(self, flat_inputs: list[Any]) -> dict[str, int]:
        height, width = v2.query_size(flat_inputs)
        top, left = (int(torch.randint(max(0, side - self.size) + 1, ())) for side in (height, width))
        return {"top": top, "left": left, "height": min(height, self.size), "width": min(width, self.size)}

    def transform(self, value: Any, params: dict[str, int]) -> Any:
        padding = [0, 0, self.size - params["width"], self.size - params["height"]]
        return self._padded(self._call_kernel(F.crop, value, **params), padding, self.colour)


class Letterbox(OwnStep):
    """Resizes the long side to `size`, and pads evenly with gray to a square."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        sides = v2.query_size(flat_inputs)
        return {"size": [max(1, round(side * self.size / max(sides))) for side in sides]}

    def transform(self, value: Any, params: dict[str, Any]) -> Any:
        down, across = (self.size - side for side in params["size"])
        resized = self._call_kernel(F.resize, value, interpolation=v2.InterpolationMode.BILINEAR, **params)
        return self._padded(resized, [across // 2, down // 2, across - across // 2, down - down // 2], GRAY)


class Tile(OwnStep):
    """Resizes to `size`, and keeps a window of that: top, left, height and width."""

    def __init__(self, size: list[int], window: tuple[int, int, int, int]) -> None:
        super().__init__()
        self.size, self.window = size, window

    def transform(self, value: Any, params: dict[str, Any]) -> Any:
        resized = self._call_kernel(
            F.resize, value, size=self.size, interpolation=v2.InterpolationMode.BILINEAR
        )
        return self._call_kernel(F.crop, resized, *self.window)


class RandomHsvGains(OwnStep):
    """Turns the hue by up to a share of the circle, and changes saturation and value by up to a share."""

    _transformed_types = (Image.Image,)

    def __init__(self, hue: float, saturation: float, value: float) -> None:
        super().__init__()
        self.most = hue, saturation, value

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        return {
            "changes": [
                most * (2 * draw - 1) for most, draw in zip(self.most, torch.rand(3).tolist(), strict=True)
            ]
        }

    def _call_kernel(self, functional: Any, value: Any, *arguments: Any) -> Any:
        return functional(value, *arguments)

    def transform(self, image: Any, params: dict[str, Any]) -> Any:
        hue, saturation, value = params["changes"]
        image = self._call_kernel(F.adjust_hue, image, hue)
        image = self._call_kernel(adjust_hsv_saturation, image, 1 + saturation)
        return self._call_kernel(adjust_hsv_value, image, 1 + value)


def _segmentation(size: int, is_training: bool) -> list[Any]:
    base = size * 520 // 480
    if not is_training:
        return [v2.Resize(base)]
    return [v2.RandomResize(base // 2, 2 * base), v2.RandomHorizontalFlip(), CropOrPad(size)]


def _ssd(size: int, is_training: bool) -> list[Any]:
    zoom_out = v2.RandomZoomOut({Image.Image: _MEAN_COLOUR, "others": 0})
    steps = [v2.RandomPhotometricDistort(), zoom_out, v2.RandomIoUCrop(), v2.RandomHorizontalFlip()]
    return steps if is_training else []


def _lsj(size: int, is_training: bool) -> list[Any]:
    steps = [v2.ScaleJitter((size, size)), CropOrPad(size, _MEAN_COLOUR), v2.RandomHorizontalFlip()]
    return steps if is_training else []


def _multiscale(size: int, is_training: bool) -> list[Any]:
    sides = [side * size // 800 for side in range(480, 801, 32)]
    return (
        [v2.RandomShortestSize(sides, 1333 * size // 800), v2.RandomHorizontalFlip()] if is_training else []
    )


def _yolo(size: int, is_training: bool) -> list[Any]:
    """Returns the steps of the `yolo` recipe. In training, they come after the mosaic."""
    return [RandomHsvGains(0.015, 0.7, 0.4), v2.RandomHorizontalFlip()] if is_training else [Letterbox(size)]


_STEPS: dict[str, Callable[[int, bool], list[Any]]] = {
    "segmentation": _segmentation,
    "ssd": _ssd,
    "lsj": _lsj,
    "multiscale": _multiscale,
    "yolo": _yolo,
    "flip": lambda size, is_training: [v2.RandomHorizontalFlip()] if is_training else [],
    "none": lambda size, is_training: [],
}


def in_torchvision(paired: PairedTransform, is_training: bool, as_floats: bool) -> v2.Compose:
    """Returns a recipe's transform. Only `segmentation` normalises, since detection models do their own."""
    steps = [*_STEPS[paired.recipe](paired.size, is_training), v2.ToImage()]
    if as_floats:
        steps.append(v2.ToDtype(torch.float32, scale=True))
    if as_floats and paired.recipe == "segmentation":
        steps.append(v2.Normalize(Recipe.mean, Recipe.std))
    return v2.Compose(steps)
