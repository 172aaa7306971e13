"""What torchvision's functionals do to a pending image or mask. Each raises `Unknown` for what it cannot."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torchvision.transforms.functional import _compute_resized_output_size

from benchlib.compiled.paired.pending_image import PendingImage
from benchlib.compiled.paired.pending_mask import PendingMask
from benchlib.native.given_steps import GivenAffine
from benchlib.transforms.changes import Change
from benchlib.transforms.colour import GaussianBlur
from benchlib.transforms.reading.of_torchvision import colour_of, floats, interpolation_of, require

Pending = PendingImage | PendingMask


def _image(pending: Pending) -> PendingImage:
    require(isinstance(pending, PendingImage) and pending.mean_std is None)
    assert isinstance(pending, PendingImage)
    return pending


def _fill(pending: Pending, fill: Any) -> Any:
    if isinstance(pending, PendingMask):
        require(fill is None or isinstance(fill, int))
        return fill or 0
    return colour_of(fill, 255 if _image(pending).form == "floats" else 1)


def _resize(
    pending: Pending, size: Any, interpolation: Any, max_size: Any = None, antialias: Any = True
) -> Pending:
    size = [size] if isinstance(size, int) else size
    require(size is None or len(size) == 1 or max_size is None)
    height, width = _compute_resized_output_size(pending.shape[-2:], size, max_size, allow_size_none=True)
    require(min(height, width) > 0)
    if isinstance(pending, PendingMask):
        return pending.resized(height, width, "nearest")
    name = interpolation_of(interpolation)
    require(_image(pending).form == "picture" or (antialias and name in ("bilinear", "bicubic")))
    return pending.resized(height, width, name)


def _crop(pending: Pending, top: int, left: int, height: int, width: int) -> Pending:
    require(min(height, width) > 0)
    return pending.window(int(top), int(left), int(height), int(width), _fill(pending, 0))


def _center_crop(pending: Pending, output_size: Any) -> Pending:
    def start(length: int, size: int) -> int:
        return round((length - size) / 2) if size <= length else -((size - length) // 2)

    height, width = output_size
    return _crop(pending, start(pending.shape[-2], height), start(pending.shape[-1], width), height, width)


def _resized_crop(pending: Pending, top: int, left: int, height: int, width: int, **resizing: Any) -> Pending:
    return _resize(_crop(pending, top, left, height, width), **resizing)


def _pad(pending: Pending, padding: Any, fill: Any = None, padding_mode: str = "constant") -> Pending:
    sides = [int(side) for side in floats(padding)]
    require(padding_mode == "constant" and min(sides) >= 0 and len(sides) in (1, 2, 4))
    left, top, right, bottom = sides * (4 // len(sides))
    height, width = pending.shape[-2:]
    return pending.window(-top, -left, top + height + bottom, left + width + right, _fill(pending, fill))


def _flip(vertically: bool, pending: Pending) -> Pending:
    return (pending if isinstance(pending, PendingMask) else _image(pending)).mirrored(vertically)


def _affine(pending: Pending, angle: float, translate: Any, scale: float, shear: Any, **how: Any) -> Pending:
    mode, (shear_x, shear_y) = interpolation_of(how["interpolation"]), shear
    require(how["center"] is None and mode in ("nearest", "bilinear"))
    spans = (angle, angle), (0, 0), (scale, scale), (shear_x, shear_x, shear_y, shear_y)
    step = GivenAffine(
        *spans, interpolation=mode, fill=_fill(_image(pending), how["fill"]), shift=tuple(translate)
    )
    return _image(pending).then(step, is_by_pixel=False)


def _rotate(pending: Pending, angle: float, expand: bool, **how: Any) -> Pending:
    require(not expand)
    return _affine(pending, -angle, (0, 0), 1.0, (0, 0), **how)


def _recolour(what: str, pending: Pending, *given: float, **named: float) -> Pending:
    (amount,) = (*given, *named.values())
    return _image(pending).then(Change(what, (float(amount),)), is_by_pixel=what != "contrast")


def _to_gray(pending: Pending, num_output_channels: int) -> Pending:
    require(num_output_channels == _image(pending).channels)
    return _recolour("gray", pending, 0)


def _blur(pending: Pending, kernel_size: Any, sigma: Any) -> Pending:
    require(sigma[0] == sigma[1] and max(kernel_size) < min(pending.shape[-2:]))
    return _image(pending).then(GaussianBlur(tuple(kernel_size), (sigma[0], sigma[0])), is_by_pixel=False)


def _permute(pending: Pending, permutation: Any) -> Pending:
    return _image(pending).permuted([int(channel) for channel in permutation])


def _to_dtype(pending: Pending, dtype: torch.dtype, scale: bool) -> Pending:
    require(isinstance(pending, PendingImage) and pending.form != "picture")
    assert isinstance(pending, PendingImage)
    if dtype == (torch.float32 if pending.form == "floats" else torch.uint8):
        return pending
    require(dtype == torch.float32 and scale)
    return replace(pending, form="floats")


def _normalize(pending: Pending, mean: Any, std: Any, inplace: bool) -> Pending:
    image, mean, std = _image(pending), floats(mean), floats(std)
    require(image.form == "floats" and min(std) > 0 and {len(mean), len(std)} <= {1, image.channels})
    return replace(image, mean_std=((mean * 3)[: image.channels], (std * 3)[: image.channels]))


GEOMETRIC: dict[str, Callable[..., Pending]] = {
    "resize": _resize,
    "crop": _crop,
    "center_crop": _center_crop,
    "resized_crop": _resized_crop,
    "pad": _pad,
    "horizontal_flip": partial(_flip, False),
    "vertical_flip": partial(_flip, True),
    "affine": _affine,
    "rotate": _rotate,
    "to_dtype": _to_dtype,
}
# These leave a mask as it is.
OF_COLOURS: dict[str, Callable[..., Pending]] = {
    **{
        f"adjust_{what}": partial(_recolour, what)
        for what in ("brightness", "contrast", "saturation", "hue", "hsv_saturation", "hsv_value")
    },
    "rgb_to_grayscale": _to_gray,
    "gaussian_blur": _blur,
    "permute_channels": _permute,
    "normalize": _normalize,
}
