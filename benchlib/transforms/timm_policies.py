"""timm's automatic augmentations, whose magnitudes vary from image to image. They need no timm."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

from benchlib.transforms.chance import RandomApply, RandomChoice, in_turn
from benchlib.transforms.changes import Change
from benchlib.transforms.geometry import Colour
from benchlib.transforms.steps import Step, Steps

_QUANTILES = 101  # that stand for a magnitude's distribution
_BLENDS = {
    "Color": "saturation",
    "Contrast": "contrast",
    "Brightness": "brightness",
    "Sharpness": "sharpness",
}

# For each of timm's names: the change, and its amount at a strength from 0 to 1 and a sign.
OPERATIONS: dict[str, tuple[str, Callable[[float, int], float]]] = {
    **{name: (name.lower(), lambda s, sign: 0) for name in ("AutoContrast", "Equalize", "Invert")},
    **{name: (what, lambda s, sign: 1.8 * s + 0.1) for name, what in _BLENDS.items()},
    **{f"{n}Increasing": (what, lambda s, sign: max(0.1, 1 + 0.9 * sign * s)) for n, what in _BLENDS.items()},
    "Posterize": ("posterize", lambda s, sign: min(8, int(4 * s))),
    "PosterizeIncreasing": ("posterize", lambda s, sign: max(0, 4 - int(4 * s))),
    "PosterizeOriginal": ("posterize", lambda s, sign: min(8, 4 + int(4 * s))),
    "Solarize": ("solarize", lambda s, sign: min(256, int(256 * s))),
    "SolarizeIncreasing": ("solarize", lambda s, sign: 256 - min(256, int(256 * s))),
    "SolarizeAdd": ("solarize_add", lambda s, sign: min(128, int(110 * s))),
    "Rotate": ("rotate", lambda s, sign: 30 * sign * s),
    "ShearX": ("shear_x", lambda s, sign: 0.3 * sign * s),
    "ShearY": ("shear_y", lambda s, sign: 0.3 * sign * s),
    "TranslateX": ("shift_x", lambda s, sign: sign * s),
    "TranslateY": ("shift_y", lambda s, sign: sign * s),
    "TranslateXRel": ("share_x", lambda s, sign: sign * s),
    "TranslateYRel": ("share_y", lambda s, sign: sign * s),
}
_INCREASING = (
    *("AutoContrast", "Equalize", "Invert", "Rotate", "SolarizeAdd"),
    *(f"{name}Increasing" for name in ("Posterize", "Solarize", *_BLENDS)),
    *("ShearX", "ShearY", "TranslateXRel", "TranslateYRel"),
)


class _Composite(Step):
    def in_torchvision(self, transforms: Any) -> Any:
        return in_turn(self.simpler() or (), transforms)


@dataclass(frozen=True)
class AugmentOp(_Composite):
    operation: str
    magnitude: float  # 10 is full strength
    deviation: float | None  # of the magnitude. None draws it evenly from 0 up
    interpolation: str
    fill: Colour
    probability: float = 0.5
    most: float = 10
    reach: float = 0.45  # of a translation at full strength: in pixels, or as a share of the side

    def _magnitude_at(self, quantile: float) -> float:
        if self.deviation is None:
            return quantile * self.magnitude
        return self.magnitude + self.deviation * NormalDist().inv_cdf(quantile)

    def simpler(self) -> Steps:
        what, amount = OPERATIONS[self.operation]
        magnitudes = [self._magnitude_at((n + 0.5) / _QUANTILES) for n in range(_QUANTILES)]
        unit = self.reach if self.operation.startswith("Translate") else 1
        amounts = [
            unit * amount(min(max(m, 0), self.most) / 10, sign) for m in magnitudes for sign in (1, -1)
        ]
        change = Change(what, tuple(amounts), interpolation=self.interpolation, fill=self.fill)
        return (RandomApply((change,), self.probability),)


@dataclass(frozen=True)
class TimmRandAugment(_Composite):
    operations: tuple[AugmentOp, ...] = field(repr=False)
    layers: int = 2

    def simpler(self) -> Steps:
        return (RandomChoice(tuple((operation,) for operation in self.operations)),) * self.layers

    def __str__(self) -> str:
        first = self.operations[0]
        return f"timm's RandAugment(layers={self.layers}, magnitude={first.magnitude}, std={first.deviation})"


@dataclass(frozen=True)
class TimmAutoAugment(_Composite):
    policies: tuple[Steps, ...] = field(repr=False)

    def simpler(self) -> Steps:
        return (RandomChoice(self.policies),)

    @property
    def name(self) -> str:
        return "timm's AutoAugment"


def increasing_rand_augment(magnitude: float, interpolation: str, fill: Colour) -> TimmRandAugment:
    """Returns timm's policy `rand-m<magnitude>-mstd0.5-inc1`."""
    return TimmRandAugment(
        tuple(AugmentOp(name, magnitude, 0.5, interpolation, fill) for name in _INCREASING)
    )
