"""Decodes the units of a baseline JPEG that a box needs. At full size the pixels are libjpeg's."""

from typing import Any

from benchlib.native.kernels.jpeg.huffman import FAILED
from benchlib.native.kernels.jpeg.index import Index, cursor_before, noting_to
from benchlib.native.kernels.jpeg.markers import STEPS, Header
from benchlib.native.kernels.jpeg.planes import scale_down, widen
from benchlib.native.kernels.jpeg.scan import Scan, read_to, skip_to, unit_bytes
from benchlib.native.kernels.jpeg.vectors import CONVERTED_PIXELS, block_to_levels, to_rgb
from benchlib.native.kernels.pixels import Picture, aligned, interleave
from benchlib.native.kernels.simd import inlined, int64, kernel, longs_at

_SLACK = 64  # bytes that vectors may run past a row


@kernel
def _units_of(header: Header, box: Any, factor: int) -> tuple[int, int, int, int]:
    """Returns the first row and column of a box's units, and how many of each. Colours take a pixel more."""
    top, left, bottom, right = box
    tall, wide = 8 * header.down, 8 * header.across
    above, beside = (header.down - 1, header.across - 1) if factor == 1 else (0, 0)
    row, column = max(0, top * factor - above) // tall, max(0, left * factor - beside) // wide
    bottom, right = min(bottom * factor + above, header.height), min(right * factor + beside, header.width)
    return row, column, -(-bottom // tall) - row, -(-right // wide) - column


@kernel
def _sizes(header: Header, units: Any, factor: int) -> tuple[int, int, int, int]:
    """Rows and columns of luma, and the bytes of one plane and of one row of units at full size."""
    rows, columns = units[2] * 8 * header.down // factor, units[3] * 8 * header.across // factor
    return rows, columns, aligned(rows * columns + _SLACK), units[3] * 64 * header.down * header.across


@kernel
def decode_bytes(header: Header, box: Any, factor: int) -> tuple[int, int]:
    """Returns the memory for the picture, and that with all the rest that `decode` needs."""
    _, columns, plane, strip = _sizes(header, _units_of(header, box, factor), factor)
    picture = aligned(3 * columns * (box[2] - box[0]) + _SLACK)
    return picture, picture + 3 * plane + 8 * (strip + 2 * _SLACK)


@kernel
def _to_levels(scan: Scan, component: int, blocks: int, shape: Any, dest: int) -> None:
    """Decodes one component of a row of units.

    `shape` is their number, and each one's blocks down and across.
    """
    (count, down, across), steps = shape, longs_at(scan.tables)[3 * component + STEPS]
    first, step = blocks + 128 * (scan.luma_blocks + component - 1 if component else 0), 8 * across * count
    for number in range(down * across):
        corner = dest + 8 * (number // across * step + number % across)
        for unit in range(count):
            block_to_levels(
                first + 128 * number + unit * unit_bytes(scan), steps, corner + 8 * across * unit, step
            )


@kernel
def _fill_planes(header: Header, scan: Scan, index: Index, units: Any, factor: int, planes: int) -> Any:
    """Decodes the units, and returns the cursor after them. Only at full size do colours keep their own."""
    (first_row, column, rows, count), (_, columns, plane, strip_bytes) = units, _sizes(header, units, factor)
    strip = planes + 3 * plane
    sums, blocks = strip + strip_bytes, strip + 2 * strip_bytes
    for word in range((count * unit_bytes(scan) + 128) // 8):
        longs_at(blocks)[word] = 0
    cursor = cursor_before(index, int64(0))
    for row in range(rows):
        start = (first_row + row) * scan.columns + column
        if index.is_new:
            cursor = noting_to(scan, index, cursor, start, int64(0))
            cursor = noting_to(scan, index, cursor, start + count, blocks)
        else:
            nearest = cursor_before(index, start)
            cursor = skip_to(scan, nearest if nearest[0] > cursor[0] else cursor, start)
            cursor = read_to(scan, cursor, start + count, blocks) if cursor[1] != FAILED else cursor
        if cursor[1] == FAILED:
            return cursor
        for component in range(scan.components):
            down, across = (1, 1) if component else (header.down, header.across)
            dest, step = planes + component * plane, 8 * across * count
            whole = dest + row * 8 * down * step if factor == 1 else strip
            _to_levels(scan, component, blocks, (count, down, across), whole)
            tall, wide = factor * down // header.down, factor * across // header.across
            for y in range(8 * down // tall if factor > 1 else 0):
                out = dest + (row * 8 * down // tall + y) * columns
                scale_down(strip + y * tall * step, step, tall, wide, columns, sums, out)
    return cursor


@inlined
def _colour_row(header: Header, units: Any, plane: int, y: int, sums: int, dest: int) -> int:
    """Returns the address of the full-size row `y` of a colour that is stored smaller."""
    first, step = 8 * units[0], 8 * units[3]
    near, last = y // header.down, (header.height - 1) // header.down
    far = min(max(near + 2 * (y & 1) - 1, 0), last) if header.down == 2 else near
    count = min(step, -(-header.width // header.across) - 8 * units[1])
    rows = plane + (near - first) * step, plane + (far - first) * step
    widen(rows[0], rows[1], count, header.down, header.across, y & 1, sums, dest)
    return dest


@kernel
def decode(header: Header, scan: Scan, index: Index, box: Any, factor: int, dest: int) -> tuple[Any, Picture]:
    """Returns the cursor after the box, and its pixels. `box` counts in a picture `factor` times smaller."""
    (top, left, bottom, right), units = box, _units_of(header, box, factor)
    (_, columns, plane, strip_bytes), planes = (
        _sizes(header, units, factor),
        dest + decode_bytes(header, box, factor)[0],
    )
    first_y, first_x = units[0] * 8 * header.down // factor, units[1] * 8 * header.across // factor
    picture = Picture(dest - 3 * (top * columns + left), 3 * columns)
    cursor = _fill_planes(header, scan, index, units, factor, planes)
    if cursor[1] == FAILED:
        return cursor, picture
    spare, skipped, step = planes + 3 * plane, left - first_x, strip_bytes + _SLACK
    for y in range(top, bottom):
        luma, out = planes + (y - first_y) * columns, dest + 3 * columns * (y - top)
        if scan.components == 1:
            interleave(luma + skipped, int64(0), right - left, out)
            continue
        blue, red = luma + plane, luma + 2 * plane
        if factor == 1 and scan.luma_blocks > 1:
            blue = _colour_row(header, units, planes + plane, y, spare, spare + step)
            red = _colour_row(header, units, planes + 2 * plane, y, spare, spare + 2 * step)
        for x in range(skipped, skipped + right - left, CONVERTED_PIXELS):
            to_rgb(luma + x, blue + x, red + x, out + 3 * (x - skipped))
    return cursor, picture
