"""torchvision's automatic augmentations. Each is a choice among changes, at strengths from a table."""

from dataclasses import dataclass, field
from typing import Any

from benchlib.transforms.chance import RandomApply, RandomChoice
from benchlib.transforms.changes import Change
from benchlib.transforms.geometry import BLACK, Colour, fill_for
from benchlib.transforms.steps import Step, Steps

_BLENDS = {
    "Brightness": "brightness",
    "Color": "saturation",
    "Contrast": "contrast",
    "Sharpness": "sharpness",
}
_PLAIN = {"AutoContrast": "autocontrast", "Equalize": "equalize"}
# The change behind each move, and its largest amount.
_MOVES = {
    "ShearX": ("shear_x", 0.3),
    "ShearY": ("shear_y", 0.3),
    "TranslateX": ("whole_share_x", 150 / 331),
    "TranslateY": ("whole_share_y", 150 / 331),
    "Rotate": ("rotate", 30.0),
}
_WIDE_MOVES = {
    "ShearX": ("shear_x", 0.99),
    "ShearY": ("shear_y", 0.99),
    "TranslateX": ("shift_x", 32.0),
    "TranslateY": ("shift_y", 32.0),
    "Rotate": ("rotate", 135.0),
}
_NAMES = ("Identity", *_MOVES, *_BLENDS, "Posterize", "Solarize", *_PLAIN)


@dataclass(frozen=True, kw_only=True)
class _Policy(Step):
    interpolation: str = "nearest"
    fill: Colour = BLACK

    def _arguments(self, transforms: Any) -> dict[str, Any]:
        mode = transforms.InterpolationMode(self.interpolation)
        return {"interpolation": mode, "fill": fill_for(self.fill)}

    def _operation(self, name: str, strengths: list[float], wide: bool = False) -> Steps:
        """Returns the steps of one operation. `strengths` run from 0 to 1."""
        signed = [sign * strength for strength in strengths for sign in (1, -1)]
        if name in _MOVES:
            what, most = (_WIDE_MOVES if wide else _MOVES)[name]
            amounts = [int(most * s) if what.startswith("shift") else most * s for s in signed]
            return (Change(what, tuple(amounts), interpolation=self.interpolation, fill=self.fill),)
        if name in _BLENDS:
            return (Change(_BLENDS[name], tuple(1 + (0.99 if wide else 0.9) * s for s in signed)),)
        if name == "Posterize":
            return (Change("posterize", tuple(8 - round((6 if wide else 4) * s) for s in strengths)),)
        if name == "Solarize":
            return (Change("solarize", tuple(255 * (1 - s) for s in strengths)),)
        return () if name == "Identity" else (Change(_PLAIN.get(name, "invert")),)


@dataclass(frozen=True)
class RandAugment(_Policy):
    operations: int = 2
    magnitude: int = 9
    bins: int = 31

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.RandAugment(
            self.operations, self.magnitude, self.bins, **self._arguments(transforms)
        )

    def simpler(self) -> Steps:
        options = tuple(self._operation(name, [self.magnitude / (self.bins - 1)]) for name in _NAMES)
        return (RandomChoice(options),) * self.operations


@dataclass(frozen=True)
class TrivialAugmentWide(_Policy):
    bins: int = 31

    def in_torchvision(self, transforms: Any) -> Any:
        return transforms.TrivialAugmentWide(self.bins, **self._arguments(transforms))

    def simpler(self) -> Steps:
        strengths = [number / (self.bins - 1) for number in range(self.bins)]
        return (RandomChoice(tuple(self._operation(name, strengths, wide=True) for name in _NAMES)),)


@dataclass(frozen=True)
class AutoAugment(_Policy):
    # Each is some operations in turn: their name, their probability, and their magnitude from 0 to 9.
    policies: tuple[tuple[tuple[str, float, int | None], ...], ...] = field(repr=False)

    def in_torchvision(self, transforms: Any) -> Any:
        transform = transforms.AutoAugment(**self._arguments(transforms))
        transform.policies = self.policies
        return transform

    def simpler(self) -> Steps:
        options = tuple(
            tuple(RandomApply(self._operation(name, [(level or 0) / 9]), p) for name, p, level in policy)
            for policy in self.policies
        )
        return (RandomChoice(options),)
