"""What timm's `create_transform` builds, as steps."""

import math
from typing import Any

from benchlib.transforms.erasing import RandomErasing
from benchlib.transforms.reading import of_torchvision
from benchlib.transforms.reading.of_torchvision import Reader, colour_of, interpolation_of, require
from benchlib.transforms.steps import Step
from benchlib.transforms.timm_policies import OPERATIONS, AugmentOp, TimmAutoAugment, TimmRandAugment


def _operation(op: Any) -> AugmentOp:
    from timm.data import auto_augment

    require(type(op) is auto_augment.AugmentOp and op.name in OPERATIONS)
    require(
        (op.aug_fn, op.level_fn) == (auto_augment.NAME_TO_OP[op.name], auto_augment.LEVEL_TO_ARG[op.name])
    )
    require(interpolation_of(op.kwargs["resample"]) != "lanczos")
    in_pixels = op.name in ("TranslateX", "TranslateY")
    return AugmentOp(
        op.name,
        op.magnitude,
        None if math.isinf(op.magnitude_std) else op.magnitude_std,
        interpolation_of(op.kwargs["resample"]),
        colour_of(op.kwargs["fillcolor"]),
        min(1.0, op.prob),
        op.magnitude_max or 10,
        op.hparams["translate_const"] if in_pixels else op.hparams.get("translate_pct", 0.45),
    )


def _rand_augment(t: Any, unit: int) -> Step:
    require(t.choice_weights is None)
    return TimmRandAugment(tuple(map(_operation, t.ops)), t.num_layers)


def _erasing(t: Any, unit: int) -> Step:
    low, high = (round(math.exp(end), 12) for end in t.log_aspect_ratio)
    noise = "pixel" if t.per_pixel else "box" if t.rand_color else "none"
    counts = tuple(range(t.min_count, t.max_count + 1))
    return RandomErasing(t.probability, (t.min_area, t.max_area), (low, high), noise=noise, counts=counts)


READERS: dict[str, Reader] = {
    "RandomResizedCropAndInterpolation": of_torchvision.READERS["RandomResizedCrop"],
    "RandAugment": _rand_augment,
    "AutoAugment": lambda t, unit: TimmAutoAugment(tuple(tuple(map(_operation, ops)) for ops in t.policy)),
    "RandomErasing": _erasing,
}
