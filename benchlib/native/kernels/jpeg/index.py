"""Cursors at regular units of a scan, so that decoding can start near the crop, and how they are kept.

A *record* is a checksum, each cursor's position as int32, and each one's three DCs as int16. The checksum
covers the file as well, so a record never serves another, nor one that was damaged or half written.
`native.jpeg_index` has the files.
"""

import os
from typing import Any, NamedTuple

import numpy as np

from benchlib.native.kernels.draws import mixed
from benchlib.native.kernels.jpeg.huffman import FAILED
from benchlib.native.kernels.jpeg.scan import Scan, prepare_to_race, race_to, skip_to
from benchlib.native.kernels.layout import (
    INDEXING,
    RECORDS_FILE,
    SLOT_BYTES,
    SLOTS_FILE,
    TAKES_RECORDS,
)
from benchlib.native.kernels.reading import read_exactly
from benchlib.native.kernels.simd import (
    bytes_at,
    call_for_long,
    inlined,
    int64,
    ints_at,
    kernel,
    longs_at,
    shorts_at,
    word_at,
)

_LEAST_SCAN_BYTES = 4096  # below that, fetching a record costs what it saves
_WORTH_A_RACE_BYTES = 20_000
_BYTES_APART, _MOST_PER_ROW = 256, 24
_HERE = os.SEEK_CUR


class Index(NamedTuple):
    record: int  # its address
    apart: int  # units from one cursor to the next
    count: int  # type: ignore[assignment]


@kernel
def index_for(scan: Scan, is_kept: bool, record: int) -> Index:
    """Where it is not kept, it has only the scan's start."""
    apart = max(-(-_BYTES_APART * scan.units // scan.size), scan.columns // _MOST_PER_ROW)
    apart = apart if is_kept and scan.size >= _LEAST_SCAN_BYTES else scan.units
    return Index(record, apart, -(-scan.units // apart))


@inlined
def record_bytes(index: Index) -> int:
    return 8 + 10 * index.count


@inlined
def cursor_before(index: Index, unit: int) -> Any:
    """The last at or before it."""
    number, zero = unit // index.apart, int64(0)
    if number == 0:
        return zero, zero, zero, zero, zero
    dcs, position = (
        shorts_at(index.record + 8 + 4 * index.count + 6 * number),
        ints_at(index.record + 8)[number],
    )
    return number * index.apart, int64(position), int64(dcs[0]), int64(dcs[1]), int64(dcs[2])


@inlined
def _stirred(state: np.uint64, address: int) -> np.uint64:
    state = (state ^ word_at(address)) * np.uint64(0x9E3779B97F4A7C15)
    return state << np.uint64(29) | state >> np.uint64(35)


@kernel
def _checksum(seed: np.uint64, address: int, size: int) -> np.uint64:
    a, b, c, d, whole = seed, mixed(seed + np.uint64(1)), np.uint64(size), np.uint64(1), size - size % 32
    for at in range(address, address + whole, 32):
        a, b, c, d = _stirred(a, at), _stirred(b, at + 8), _stirred(c, at + 16), _stirred(d, at + 24)
    a = mixed(mixed(mixed(mixed(a) + b) + c) + d)
    for at in range(whole, size):
        a = mixed(a + np.uint64(bytes_at(address)[at]))
    return a


@inlined
def _of_record(of_file: np.uint64, index: Index) -> np.int64:
    return int64(_checksum(of_file, index.record + 8, record_bytes(index) - 8))


@kernel
def _build(scan: Scan, index: Index) -> bool:
    cursor, races = cursor_before(index, int64(0)), scan.size >= _WORTH_A_RACE_BYTES
    if races:
        prepare_to_race(scan)
    for number in range(index.count):
        dcs = shorts_at(index.record + 8 + 4 * index.count + 6 * number)
        ints_at(index.record + 8)[number] = cursor[1]
        dcs[0], dcs[1], dcs[2] = np.uint16(cursor[2]), np.uint16(cursor[3]), np.uint16(cursor[4])
        stop = min(scan.units, cursor[0] + index.apart)
        cursor = race_to(scan, cursor, stop) if races else skip_to(scan, cursor, stop)
        if cursor[1] == FAILED:
            return False
    return True


@kernel
def fetch_or_build(job: Any, thread: Any, sample: int, jpeg: int, scan: Scan, index: Index) -> bool:
    """False if the scan is damaged. The `SLOT_BYTES` before the record are its to use."""
    if index.count == 1:
        return True
    slot, size, at_slot = index.record - SLOT_BYTES, record_bytes(index), SLOT_BYTES * sample
    of_file = _checksum(np.uint64(0), jpeg, scan.stored_end)
    is_kept = (
        read_exactly(job, thread[SLOTS_FILE], at_slot, int64(SLOT_BYTES), slot)
        and longs_at(slot)[1] == size
        and read_exactly(job, thread[RECORDS_FILE], longs_at(slot)[0], size, index.record)
        and longs_at(index.record)[0] == _of_record(of_file, index)
    )
    if is_kept and job.stops_after != INDEXING:  # which is timed, and so does all the work
        return True
    if not _build(scan, index):
        return False
    if is_kept or not thread[TAKES_RECORDS]:
        return True
    longs_at(index.record)[0] = _of_record(of_file, index)
    thread[TAKES_RECORDS] = call_for_long(job.write, (thread[RECORDS_FILE], index.record, size)) == size
    if thread[TAKES_RECORDS]:
        longs_at(slot)[0] = call_for_long(job.lseek, (thread[RECORDS_FILE], 0, _HERE)) - size
        longs_at(slot)[1] = size
        call_for_long(job.pwrite, (thread[SLOTS_FILE], slot, SLOT_BYTES, at_slot))
    return True
