"""Undoes PNG's row filters, down to the crop's last row and up to its last column."""

from typing import Any

from benchlib.native.kernels import views
from benchlib.native.kernels.layout import AT, CODING, FILTERED, HEIGHT, SIZE, UNUSUAL, WIDTH
from benchlib.native.kernels.pixels import Picture, aligned
from benchlib.native.kernels.simd import bytes_at, copy, inlined, int64, kernel
from benchlib.native.kernels.views import Task

_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)
_SLACK = 64


@inlined
def _paeth(left: int, above: int, corner: int) -> int:
    """Returns the nearest of the three to left + above - corner, told without a branch."""
    bound, low, high = 3 * corner - left - above, min(left, above), max(left, above)
    inner = low if high <= bound else corner
    return high if bound <= low else inner


@inlined
def _with_neighbours(kind: int, stored: int, above: int, count: int, step: int, dest: int) -> None:
    """Unfilters a row's three channels side by side, so that none waits for its own last value alone."""
    given, upper, out = bytes_at(stored), bytes_at(above), bytes_at(dest)
    second, third = (1, 2) if step >= 3 else (0, 0)
    r = g = b = r_corner = g_corner = b_corner = int64(0)
    for x in range(count):
        r_above, g_above, b_above = (
            int64(upper[3 * x]),
            int64(upper[3 * x + 1]),
            int64(upper[3 * x + 2]),
        )
        if kind == _PAETH:
            r, g, b = _paeth(r, r_above, r_corner), _paeth(g, g_above, g_corner), _paeth(b, b_above, b_corner)
        elif kind == _AVERAGE:
            r, g, b = r + r_above >> 1, g + g_above >> 1, b + b_above >> 1
        elif kind == _UP:
            r, g, b = r_above, g_above, b_above
        elif kind == _NONE:
            r = g = b = int64(0)
        at = step * x
        r, g, b = r + given[at] & 255, g + given[at + second] & 255, b + given[at + third] & 255
        out[3 * x], out[3 * x + 1], out[3 * x + 2] = r, g, b
        r_corner, g_corner, b_corner = r_above, g_above, b_above


@kernel
def _unfilter(row: int, above: int, count: int, step: int, dest: int) -> bool:
    """Turns a filtered row of `step` bytes a pixel into RGB. Alpha is dropped, as Pillow drops it."""
    kind = int64(bytes_at(row)[0])
    if kind == _PAETH:
        _with_neighbours(int64(_PAETH), row + 1, above, count, step, dest)
    elif kind == _NONE and step == 3:
        copy(dest, row + 1, 3 * count)
    else:
        _with_neighbours(kind, row + 1, above, count, step, dest)
    return kind <= _PAETH


@kernel
def draw(task: Task, place: Any, scratch: int, end: int) -> int:
    height, width, step = place[HEIGHT], place[WIDTH], place[CODING] - FILTERED + 1
    if min(height, width) < 1 or place[SIZE] != height * (1 + step * width):
        return UNUSUAL
    sides = views.at_full_size(height, width)
    _, _, bottom, right = views.needed(task, sides)
    picture, free = Picture(scratch + 3 * right, 3 * right), scratch + aligned(3 * right * (bottom + 1))
    if free + _SLACK > end:
        return free + _SLACK
    for at in range(3 * right):  # the row above the first
        bytes_at(scratch)[at] = 0
    for y in range(bottom):
        above = scratch + 3 * right * y
        if not _unfilter(place[AT] + y * (1 + step * width), above, right, step, above + 3 * right):
            return UNUSUAL
    return views.draw(task, picture, sides, free, end)
