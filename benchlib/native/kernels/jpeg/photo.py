"""From a JPEG's bytes to its views in the batch: which part is needed, how small, and which way up."""

from typing import Any

from benchlib.native.kernels import views
from benchlib.native.kernels.draws import axes_of
from benchlib.native.kernels.jpeg import baseline, turbo
from benchlib.native.kernels.jpeg.huffman import FAILED
from benchlib.native.kernels.jpeg.index import completed, cursor_before, fetched, index_for, record_bytes
from benchlib.native.kernels.jpeg.markers import ADDRESSES_BYTES, Header, read_header
from benchlib.native.kernels.jpeg.orientation import UNSURE, as_stored, moves_of, upright
from benchlib.native.kernels.jpeg.scan import open_scan, scan_bytes
from benchlib.native.kernels.jpeg.slots import BUCKET_BYTES
from benchlib.native.kernels.layout import (
    BY_TURBO,
    CHECKING,
    DONE,
    INDEXING,
    NEAREST,
    SLOTS_FILE,
    UNUSUAL,
)
from benchlib.native.kernels.pixels import Picture, aligned
from benchlib.native.kernels.simd import call_for_int, inlined, int64, job_at, kernel, longs_at
from benchlib.native.kernels.views import Sides, Task

# A photo is scaled down while it is decoded only as far as leaves this much shrinking to the antialiasing.
_LEAST_SHRINK = 3
_SLACK = 64  # bytes that vectors may read past the pixels


@kernel
def _sides(task: Task, orientation: int, height: int, width: int) -> Sides:
    """Returns a photo's `Sides`, from the height and width that it is stored with."""
    (swaps, upends, mirrors), factor = moves_of(orientation), 8
    height, width = (width, height) if swaps else (height, width)
    for view in range(job_at(task.jobs).views):
        down, across = axes_of(views.view_of(task.jobs, view), task.draws, height, width)
        shrink = min(down.length / down.resized, across.length / across.resized)
        while factor > 1 and (shrink < factor * _LEAST_SHRINK or down.filter == NEAREST):
            factor //= 2
    return Sides(height, width, factor, -height % factor * upends, -width % factor * mirrors)


@inlined
def _reduced(sides: Sides) -> tuple[int, int]:
    return -(-sides.height // sides.factor), -(-sides.width // sides.factor)


@kernel
def _stored_box(task: Task, orientation: int, sides: Sides) -> tuple[int, int, int, int]:
    height, width = _reduced(sides)
    return as_stored(orientation, views.needed(task, sides), height, width)


@kernel
def _draw(task: Task, orientation: int, sides: Sides, picture: Picture, free: int, end: int) -> int:
    if orientation != 1:
        box, (height, width) = views.needed(task, sides), _reduced(sides)
        turned, free = free, free + aligned((box[2] - box[0]) * (3 * (box[3] - box[1]) + 1))
        if free + _SLACK > end:
            return free + _SLACK
        picture = upright(picture, orientation, box, height, width, turned)
    return views.draw(task, picture, sides, free, end)


@kernel
def _by_itself(
    task: Task, thread: Any, header: Header, orientation: int, jpeg: int, size: int, addresses: int, end: int
) -> int:
    job, free = job_at(task.jobs), addresses + aligned(ADDRESSES_BYTES)
    record = free + scan_bytes(header, size) + BUCKET_BYTES
    if record > end:
        return record
    scan = open_scan(header, jpeg, size, addresses, free)
    if not scan.size:
        return UNUSUAL
    if job.stops_after == CHECKING:
        found = longs_at(longs_at(task.dests)[0])
        found[0], found[1], found[2], found[3] = (
            header.height,
            header.width,
            header.components,
            header.orientation,
        )
        return DONE
    index, sides = (
        index_for(scan, thread[SLOTS_FILE] >= 0, record),
        _sides(task, orientation, header.height, header.width),
    )
    box, pixels = _stored_box(task, orientation, sides), aligned(record + record_bytes(index))
    kept, used = baseline.decode_bytes(header, box, sides.factor)
    if pixels + used > end:
        return pixels + used
    index = fetched(job, thread, task.sample, jpeg, scan, index)
    if job.stops_after == INDEXING:
        return DONE if completed(job, thread, scan, index, cursor_before(index, int64(0))) else UNUSUAL
    cursor, picture = baseline.decode(header, scan, index, box, sides.factor, pixels)
    if cursor[1] == FAILED or not completed(job, thread, scan, index, cursor):
        return UNUSUAL
    return _draw(task, orientation, sides, picture, pixels + kept, end)


@kernel
def _by_turbo(
    task: Task, handle: int, scan: int, orientation: int, jpeg: int, size: int, free: int, end: int
) -> int:
    job = job_at(task.jobs)
    height, width = turbo.read_sides(job, handle, jpeg, scan, size)
    if not 0 < height * width <= job.most_pixels:
        return UNUSUAL
    sides = _sides(task, orientation, height, width)
    region = turbo.region_of(job, handle, _stored_box(task, orientation, sides), width, sides.factor)
    rest = free + aligned(3 * region[2] * region[3])
    if rest + _SLACK > end:
        return rest + _SLACK
    sound, picture = turbo.decode(job, handle, jpeg, size, sides.factor, region, free)
    return _draw(task, orientation, sides, picture, rest, end) if sound else UNUSUAL


@kernel
def draw(task: Task, thread: Any, jpeg: int, size: int, free: int, end: int) -> int:
    job = job_at(task.jobs)
    if free + ADDRESSES_BYTES > end:
        return free + ADDRESSES_BYTES
    header = read_header(jpeg, size, free)
    orientation = header.orientation if job.exif else max(job.orientation, int64(1))
    if not header.scan or orientation == UNSURE or header.height * header.width > job.most_pixels:
        return UNUSUAL
    if header.components:
        outcome = _by_itself(task, thread, header, orientation, jpeg, size, free, end)
        if outcome != UNUSUAL:
            return outcome
    # Whatever looked damaged above is left to Python, which looks at all of it.
    handle = 0 if header.components or job.stops_after in (INDEXING, CHECKING) else turbo.new_decoder(job)
    if not handle:
        return UNUSUAL
    outcome = _by_turbo(task, handle, header.scan, orientation, jpeg, size, free, end)
    call_for_int(job.tj3Destroy, (handle,))
    thread[BY_TURBO] += outcome == DONE
    return outcome
