"""Copies of a user's steps with their ranges narrowed to single values, so that each has few outcomes."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from benchlib.transforms.reading.parts import known_name

_SIZE = 14  # of what is cut from a small probe


def _one_value(span: Any) -> Any:
    """Returns a range that holds only one value, near the upper end of `span`."""
    return span and [span[1] - (span[1] - span[0]) / 4] * 2


def _ranges(*names: str) -> Callable[[Any], None]:
    def pin(part: Any) -> None:
        for name in names:
            setattr(part, name, _one_value(getattr(part, name)))

    return pin


def _size(part: Any) -> None:
    sides = [_SIZE, _SIZE + 2][: len(part.size)] if isinstance(part.size, Sequence) else _SIZE
    part.size = sides


def _crop(part: Any) -> None:
    _size(part)
    if isinstance(part.padding, Sequence):
        part.padding = [min(side, 1 + place % 2) for place, side in enumerate(part.padding)]
    elif part.padding:
        part.padding = 1


def _pad(part: Any) -> None:
    part.padding = (
        [side % 7 for side in part.padding] if isinstance(part.padding, Sequence) else part.padding % 7
    )


def _resized_crop(part: Any) -> None:
    _size(part)
    part.scale = (0.8, 0.8)


def _affine(part: Any) -> None:
    _ranges("degrees", "scale")(part)
    part.translate = part.translate and [min(share, 0.08) for share in part.translate]
    part.shear = part.shear and [*_one_value(part.shear[:2]), *_one_value(part.shear[2:])]


def _blur(part: Any) -> None:
    _ranges("sigma")(part)
    part.kernel_size = [min(side, 9) for side in part.kernel_size]


def _erasing(part: Any) -> None:
    if hasattr(part, "min_area"):  # timm's
        part.min_area = part.max_area = 0.6
        part.probability = part.min_count = part.max_count = 1
    else:
        part.scale = (0.6, 0.6)


def _timms_operation(operation: Any) -> Any:
    pinned = copy.copy(operation)
    pinned.magnitude_std, pinned.prob = 0, 1
    return pinned


def _rand_augment(part: Any) -> None:
    if hasattr(part, "ops"):  # timm's
        part.ops, part.num_layers = [*map(_timms_operation, part.ops)], 1
    else:
        part.num_ops = 1


def _auto_augment(part: Any) -> None:
    """Makes each operation a policy of its own, since one would magnify the rounding of another."""
    if type(part).__module__.startswith("timm"):
        part.policy = [[_timms_operation(operation)] for policy in part.policy for operation in policy]
    else:
        name = "policies" if hasattr(part, "policies") else "_policies"
        setattr(
            part, name, [((op, 1.0, level),) for policy in getattr(part, name) for op, _, level in policy]
        )


_PINS: dict[str, Callable[[Any], None]] = {
    "RandomResizedCrop": _resized_crop,
    "RandomResizedCropAndInterpolation": _resized_crop,
    "Resize": _size,
    "CenterCrop": _size,
    "RandomCrop": _crop,
    "Pad": _pad,
    "RandomRotation": _ranges("degrees"),
    "RandomAffine": _affine,
    "ColorJitter": _ranges("brightness", "contrast", "saturation", "hue"),
    "GaussianBlur": _blur,
    "RandomErasing": _erasing,
    "RandAugment": _rand_augment,
    "AutoAugment": _auto_augment,
    "TrivialAugmentWide": lambda part: setattr(part, "num_magnitude_bins", 3),
}


def pinned(part: Any) -> Any:
    """Returns a copy of a step that always applies, with one value for each of its ranges."""
    part = copy.deepcopy(part)
    if isinstance(getattr(part, "p", None), int | float):
        part.p = 1.0
    if pin := _PINS.get(known_name(part)):
        pin(part)
    return part
