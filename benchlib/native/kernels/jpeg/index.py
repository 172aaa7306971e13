"""Cursors at regular units of a scan, so that decoding can start near the crop, and how they are kept.

A *record* is a checksum, each cursor's position as int32, and each one's three DCs as int16. The checksum
covers the file as well, so a record never serves another, nor one that was damaged or half written.
`native.jpeg_index` has the files.
"""

import os
from typing import Any, NamedTuple

import numpy as np

from benchlib.native.kernels.draws import mixed
from benchlib.native.kernels.jpeg import slots
from benchlib.native.kernels.jpeg.huffman import FAILED
from benchlib.native.kernels.jpeg.scan import Scan, prepare_to_race, race_to, read_to, skip_to, unit_bytes
from benchlib.native.kernels.jpeg.slots import checksum
from benchlib.native.kernels.layout import (
    BY_CONTENT,
    INDEXING,
    RECORDS_FILE,
    SLOTS_FILE,
    TAKES_RECORDS,
)
from benchlib.native.kernels.reading import read_exactly
from benchlib.native.kernels.simd import (
    call_for_long,
    inlined,
    int64,
    ints_at,
    kernel,
    longs_at,
    shorts_at,
)

_LEAST_SCAN_BYTES = 4096  # below that, fetching a record costs what it saves
_WORTH_A_RACE_BYTES = 20_000
_BYTES_APART, _MOST_PER_ROW = 256, 24
_HERE = os.SEEK_CUR


class Index(NamedTuple):
    record: int  # its address
    apart: int  # units from one cursor to the next
    count: int  # type: ignore[assignment]
    tag: int  # of the slot that it is to be kept under, or 0 if it need not be
    of_file: np.uint64  # the JPEG's checksum
    is_new: Any  # whether its cursors have yet to be found, as the scan is walked


@kernel
def index_for(scan: Scan, is_kept: bool, record: int) -> Index:
    """Returns the layout of a scan's index. Where that is not kept, it has only the scan's start."""
    apart = max(-(-_BYTES_APART * scan.units // scan.size), scan.columns // _MOST_PER_ROW)
    apart = apart if is_kept and scan.size >= _LEAST_SCAN_BYTES else scan.units
    return Index(record, apart, -(-scan.units // apart), int64(0), np.uint64(0), np.bool_(False))


@inlined
def record_bytes(index: Index) -> int:
    return 8 + 10 * index.count


@inlined
def cursor_before(index: Index, unit: int) -> Any:
    """Returns the index's last cursor at or before that unit."""
    number, zero = unit // index.apart, int64(0)
    if number == 0:
        return zero, zero, zero, zero, zero
    dcs, position = (
        shorts_at(index.record + 8 + 4 * index.count + 6 * number),
        ints_at(index.record + 8)[number],
    )
    return number * index.apart, int64(position), int64(dcs[0]), int64(dcs[1]), int64(dcs[2])


@inlined
def _of_record(of_file: np.uint64, index: Index) -> np.int64:
    return int64(checksum(of_file, index.record + 8, record_bytes(index) - 8))


@kernel
def fetched(job: Any, thread: Any, sample: int, jpeg: int, scan: Scan, index: Index) -> Index:
    """Returns the index with its record read, or else marked as new. It uses a bucket before the record."""
    if index.count == 1:
        return index
    of_file = checksum(np.uint64(0), jpeg, scan.stored_end)
    tag = int64(of_file if sample == BY_CONTENT else mixed(np.uint64(sample) + np.uint64(1))) | 1
    _, offset, size = slots.look_up(job, thread[SLOTS_FILE], tag, index.record - slots.BUCKET_BYTES)
    is_kept = (
        size == record_bytes(index)
        and read_exactly(job, thread[RECORDS_FILE], offset, size, index.record)
        and longs_at(index.record)[0] == _of_record(of_file, index)
    )
    is_new = not is_kept or job.stops_after == INDEXING  # which is timed, and so does all the work
    if is_new and scan.size >= _WORTH_A_RACE_BYTES:
        prepare_to_race(scan)
    return Index(index.record, index.apart, index.count, int64(0) if is_kept else tag, of_file, is_new)


@kernel
def noting_to(scan: Scan, index: Index, cursor: Any, stop: int, dest: int) -> Any:
    """Returns the cursor at `stop`, and notes those on the way in a new index.

    Unless `dest` is 0, it gets the coefficients as in `read_to`.
    """
    while cursor[0] < stop and cursor[1] != FAILED:
        number, start = cursor[0] // index.apart, cursor[0]
        if start == number * index.apart:
            dcs = shorts_at(index.record + 8 + 4 * index.count + 6 * number)
            ints_at(index.record + 8)[number] = cursor[1]
            dcs[0], dcs[1], dcs[2] = np.uint16(cursor[2]), np.uint16(cursor[3]), np.uint16(cursor[4])
        end = min(stop, (number + 1) * index.apart)
        if dest:
            cursor, dest = read_to(scan, cursor, end, dest), dest + (end - start) * unit_bytes(scan)
        elif scan.size >= _WORTH_A_RACE_BYTES:
            cursor = race_to(scan, cursor, end)
        else:
            cursor = skip_to(scan, cursor, end)
    return cursor


@kernel
def completed(job: Any, thread: Any, scan: Scan, index: Index, cursor: Any) -> bool:
    """Walks a new index from the cursor to the scan's end, and keeps it. Returns False for a damaged scan."""
    if not index.is_new:
        return True
    if noting_to(scan, index, cursor, scan.units, int64(0))[1] == FAILED:
        return False
    if not (index.tag and thread[TAKES_RECORDS]):
        return True
    size, file = record_bytes(index), thread[RECORDS_FILE]
    longs_at(index.record)[0] = _of_record(index.of_file, index)
    thread[TAKES_RECORDS] = call_for_long(job.write, (file, index.record, size)) == size
    if thread[TAKES_RECORDS]:
        offset = call_for_long(job.lseek, (file, 0, _HERE)) - size
        slots.enter(job, thread[SLOTS_FILE], index.tag, offset, size, index.record - slots.BUCKET_BYTES)
    return True
