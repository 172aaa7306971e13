"""The start of a DALI pipeline: decoding, the first crop, and the steps that DALI draws for itself."""

from collections.abc import Mapping
from typing import Any

from nvidia.dali import fn, math, types

from benchlib.backends.dali import opens
from benchlib.transforms.geometry import (
    Flip,
    PaddedCrop,
    RandomResizedCrop,
    Resize,
    ResizedCentreCrop,
    Rotate,
)
from benchlib.transforms.steps import Steps, first_out_of_place, sides

FILTERS = {"nearest": types.INTERP_NN, "bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC}
_USUAL = ((PaddedCrop,), (Flip,), (Rotate,))


def _resizing(interpolation: str) -> dict[str, Any]:
    return {"interp_type": FILTERS[interpolation], "antialias": interpolation != "nearest"}


def _centre_crop(encoded: Any, images: Any, crop: ResizedCentreCrop, exif: bool) -> Any:
    """Resizes and crops with torchvision's whole-pixel sizes and offsets. DALI's own land 4/255 away."""
    shape = fn.peek_image_shape(encoded, adjust_orientation=exif)[:2]
    resized = fn.cast(shape * crop.short_side // math.min(shape[0], shape[1]), dtype=types.INT32)
    margin = resized - types.Constant(sides(crop.size), dtype=types.INT32)
    half = margin // 2
    anchor = half + (margin & half & 1)  # Python's round(margin / 2): a half goes to the even side
    images = fn.resize(images, size=fn.cast(resized, dtype=types.FLOAT), **_resizing(crop.interpolation))
    return fn.slice(images, start=anchor, shape=sides(crop.size), axes=[0, 1])


def opened(encoded: Any, whole: Any, steps: Steps, decoding: Mapping[str, Any]) -> tuple[Any, Steps]:
    """Returns the images after the first step, and the steps that are left.

    Views share the decoded `whole`.
    """
    first = steps[0] if steps and opens(steps[0]) else None
    if isinstance(first, RandomResizedCrop):
        box: dict[str, Any] = {"random_area": first.scale, "random_aspect_ratio": first.ratio}
        resizing = {"size": sides(first.size), **_resizing(first.interpolation)}
        if whole is not None:
            return fn.random_resized_crop(whole, **box, **resizing), steps[1:]
        return fn.resize(fn.decoders.image_random_crop(encoded, **box, **decoding), **resizing), steps[1:]
    images = fn.decoders.image(encoded, **decoding) if whole is None else whole
    if isinstance(first, ResizedCentreCrop):
        images = _centre_crop(encoded, images, first, decoding["adjust_orientation"])
    elif isinstance(first, Resize):
        images = fn.resize(images, size=first.size, **_resizing(first.interpolation))
    return images, steps[bool(first) :]


def are_usual(steps: Steps) -> bool:
    return first_out_of_place(steps, _USUAL) is None


def with_usual_steps(images: Any, steps: Steps) -> tuple[Any, float]:
    """Returns the images after the steps, and the chance of a flip.

    Symmetric angles let that come last, for free.
    """
    flip = 0.0
    for step in steps:
        match step:
            case PaddedCrop(size, pad):
                shifts = fn.random.uniform(values=list(range(-pad, pad + 1)), shape=[2])
                start = fn.cast(shifts, dtype=types.INT32)
                images = fn.slice(
                    images, start=start, shape=sides(size), axes=[0, 1], out_of_bounds_policy="pad"
                )
            case Flip(probability):
                flip = probability
            case Rotate(degrees):
                angle = fn.random.uniform(range=[-degrees, degrees])
                images = fn.rotate(
                    images, angle=angle, keep_size=True, fill_value=0, interp_type=types.INTERP_NN
                )
    return images, flip
