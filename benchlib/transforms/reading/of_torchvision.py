"""torchvision's v1 and v2 transforms as steps. A reader raises `Unknown` for a setting that no step has."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from benchlib.transforms import colour, geometry, policies
from benchlib.transforms.changes import Change
from benchlib.transforms.erasing import RandomErasing
from benchlib.transforms.steps import Shape, Step, check_size

_PILLOW_MODES = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}

# From a transform, and the level that 1 stands for in the image that it gets: 1 in 8 bits, 255 in floats.
Reader = Callable[[Any, int], Step]


class Unknown(Exception):
    """A transform that can only run as it is."""


def require(condition: object) -> None:
    if not condition:
        raise Unknown


def interpolation_of(mode: Any) -> str:
    if isinstance(mode, Sequence) and not isinstance(mode, str):
        require(sorted(map(interpolation_of, mode)) == ["bicubic", "bilinear"])
        return "random"
    name = getattr(mode, "value", mode)
    name = _PILLOW_MODES.get(name, name)
    require(name in _PILLOW_MODES.values())
    return name


def size_of(size: Any) -> int | Shape:
    sizes = np.ravel(size).tolist()
    return check_size("size", sizes[0] if len(sizes) == 1 else sizes)


def floats(values: Any) -> Any:
    """Returns plain floats, also of one number, of NumPy's and of a tensor."""
    return tuple(np.ravel(np.asarray(values, np.float64)).tolist())


def colour_of(fill: Any, unit: int = 1) -> geometry.Colour:
    require(not isinstance(fill, Mapping))
    levels = floats(0 if fill is None else fill)
    require(len(levels) in (1, 3) and all(0 <= level * unit <= 255 for level in levels))
    red, green, blue = (round(level * unit) if unit > 1 else int(level) for level in (levels * 3)[:3])
    return red, green, blue


def _is_v2(t: Any) -> bool:
    return ".v2." in type(t).__module__


def _padding(given: Any) -> Any:
    """Returns a padding as left, top, right and bottom."""
    padding = floats(0 if given is None else given)
    require(min(padding) >= 0)
    return tuple(map(int, padding * (4 // len(padding))))


def _resized_crop(t: Any, unit: int) -> Step:
    require(0 < t.scale[0] <= t.scale[1] and 0 < t.ratio[0] <= t.ratio[1])
    mode = interpolation_of(t.interpolation)
    return geometry.RandomResizedCrop(size_of(t.size), floats(t.scale), floats(t.ratio), mode)


def _resize(t: Any, unit: int) -> Step:
    require(t.size is not None and t.max_size is None)
    size = size_of(t.size)
    both_sides = np.size(t.size) == 2
    return geometry.Resize(geometry.sides(size) if both_sides else size, interpolation_of(t.interpolation))


def _crop(t: Any, unit: int) -> Step:
    # v2 keeps its padding as left, right, top and bottom.
    padding = _padding([t.padding[i] for i in (0, 2, 1, 3)] if _is_v2(t) and t.padding else t.padding)
    require(t.padding_mode == "constant" or not (t.pad_if_needed and any(padding)))
    fill = colour_of(t.fill, unit)
    return geometry.RandomCrop(size_of(t.size), padding, fill, t.padding_mode, t.pad_if_needed)


def _warping(t: Any, unit: int) -> dict[str, Any]:
    require(getattr(t, "center", None) is None and not getattr(t, "expand", False))
    require(interpolation_of(t.interpolation) != "lanczos")
    return {"interpolation": interpolation_of(t.interpolation), "fill": colour_of(t.fill, unit)}


def _affine(t: Any, unit: int) -> Step:
    shear = floats([*(t.shear or ()), 0, 0, 0, 0][:4])
    spans = map(floats, (t.degrees, t.translate or (0, 0), t.scale or (1, 1)))
    return geometry.RandomAffine(next(spans), next(spans), next(spans), shear, **_warping(t, unit))


def _jitter(t: Any, unit: int) -> Step:
    spans = t.brightness, t.contrast, t.saturation, t.hue
    return colour.ColorJitter(*(span and floats([round(float(end), 9) for end in span]) for span in spans))


def _sometimes(what: str, amount: Callable[[Any, int], float] = lambda t, unit: 0) -> Reader:
    return lambda t, unit: colour.Sometimes(
        type(t).__name__, Change(what, (float(amount(t, unit)),)), float(t.p)
    )


def _threshold(t: Any, unit: int) -> float:
    return t.threshold * unit


def _erasing(t: Any, unit: int) -> Step:
    spans = floats(t.scale), floats(t.ratio)
    if t.value is None or isinstance(t.value, str):
        return RandomErasing(float(t.p), *spans, noise="pixel")
    return RandomErasing(float(t.p), *spans, floats(t.value))


def _auto_augment(t: Any, unit: int) -> Step:
    return policies.AutoAugment(
        tuple(map(tuple, t.policies if hasattr(t, "policies") else t._policies)), **_warping(t, unit)
    )


READERS: dict[str, Reader] = {
    "RandomResizedCrop": _resized_crop,
    "Resize": _resize,
    "CenterCrop": lambda t, unit: geometry.CenterCrop(size_of(t.size)),
    "RandomCrop": _crop,
    "Pad": lambda t, unit: geometry.Pad(_padding(t.padding), colour_of(t.fill, unit), t.padding_mode),
    "RandomHorizontalFlip": lambda t, unit: geometry.Flip(float(t.p)),
    "RandomVerticalFlip": lambda t, unit: geometry.RandomVerticalFlip(float(t.p)),
    "RandomRotation": lambda t, unit: geometry.RandomRotation(floats(t.degrees), **_warping(t, unit)),
    "RandomAffine": _affine,
    "ColorJitter": _jitter,
    "Grayscale": lambda t, unit: colour.Grayscale(),
    "RandomGrayscale": _sometimes("gray"),
    "RandomInvert": _sometimes("invert"),
    "RandomEqualize": _sometimes("equalize"),
    "RandomAutocontrast": _sometimes("autocontrast"),
    "RandomSolarize": _sometimes("solarize", _threshold),
    "RandomPosterize": _sometimes("posterize", lambda t, unit: t.bits),
    "RandomAdjustSharpness": _sometimes("sharpness", lambda t, unit: t.sharpness_factor),
    "GaussianBlur": lambda t, unit: colour.GaussianBlur(
        (int(t.kernel_size[0]), int(t.kernel_size[1])), floats(t.sigma)
    ),
    "RandomErasing": _erasing,
    "RandAugment": lambda t, unit: policies.RandAugment(
        int(t.num_ops), int(t.magnitude), int(t.num_magnitude_bins), **_warping(t, unit)
    ),
    "TrivialAugmentWide": lambda t, unit: policies.TrivialAugmentWide(
        t.num_magnitude_bins, **_warping(t, unit)
    ),
    "AutoAugment": _auto_augment,
}
