"""What every step of a program is given, and how the interpreter calls one."""

import inspect
from typing import Any, NamedTuple

from benchlib.native.kernels.layout import ARGUMENT_BYTES
from benchlib.native.kernels.pixels import Canvas, Target, after, target_of
from benchlib.native.kernels.simd import inlined, job_at, longs_at, several_doubles


class Call(NamedTuple):
    """One step's work on one sample."""

    job: Any
    sample: int  # this and `first_draw` say which random numbers are the step's own
    first_draw: int
    canvas: Canvas
    target: Target
    end: int  # of the scratch memory


# A positive outcome is the `end` that the step needs.
Result = tuple[int, Canvas]


@inlined
def next_canvas(canvas: Canvas, height: int, width: int) -> Canvas:
    """Returns the place for an image after `canvas`, and after the step's arguments."""
    return Canvas(after(canvas) + ARGUMENT_BYTES, height, width)


def argument_names(run: Any) -> list[str]:
    """Returns the names of the arguments of a step's `run`."""
    return list(inspect.signature(run.py_func).parameters)[1:]


def entry_of(run: Any) -> Any:
    """Returns a function of whole numbers that calls a step's `run`, and writes its canvas to `given`."""
    arguments_at = several_doubles(len(argument_names(run)))

    def entry(
        job: int,
        sample: int,
        first_draw: int,
        address: int,
        height: int,
        width: int,
        dest: int,
        end: int,
        given: int,
    ) -> int:
        canvas, target = Canvas(address, height, width), target_of(job_at(job), dest)
        outcome, canvas = run(
            Call(job_at(job), sample, first_draw, canvas, target, end), *arguments_at(given)
        )
        found = longs_at(given)
        found[0], found[1], found[2] = canvas
        return int(outcome)

    return entry
