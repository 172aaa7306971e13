"""The longest run of a torchvision or timm transform's parts that one call of the kernel can do."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
import torch

from benchlib.native.agreement import agrees
from benchlib.native.instructions import first_unsupported
from benchlib.native.single_image import ImageProgram
from benchlib.transforms import colour, geometry
from benchlib.transforms.reading.of_torchvision import Unknown
from benchlib.transforms.reading.parts import SoFar, known_name, magnifies_rounding
from benchlib.transforms.reading.recipe_fields import fields_of_steps
from benchlib.transforms.recipe import Recipe
from benchlib.transforms.steps import Steps

_WITHOUT_CHANCE = (geometry.Resize, geometry.CenterCrop, geometry.Pad, colour.Grayscale)
_PLAIN = {int, float, bool, str, type(None), torch.dtype}
_READ_LIBRARIES = ("torchvision.transforms.", "timm.data.", "torch.nn.modules.container")
_MODULES_OWN = vars(torch.nn.Module()).keys() - {"_modules", "_forward_hooks", "_forward_pre_hooks"}


@cache
def _is_read(kind: type) -> bool:
    return kind.__module__.startswith(_READ_LIBRARIES) and not issubclass(kind, Enum)


def settings_of(value: Any) -> Hashable:
    """Returns all that compiling could read from some parts of a transform, as a key."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return value
    if kind is list or kind is tuple:
        return tuple([part if type(part) in _PLAIN else settings_of(part) for part in value])
    if _is_read(kind):
        named = [(name, part) for name, part in vars(value).items() if name not in _MODULES_OWN]
        return kind, *[(name, part if type(part) in _PLAIN else settings_of(part)) for name, part in named]
    if isinstance(value, dict):
        return (*value, settings_of(list(value.values()))) if value else ()
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return settings_of(value.tolist())
    if isinstance(value, Sequence):
        return kind, settings_of(list(value))
    if isinstance(value, Enum) or (
        kind is FunctionType and str(value.__module__).startswith(_READ_LIBRARIES)
    ):
        return value
    return kind  # the user's own, which is only ever called


def _has_chance(steps: Steps) -> bool:
    return not all(isinstance(step, _WITHOUT_CHANCE) for step in steps)


@dataclass(frozen=True)
class Stretch:
    """Parts in a row that are compiled together. It has none if the first part cannot be compiled."""

    parts: int
    is_all: bool  # whether no part comes after it
    result: SoFar
    gives_tv_image: bool
    program: ImageProgram | None
    has_chance: bool
    stopped_by: str  # why the next part is not compiled, if that can be changed


class _Stop(Exception):
    """The part is not compiled. The message says why."""


def _after(part: Any, before: SoFar, is_tv_image: bool, draws_itself: dict[str, str]) -> SoFar:
    library, name = type(part).__module__.partition(".")[0], known_name(part)
    try:
        after = before.then(part)
    except Unknown:
        is_a_step = name and name not in ("Lambda", "ToPILImage")
        raise _Stop(
            "no compiled step does it with these settings, or in this place" if is_a_step else ""
        ) from None
    added = after.steps[len(before.steps) :]
    if first_unsupported(added):
        raise _Stop("no compiled step does it")
    if is_tv_image and ".v2." not in type(part).__module__:
        raise _Stop("it gets a tv_tensors.Image. Use its v2 version")
    if library in draws_itself and _has_chance(added):
        raise _Stop(draws_itself[library])
    if not agrees(part, before):
        raise _Stop("it gave other pixels than the compiled step")
    return after


def _before_any_rounding(states: Sequence[SoFar], later: Collection[Any]) -> int:
    """Returns how many of the states may be compiled, if the user's code then runs the `later` parts."""
    if any(map(magnifies_rounding, later)):
        return sum(not state.rounded for state in states)
    return len(states)


def read_stretch(
    parts: Sequence[Any], start: SoFar, is_tv_image: bool, draws_itself: dict[str, str]
) -> Stretch:
    """Returns the stretch with which the parts begin, for an image in the form that `start` says."""
    states, as_tv_image, stopped_by = [start], [is_tv_image], ""
    for part in parts:
        try:
            states.append(_after(part, states[-1], as_tv_image[-1], draws_itself))
        except _Stop as stop:
            stopped_by = str(stop)
            break
        name = known_name(part)
        as_tv_image.append(name == "ToImage" or (as_tv_image[-1] and name != "ToPureTensor"))
    count = _before_any_rounding(states, parts[len(states) - 1 :]) - 1
    if count < len(states) - 1:
        stopped_by = "a later step would magnify its rounding"
    result, program = states[count], None
    if result.steps or result.form != start.form:
        steps = Recipe(**fields_of_steps(result.steps)).steps()  # which joins a resize and its crop
        floats, planar = result.form == "floats", result.form != "picture"
        program = ImageProgram(steps, result.mean_std, floats=floats, planar=planar)
    else:
        count, stopped_by = 0, "" if count else stopped_by
    is_all = count == len(parts)
    return Stretch(count, is_all, result, as_tv_image[count], program, _has_chance(result.steps), stopped_by)
