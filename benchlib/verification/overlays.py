"""Small pictures of samples, with their masks, boxes, keypoints or captions drawn on them."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

from benchlib.base.errors import printable
from benchlib.data.annotations.objects import IGNORE

SIDE = 224
_CAPTION_LINES, _LINE_HEIGHT, _CHARACTERS = 3, 15, 36


def _colours() -> np.ndarray:
    from matplotlib import colormaps

    return (255 * colormaps["tab20"](np.arange(20) * 2 % 20 + np.arange(20) // 10)[:, :3]).astype(np.uint8)


def as_levels(image: torch.Tensor) -> np.ndarray:
    """Returns a (C, H, W) image as 8-bit RGB. Floats that leave the range from 0 to 1 are stretched to it."""
    values = image.float().cpu().numpy().transpose(1, 2, 0) / (255 if image.dtype == torch.uint8 else 1)
    if values.min() < 0 or values.max() > 1:
        values = (values - values.min()) / max(np.ptp(values), 1e-12)
    return np.rint(255 * values[..., np.minimum(np.arange(3), values.shape[2] - 1)]).astype(np.uint8)


def _tinted(pixels: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Tints each pixel whose number is not 0. Those to be ignored become white."""
    colours = np.where((numbers == IGNORE)[..., None], 255, _colours()[numbers % 20])
    return np.where((numbers != 0)[..., None], pixels // 2 + colours // 2, pixels).astype(np.uint8)


def _draw_objects(picture: Image.Image, target: dict[str, Any], scale: float, classes: Sequence[str]) -> None:
    draw, colours = ImageDraw.Draw(picture), _colours()
    for box, label in zip((target["boxes"] * scale).tolist(), target["labels"].tolist(), strict=True):
        colour = tuple(colours[label % 20].tolist())
        corners = [min(box[::2]), min(box[1::2]), max(box[::2]), max(box[1::2])]
        draw.rectangle(corners, outline=colour, width=2)
        if corners[2] - corners[0] > SIDE / 5 and 0 <= label < len(classes):
            draw.text(
                (corners[0] + 3, corners[1] + 1), classes[label], "white", stroke_width=1, stroke_fill="black"
            )
    for x, y, visibility in target["keypoints"].flatten(0, 1).tolist() if "keypoints" in target else ():
        if visibility:
            draw.circle((x * scale, y * scale), 2, "yellow", "black")


def _draw_caption(picture: Image.Image, caption: str) -> None:
    lines = textwrap.wrap(printable(caption), _CHARACTERS, max_lines=_CAPTION_LINES, placeholder=" ...")
    draw, top = ImageDraw.Draw(picture, "RGBA"), SIDE - _LINE_HEIGHT * len(lines) - 4
    draw.rectangle((0, top, SIDE, SIDE), (0, 0, 0, 170))
    draw.multiline_text((3, top + 1), "\n".join(lines), "white", font_size=12, spacing=2)


def overlay(pixels: np.ndarray, target: Any, classes: Sequence[str]) -> np.ndarray:
    """Returns a square picture of 8-bit RGB pixels with their mask, objects or caption."""
    if isinstance(target, torch.Tensor):
        pixels = _tinted(pixels, target.cpu().numpy())
    elif isinstance(target, dict) and len(target.get("masks", ())):
        numbers = torch.arange(1, len(target["masks"]) + 1)[:, None, None] * target["masks"].cpu()
        pixels = _tinted(pixels, numbers.amax(0).numpy())
    picture = ImageOps.contain(Image.fromarray(pixels).convert("RGB"), (SIDE, SIDE))
    if isinstance(target, dict):
        _draw_objects(picture, target, picture.width / pixels.shape[1], classes)
    picture = ImageOps.pad(picture, (SIDE, SIDE), color="white")
    if isinstance(target, str):
        _draw_caption(picture, target)
    return np.asarray(picture)
