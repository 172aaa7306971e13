"""Changes that take at most one number, of which colour steps and policies are made."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from benchlib.transforms.chance import draw_from
from benchlib.transforms.geometry import BLACK, Colour, interpolating
from benchlib.transforms.steps import Step


def scale_hsv(image: Image.Image, gain: float, is_value: bool) -> Image.Image:
    """Returns an RGB image with HSV's saturation or value multiplied, as far as that can go."""
    pixels = np.asarray(image, np.float32).transpose(2, 0, 1).copy()
    high, low = pixels.max(0), pixels.min(0)
    factor = np.minimum(
        gain, (255 if is_value else high) / np.maximum(high if is_value else high - low, 1e-6)
    )
    changed = pixels * factor + (0.5 if is_value else high - high * factor + 0.5)
    return Image.fromarray(changed.clip(0, 255).astype(np.uint8).transpose(1, 2, 0))


# Each takes `torchvision.transforms.functional`, the image and the amount.
_OF_COLOUR: dict[str, Callable[..., Image.Image]] = {
    "brightness": lambda f, image, factor: f.adjust_brightness(image, factor),
    "contrast": lambda f, image, factor: f.adjust_contrast(image, factor),
    "saturation": lambda f, image, factor: f.adjust_saturation(image, factor),
    "hue": lambda f, image, turn: f.adjust_hue(image, turn),
    "hsv_saturation": lambda f, image, gain: scale_hsv(image, gain, is_value=False),
    "hsv_value": lambda f, image, gain: scale_hsv(image, gain, is_value=True),
    "sharpness": lambda f, image, factor: f.adjust_sharpness(image, factor),
    "posterize": lambda f, image, bits: f.posterize(image, int(bits)),
    "solarize": lambda f, image, threshold: f.solarize(image, threshold),
    "solarize_add": lambda f, image, more: image.point(lambda v: min(255, v + int(more)) if v < 128 else v),
    "invert": lambda f, image, _: f.invert(image),
    "autocontrast": lambda f, image, _: f.autocontrast(image),
    "equalize": lambda f, image, _: f.equalize(image),
    "gray": lambda f, image, _: f.rgb_to_grayscale(image, len(image.getbands())),
}

# From the amount, the width and the height to arguments of torchvision's `affine`.
MOVES: dict[str, Callable[[float, int, int], dict[str, Any]]] = {
    "rotate": lambda degrees, w, h: {"angle": -degrees},
    "shear_x": lambda slope, w, h: {"shear": [math.degrees(math.atan(slope)), 0], "center": [0, 0]},
    "shear_y": lambda slope, w, h: {"shear": [0, math.degrees(math.atan(slope))], "center": [0, 0]},
    "shift_x": lambda pixels, w, h: {"translate": [pixels, 0]},
    "shift_y": lambda pixels, w, h: {"translate": [0, pixels]},
    "share_x": lambda share, w, h: {"translate": [share * w, 0]},
    "share_y": lambda share, w, h: {"translate": [0, share * h]},
    "whole_share_x": lambda share, w, h: {"translate": [int(share * w), 0]},
    "whole_share_y": lambda share, w, h: {"translate": [0, int(share * h)]},
}


@dataclass(frozen=True)
class Change(Step):
    what: str
    amounts: tuple[float, ...] = (0.0,)  # one of these, each as likely
    between: bool = False  # or anything between the two
    interpolation: str = "nearest"  # this and `fill` are for the MOVES
    fill: Colour = BLACK

    def _apply(self, mode: Any, image: Image.Image) -> Image.Image:
        import torch
        from torchvision.transforms import functional

        amount = float(torch.empty(1).uniform_(*self.amounts)) if self.between else draw_from(self.amounts)
        if self.what not in MOVES:
            return _OF_COLOUR[self.what](functional, image, amount)
        still = {"angle": 0.0, "translate": [0, 0], "scale": 1.0, "shear": [0, 0]}
        move = still | MOVES[self.what](amount, *image.size)
        fill = Image.new("RGB", (1, 1), self.fill).convert(image.mode).getpixel((0, 0))
        return functional.affine(image, **move, interpolation=mode, fill=fill)

    def in_torchvision(self, transforms: Any) -> Any:
        return interpolating(self.interpolation, transforms, lambda mode: partial(self._apply, mode))

    def __str__(self) -> str:
        low, high = min(self.amounts), max(self.amounts)
        return f"{self.what}({f'{low:g} to ' * (low < high)}{f'{high:g}' * any(self.amounts)})"
