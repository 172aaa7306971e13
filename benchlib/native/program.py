"""Turns steps into what the kernels run: the fields of a job, and a program for what those cannot say."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from benchlib.native.given_steps import GivenCrop, GivenWindow
from benchlib.native.instructions import CHANCE, Argument, Between, Choice, Code, Instruction, Table, code_of
from benchlib.native.kernels import layout
from benchlib.native.kernels.library import compiled
from benchlib.transforms import geometry
from benchlib.transforms.changes import Change
from benchlib.transforms.geometry import INTERPOLATIONS
from benchlib.transforms.steps import Step, Steps, first_out_of_place, sides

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
_KEYS = 1 << 24
_IN_ONE_PASS = ((geometry.PaddedCrop,), (geometry.Flip,), (geometry.Rotate,))


class _Writer:
    """Writes instructions as the numbers of a program, which `layout` describes."""

    def __init__(self) -> None:
        self.tables: list[float] = []
        self._keys, self._counts = set[int](), Counter[str]()
        self._step = ""  # whose instructions are being written

    def _first_draw(self) -> int:
        """Returns the first random number of the next instruction. Steps of other kinds do not shift it."""
        self._counts[self._step] += 1
        key = zlib.crc32(f"{self._step} {self._counts[self._step]}".encode()) % _KEYS
        while key in self._keys:
            key = (key + 1) % _KEYS
        self._keys.add(key)
        return (2 * key + 1) * layout.PER_INSTRUCTION

    def _table(self, values: Iterable[float]) -> int:
        start = len(self.tables)
        self.tables += values
        return start

    def _instruction(self, function: int, arguments: Sequence[Argument]) -> list[float]:
        numbers: list[float] = [function, self._first_draw(), len(arguments)]
        for argument in arguments:
            if isinstance(argument, Table):
                numbers += [start := self._table(argument.values), start, 0]
            elif isinstance(argument, Between):
                numbers += [*argument, 0]
            elif isinstance(argument, tuple):
                numbers += [self._table(argument), 0, len(argument)]
            else:
                numbers += [argument, argument, 0]
        return numbers

    def _choice(self, choice: Choice) -> list[float]:
        """Writes a choice from its last option backwards, since each must know how far to skip."""
        rest, left = self.numbers(choice.options[-1]), choice.weights[-1]
        for option, weight in zip(choice.options[-2::-1], choice.weights[-2::-1], strict=True):
            left += weight
            own = self.numbers(option) + self._instruction(layout.SKIP_UNLESS, (1, 0, len(rest)))
            chosen = CHANCE, weight / left if left else 0, len(own)
            rest = self._instruction(layout.SKIP_UNLESS, chosen) + own + rest
        return rest

    def numbers(self, code: Code) -> list[float]:
        numbers: list[float] = []
        for part in code:
            if isinstance(part, Choice):
                numbers += self._choice(part)
            else:
                kernel = compiled(f"steps.{part.kernel}")
                assert set(kernel.arguments) == part.arguments.keys(), part.kernel
                numbers += self._instruction(
                    kernel.address, [part.arguments[name] for name in kernel.arguments]
                )
        return numbers

    def steps(self, steps: Iterable[Step]) -> list[float]:
        numbers: list[float] = []
        for step in steps:
            self._step = step.what if isinstance(step, Change) else type(step).__name__
            numbers += self.numbers(code_of(step))
        return numbers


def _opening(steps: Steps) -> tuple[dict[str, float], Steps]:
    """Returns the fields for a first step that is done straight from the stored image, and the others."""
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
        """Compiles the steps.

        A `gray` image is gray before its colours change. With `any_shape`, no batch gets the image.
        """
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
            early = [step for step in rest if not step.on_floats]
            code = writer.steps([Change("gray"), *early] if gray else early)
            code += writer.numbers([Instruction("finish", {})])
            code += writer.steps(step for step in rest if step.on_floats)
            self._arrays = np.array([*code, layout.STOP], np.float64), np.array(writer.tables, np.float64)
            self.fields |= {"program": self._arrays[0].ctypes.data, "tables": self._arrays[1].ctypes.data}
