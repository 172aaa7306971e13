"""Turns steps into what the kernels run: the fields of a job, and a program for what those cannot say."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from benchlib.native.kernels import layout
from benchlib.transforms import geometry
from benchlib.transforms.chance import RandomChoice
from benchlib.transforms.changes import MOVES, Change
from benchlib.transforms.colour import GaussianBlur
from benchlib.transforms.erasing import NOISES, RandomErasing
from benchlib.transforms.geometry import INTERPOLATIONS, Colour
from benchlib.transforms.steps import Step, Steps, first_out_of_place, sides

_PADDINGS = ("constant", "edge", "reflect", "symmetric")
_OF_A_WINDOW = (
    "top",
    "left",
    "box_rows",
    "box_columns",
    "resized_rows",
    "resized_columns",
    "rows_skipped",
    "columns_skipped",
)
_IN_ONE_PASS = ((geometry.PaddedCrop,), (geometry.Flip,), (geometry.Rotate,))


class _Between(NamedTuple):
    low: float
    high: float


# A number, anything between two, or one of a tuple of them. Each is drawn anew for each sample.
_Argument = float | _Between | tuple[float, ...]
_Code = list[float]
_CHANCE = _Between(0, 1)


@dataclass(frozen=True)
class GivenCrop(geometry.CenterCrop):
    """A first step whose place in the image is set in the job, for each image anew."""


@dataclass(frozen=True)
class GivenWindow(geometry.CenterCrop):
    """A first step that resizes a box of the image, and keeps `size` of that after the pixels `skipped`."""

    box: tuple[int, int, int, int]  # top, left, height and width
    resized: tuple[int, int]
    skipped: tuple[int, int]
    interpolation: str


@dataclass(frozen=True)
class GivenAffine(geometry.RandomAffine):
    """An affine step that shifts by so many pixels. Each of its ranges holds one value."""

    shift: tuple[float, float] = (0, 0)


class _Unsupported(Exception):
    pass


@cache
def _normal_values() -> tuple[float, ...]:
    return tuple(NormalDist().inv_cdf((n + 0.5) / layout.NORMAL_VALUES) for n in range(layout.NORMAL_VALUES))


def _filter(name: str) -> _Argument:
    return (layout.BILINEAR, layout.BICUBIC) if name == "random" else INTERPOLATIONS.index(name)


@dataclass
class _Writer:
    tables: list[float] = field(default_factory=list)

    def _table(self, values: Iterable[float]) -> int:
        start = len(self.tables)
        self.tables += values
        return start

    def instruction(self, operation: int, *arguments: _Argument) -> _Code:
        code: _Code = [operation, len(arguments)]
        for argument in arguments:
            if isinstance(argument, _Between):
                code += [*argument, 0]
            elif isinstance(argument, tuple):
                code += [self._table(argument), 0, len(argument)]
            else:
                code += [argument, argument, 0]
        return code

    def _maybe(self, probability: float, code: _Code) -> _Code:
        return self.instruction(layout.SKIP_UNLESS, _CHANCE, probability, len(code)) + code

    def _choice(self, options: tuple[Steps, ...], weights: tuple[float, ...]) -> _Code:
        """From the last option backwards, since each must know how far to skip."""
        rest, left = self.code(options[-1]), weights[-1]
        for option, weight in zip(options[-2::-1], weights[-2::-1], strict=True):
            left += weight
            past_the_rest = self.instruction(layout.SKIP_UNLESS, 1, 0, len(rest))
            rest = self._maybe(weight / left if left else 0, self.code(option) + past_the_rest) + rest
        return rest

    def _crop(self, size: Any, padding: Any, where: int, mode: str, fill: Colour) -> _Code:
        """A `size` of 0 takes the whole padded image."""
        place = where, _CHANCE, _CHANCE
        return self.instruction(layout.CROP, *sides(size), *padding, *place, _PADDINGS.index(mode), *fill)

    def _warp(self, step: Change | geometry.RandomAffine, **given: _Argument) -> _Code:
        still: dict[str, _Argument] = {
            **dict.fromkeys(("clockwise", "shift_x", "shift_y", "share_x", "share_y"), 0),
            **{"rounding": layout.EXACT, "scale": 1, "shear_x": 0, "shear_y": 0, "centre": 0.5},
        }
        return self.instruction(
            layout.WARP, *(still | given).values(), _filter(step.interpolation), *step.fill
        )

    def _change(self, step: Change) -> _Code:
        what, amounts = step.what, step.amounts
        if what not in MOVES:
            operation = getattr(layout, "GRAYSCALE" if what == "gray" else what.upper())
            return self.instruction(operation, _Between(*amounts) if step.between else amounts)
        if what == "rotate":
            return self._warp(step, clockwise=tuple(-degrees for degrees in amounts))
        if what.startswith("shear"):
            return self._warp(step, centre=0, **{what: tuple(math.degrees(math.atan(a)) for a in amounts)})
        rounding = layout.WHOLE_PIXELS if what.startswith("whole") else layout.EXACT
        return self._warp(step, rounding=rounding, **{what.removeprefix("whole_"): amounts})

    def _step(self, step: Step) -> _Code:
        match step:
            case RandomChoice(options, weights):
                return self._choice(options, weights or (1,) * len(options))
            case Change():
                return self._change(step)
            case geometry.RandomResizedCrop(size, scale, ratio, mode):
                return self.instruction(layout.RESIZED_CROP, *sides(size), _filter(mode), *scale, *ratio)
            case geometry.Resize(size, mode):
                both = (size, 0) if isinstance(size, int) else size
                return self.instruction(layout.RESIZE, *both, _filter(mode))
            case geometry.CenterCrop(size):
                return self._crop(size, [0] * 4, layout.CENTRED, "constant", geometry.BLACK)
            case geometry.Pad(padding, fill, mode):
                return self._crop(0, padding, layout.CENTRED, mode, fill)
            case geometry.RandomCrop(size, padding, fill, mode, pads):
                return self._crop(
                    size, padding, layout.ANYWHERE_PADDED if pads else layout.ANYWHERE, mode, fill
                )
            case geometry.Flip(probability):
                return self._maybe(probability, self.instruction(layout.MIRROR))
            case geometry.RandomVerticalFlip(probability):
                return self._maybe(probability, self.instruction(layout.UPEND))
            case GivenAffine(degrees, _, scale, shear):
                moves = {
                    "shift_x": step.shift[0],
                    "shift_y": step.shift[1],
                    "shear_x": shear[0],
                    "shear_y": shear[2],
                }
                return self._warp(step, clockwise=degrees[0], scale=scale[0], **moves)
            case geometry.RandomAffine(degrees, (right, down), scale, shear):
                return self._warp(
                    step,
                    clockwise=_Between(*degrees),
                    share_x=_Between(-right, right),
                    share_y=_Between(-down, down),
                    rounding=layout.NEAREST_PIXEL,
                    scale=_Between(*scale),
                    shear_x=_Between(*shear[:2]),
                    shear_y=_Between(*shear[2:]),
                )
            case GaussianBlur(sizes, sigma):
                return self.instruction(layout.BLUR, *sizes, _Between(*sigma))
            case RandomErasing(probability, scale, ratio, value, noise, counts):
                values = (
                    NOISES.index(noise),
                    self._table(_normal_values() * (noise != "none")),
                    *(value * 3)[:3],
                )
                return self._maybe(
                    probability, self.instruction(layout.ERASE, counts, *scale, *ratio, *values)
                )
        if (simpler := step.simpler()) is None:
            raise _Unsupported
        return self.code(simpler)

    def code(self, steps: Iterable[Step]) -> _Code:
        return [number for step in steps for number in self._step(step)]


def first_unsupported(steps: Steps) -> Step | None:
    for step in steps:
        try:
            _Writer().code([step])
        except _Unsupported:
            return step
    return None


def _opening(steps: Steps) -> tuple[dict[str, float], Steps]:
    """The first step is done straight from the stored image, if it resizes or is a given crop."""
    size: Any
    match steps:
        case (geometry.RandomResizedCrop(size, scale, ratio, mode), *rest):
            names = ("scale_low", "scale_high", "ratio_low", "ratio_high")
            fields = {"opening": layout.RANDOM_BOX, **dict(zip(names, (*scale, *ratio), strict=True))}
        case (geometry.ResizedCentreCrop(size, short_side, mode), *rest):
            fields = {"opening": layout.SHORT_SIDE, "short_side": short_side}
        case (geometry.Resize(int(short_side), mode), *rest):
            fields, size = {"opening": layout.SHORT_SIDE, "short_side": short_side}, 0
        case (geometry.Resize(size, mode), *rest):
            fields = {"opening": layout.STRETCHED}
        case (GivenWindow(size, box, resized, skipped, mode), *rest):
            given = zip(_OF_A_WINDOW, (*box, *resized, *skipped), strict=True)
            fields = {"opening": layout.GIVEN_WINDOW, **dict(given)}
        case (GivenCrop(size), *rest):
            fields, mode = {"opening": layout.GIVEN_BOX}, "nearest"
        case _:
            return {}, steps
    rows, columns = sides(size)
    return fields | {"rows": rows, "columns": columns, "interpolation": INTERPOLATIONS.index(mode)}, tuple(
        rest
    )


class Compiled:
    """One view. `fields` has addresses of its arrays, so keep it for as long as they are in use."""

    def __init__(self, steps: Steps, gray: bool = False, any_shape: bool = False) -> None:
        """A `gray` image is gray before its colours change. With `any_shape`, no batch gets the image."""
        self.fields, rest = _opening(steps)
        self.writes_twice = any(step.on_floats for step in steps)
        square = self.fields.get("rows", 0) == self.fields.get("columns", -1) != 0
        in_one_pass = square and not any_shape and not first_out_of_place(rest, _IN_ONE_PASS)
        while rest and (in_one_pass or (type(rest[0]) is geometry.Flip and "flip" not in self.fields)):
            match rest[0]:
                case geometry.PaddedCrop(_, pad):
                    self.fields["pad"] = pad
                case geometry.Flip(probability):
                    self.fields["flip"] = probability
                case geometry.Rotate(degrees):
                    self.fields["rotate"] = degrees
            rest = rest[1:]
        if rest or any_shape:
            writer = _Writer()
            code = writer.code([*[Change("gray")] * gray, *(step for step in rest if not step.on_floats)])
            code += writer.instruction(layout.FINISH) + writer.code(step for step in rest if step.on_floats)
            self._arrays = np.array([*code, layout.STOP], np.float64), np.array(writer.tables, np.float64)
            self.fields |= {"program": self._arrays[0].ctypes.data, "tables": self._arrays[1].ctypes.data}
