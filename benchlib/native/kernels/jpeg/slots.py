"""The hash table on disk that says where each JPEG's record lies.

A *slot* is a tag, and the record's offset and size. Slots come in buckets, and buckets in tiers that are each
eight times as large as the one before. A tag takes the first tier that has room in its bucket, so a few
photos make only a small file.
"""

from typing import Any

import numpy as np

from benchlib.native.kernels.draws import mixed
from benchlib.native.kernels.layout import SIZE_BITS, SLOT_BYTES
from benchlib.native.kernels.simd import bytes_at, call_for_long, inlined, int64, kernel, longs_at, word_at

_PER_BUCKET, _FIRST_BUCKETS, _TIERS = 8, 32, 8
BUCKET_BYTES = _PER_BUCKET * SLOT_BYTES


@inlined
def _stirred(state: np.uint64, address: int) -> np.uint64:
    state = (state ^ word_at(address)) * np.uint64(0x9E3779B97F4A7C15)
    return state << np.uint64(29) | state >> np.uint64(35)


@kernel
def checksum(seed: np.uint64, address: int, size: int) -> np.uint64:
    """Returns 64 bits that follow from the seed and those bytes."""
    a, b, c, d, whole = seed, mixed(seed + np.uint64(1)), np.uint64(size), np.uint64(1), size - size % 32
    for at in range(address, address + whole, 32):
        a, b, c, d = _stirred(a, at), _stirred(b, at + 8), _stirred(c, at + 16), _stirred(d, at + 24)
    a = mixed(mixed(mixed(mixed(a) + b) + c) + d)
    for at in range(whole, size):
        a = mixed(a + np.uint64(bytes_at(address)[at]))
    return a


@kernel
def look_up(job: Any, file: int, tag: int, scratch: int) -> tuple[int, int, int]:
    """Returns where the tag's slot is in the file, or -1 for none, and its record's offset and size.

    For a new tag it is a free slot, with a size of 0. It needs `BUCKET_BYTES` of `scratch`.
    """
    first, buckets, words = 0, _FIRST_BUCKETS, longs_at(scratch)
    for _ in range(_TIERS):
        at = BUCKET_BYTES * (first + (tag >> 1 & buckets - 1))
        for word in range(2 * _PER_BUCKET):  # the file may end before the bucket does
            words[word] = 0
        if call_for_long(job.pread, (file, scratch, BUCKET_BYTES, at)) < 0:
            break
        for slot in range(_PER_BUCKET):
            if words[2 * slot] == tag or words[2 * slot] == 0:
                place = words[2 * slot + 1] if words[2 * slot] else int64(0)
                return at + SLOT_BYTES * slot, place >> SIZE_BITS, place & (1 << SIZE_BITS) - 1
        first, buckets = first + buckets, 8 * buckets
    return -1, 0, 0


@kernel
def enter(job: Any, file: int, tag: int, offset: int, size: int, scratch: int) -> None:
    """Notes where the tag's record lies. Of two threads that take one slot at once, one loses its entry."""
    at, _, _ = look_up(job, file, tag, scratch)
    if at >= 0:
        longs_at(scratch)[0], longs_at(scratch)[1] = tag, offset << SIZE_BITS | size
        call_for_long(job.pwrite, (file, scratch, SLOT_BYTES, at))
