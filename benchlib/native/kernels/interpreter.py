"""Runs a job's program on one image. `layout` has its form, and `native.program` writes it."""

from typing import Any

import numpy as np

from benchlib.native.kernels.draws import uniform
from benchlib.native.kernels.layout import ARGUMENT_BYTES, DONE, PER_INSTRUCTION, SKIP_UNLESS, STOP
from benchlib.native.kernels.pixels import Canvas, after
from benchlib.native.kernels.simd import address_of, call_for_int, doubles_at, kernel, longs_at


@kernel
def run(job: Any, sample: int, canvas: Canvas, dest: int, end: int) -> int:
    """Takes the canvas through each step. A positive outcome is the `end` that one of them needs."""
    program, tables, at, outcome = doubles_at(job.program), doubles_at(job.tables), 0, np.int64(DONE)
    while outcome == DONE and program[at] != STOP:
        free = after(canvas)
        if free + ARGUMENT_BYTES > end:
            return free + ARGUMENT_BYTES
        function, first_draw, count = int(program[at]), int(program[at + 1]), int(program[at + 2])
        arguments = doubles_at(free)
        for number in range(count):
            entry = at + 3 + 3 * number
            low, high, choices = program[entry], program[entry + 1], program[entry + 2]
            chance = (
                uniform(job, sample, first_draw + PER_INSTRUCTION + number) if low != high or choices else 0.0
            )
            arguments[number] = (
                tables[int(low) + int(chance * choices)] if choices else low + (high - low) * chance
            )
        at += 3 + 3 * count
        if function == SKIP_UNLESS:
            chance, probability, length = arguments[0], arguments[1], arguments[2]
            at += 0 if chance < probability else int(length)
        else:
            # As Numba calls its functions: where to put the result and an exception, then the arguments.
            result, exception = free + 24, free + 32
            address, height, width = canvas
            call_for_int(
                function,
                (
                    result,
                    exception,
                    address_of(job),
                    sample,
                    first_draw,
                    address,
                    height,
                    width,
                    dest,
                    end,
                    free,
                ),
            )
            found = longs_at(free)
            canvas, outcome = Canvas(found[0], found[1], found[2]), found[3]
    return int(outcome)
