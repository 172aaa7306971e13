"""Turns steps into instructions, each of which names a module in `kernels/steps/` and gives its arguments."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import Any, NamedTuple

from benchlib.native.given_steps import GivenAffine
from benchlib.native.kernels import layout
from benchlib.transforms import geometry
from benchlib.transforms.chance import RandomChoice
from benchlib.transforms.changes import MOVES, Change
from benchlib.transforms.colour import GaussianBlur
from benchlib.transforms.erasing import NOISES, RandomErasing
from benchlib.transforms.geometry import INTERPOLATIONS, Colour
from benchlib.transforms.steps import Step, Steps, sides

_PADDINGS = ("constant", "edge", "reflect", "symmetric")
_NO_WARP = {
    **dict.fromkeys(("clockwise", "shift_x", "shift_y", "share_x", "share_y", "shear_x", "shear_y"), 0),
    **{"rounding": layout.EXACT, "scale": 1, "centre": 0.5},
}


class Between(NamedTuple):
    """An argument that is drawn evenly from a range."""

    low: float
    high: float


@dataclass(frozen=True)
class Table:
    """An argument that is the place of these values in the job's tables."""

    values: tuple[float, ...]


# A plain tuple stands for one of its numbers. Each is drawn anew for each sample.
Argument = float | Between | Table | tuple[float, ...]
CHANCE = Between(0, 1)


class Instruction(NamedTuple):
    kernel: str
    arguments: Mapping[str, Argument]


class Choice(NamedTuple):
    """Runs one of several lists of instructions."""

    options: "list[Code]"
    weights: tuple[float, ...]


Code = list[Instruction | Choice]


class _Unsupported(Exception):
    pass


@cache
def _normal_values() -> tuple[float, ...]:
    return tuple(NormalDist().inv_cdf((n + 0.5) / layout.NORMAL_VALUES) for n in range(layout.NORMAL_VALUES))


def _run(kernel: str, **arguments: Argument) -> Code:
    return [Instruction(kernel, arguments)]


def _maybe(probability: float, code: Code) -> Code:
    return [Choice([code, []], (probability, 1 - probability))]


def _named(names: str, values: Iterable[Any]) -> dict[str, Argument]:
    return dict(zip(names.split(), values, strict=True))


def _filter(name: str) -> Argument:
    return (layout.BILINEAR, layout.BICUBIC) if name == "random" else INTERPOLATIONS.index(name)


def _box(scale: Iterable[float], ratio: Iterable[float]) -> dict[str, Argument]:
    return _named("scale_low scale_high ratio_low ratio_high", (*scale, *ratio))


def _resize(size: Any, mode: str, scale: Iterable[float] = (0, 0), ratio: Iterable[float] = (0, 0)) -> Code:
    return _run("resize", **_named("height width", size), filter=_filter(mode), **_box(scale, ratio))


def _crop(size: Any, padding: Any, where: int, mode: str, fill: Colour) -> Code:
    numbers = _named("height width left top right bottom red green blue", (*sides(size), *padding, *fill))
    return _run("crop", where=where, down=CHANCE, across=CHANCE, padding=_PADDINGS.index(mode), **numbers)


def _warp(step: Change | geometry.RandomAffine, **given: Argument) -> Code:
    return _run(
        "warp", filter=_filter(step.interpolation), **_named("red green blue", step.fill), **_NO_WARP | given
    )


def _change(step: Change) -> Code:
    what, amounts = step.what, step.amounts
    if what not in MOVES:
        amount = Between(*amounts) if step.between else amounts
        if what == "sharpness":
            return _run("sharpen", factor=amount)
        return _run("colour", change=getattr(layout, what.upper()), amount=amount)
    if what == "rotate":
        return _warp(step, clockwise=tuple(-degrees for degrees in amounts))
    if what.startswith("shear"):
        return _warp(step, centre=0, **{what: tuple(math.degrees(math.atan(a)) for a in amounts)})
    rounding = layout.WHOLE_PIXELS if what.startswith("whole") else layout.EXACT
    return _warp(step, rounding=rounding, **{what.removeprefix("whole_"): amounts})


def code_of(step: Step) -> Code:
    """Returns the instructions that do a step."""
    match step:
        case RandomChoice(options, weights):
            return [Choice([*map(_code_of_all, options)], weights or (1,) * len(options))]
        case Change():
            return _change(step)
        case geometry.RandomResizedCrop(size, scale, ratio, mode):
            return _resize(sides(size), mode, scale, ratio)
        case geometry.Resize(size, mode):
            return _resize((size, 0) if isinstance(size, int) else size, mode)
        case geometry.CenterCrop(size):
            return _crop(size, [0] * 4, layout.CENTRED, "constant", geometry.BLACK)
        case geometry.Pad(padding, fill, mode):
            return _crop(0, padding, layout.CENTRED, mode, fill)
        case geometry.RandomCrop(size, padding, fill, mode, pads):
            return _crop(size, padding, layout.ANYWHERE_PADDED if pads else layout.ANYWHERE, mode, fill)
        case geometry.Flip(probability):
            return _maybe(probability, _run("flip", mirrors=True))
        case geometry.RandomVerticalFlip(probability):
            return _maybe(probability, _run("flip", mirrors=False))
        case GivenAffine(degrees, _, scale, shear):
            moves = _named("shift_x shift_y shear_x shear_y", (*step.shift, shear[0], shear[2]))
            return _warp(step, clockwise=degrees[0], scale=scale[0], **moves)
        case geometry.RandomAffine(degrees, (right, down), scale, shear):
            return _warp(
                step,
                clockwise=Between(*degrees),
                share_x=Between(-right, right),
                share_y=Between(-down, down),
                rounding=layout.NEAREST_PIXEL,
                scale=Between(*scale),
                shear_x=Between(*shear[:2]),
                shear_y=Between(*shear[2:]),
            )
        case GaussianBlur(sizes, sigma):
            return _run("blur", **_named("width height", sizes), sigma=Between(*sigma))
        case RandomErasing(probability, scale, ratio, value, noise, counts):
            numbers = _box(scale, ratio) | _named("red green blue", (value * 3)[:3])
            values = Table(() if noise == "none" else _normal_values())
            erase = _run("erase", boxes=counts, noise=NOISES.index(noise), normal_values=values, **numbers)
            return _maybe(probability, erase)
    if (simpler := step.simpler()) is None:
        raise _Unsupported
    return _code_of_all(simpler)


def _code_of_all(steps: Steps) -> Code:
    return [part for step in steps for part in code_of(step)]


def first_unsupported(steps: Steps) -> Step | None:
    """Returns the first step that no kernel can do, if there is one."""
    for step in steps:
        try:
            code_of(step)
        except _Unsupported:
            return step
    return None
