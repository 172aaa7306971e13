"""Reads files from compiled code. Nothing is mapped, since a mapped file that shrinks kills the process."""

import os
from typing import Any

from benchlib.native.kernels.layout import AT, IN_FILE, LENGTH, MEDIUM, NAMED, SIZE, START, WITHIN
from benchlib.native.kernels.simd import bytes_at, call_for_int, call_for_long, copy, kernel

PATH_BYTES = 4096
_READ_ONLY = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)
_SEEK_END, _WILL_NEED = os.SEEK_END, getattr(os, "POSIX_FADV_WILLNEED", 0)
_WORTH_ADVICE = 8192  # bytes; for less, the advice costs a warm read too much


@kernel
def read_exactly(job: Any, file: int, offset: int, size: int, dest: int) -> bool:
    while size > 0:
        count = call_for_long(job.pread, (file, dest, size, offset))
        if count <= 0:
            return False
        offset, size, dest = offset + count, size - count, dest + count
    return True


@kernel
def _open(job: Any, name: int, length: int, scratch: int) -> int:
    if job.folder_size + length >= PATH_BYTES:
        return -1
    copy(scratch, job.folder, job.folder_size)
    copy(scratch + job.folder_size, name, length)
    bytes_at(scratch)[job.folder_size + length] = 0
    return call_for_int(job.open, (scratch, _READ_ONLY))


@kernel
def read_named(job: Any, place: Any, scratch: int, room: int) -> int:
    """Returns the sample's size, or -1. It is read only if it fits into `room`."""
    file = _open(job, place[AT], place[SIZE], scratch)
    if file < 0:
        return -1
    size = place[LENGTH] if place[MEDIUM] == WITHIN else call_for_long(job.lseek, (file, 0, _SEEK_END))
    if 0 <= size <= room and not read_exactly(job, file, place[START], size, scratch):
        size = -1
    call_for_int(job.close, (file,))
    return size


@kernel
def read_ahead(job: Any, place: Any, scratch: int) -> None:
    """Has the disk start on a sample, so that a cold one is fetched while those before it are decoded."""
    if not job.posix_fadvise:
        return
    if place[MEDIUM] == IN_FILE and place[SIZE] >= _WORTH_ADVICE:
        call_for_int(job.posix_fadvise, (job.file, place[AT], place[SIZE], _WILL_NEED))
    elif place[MEDIUM] >= NAMED:  # whose START and LENGTH are 0 for all of the file
        file = _open(job, place[AT], place[SIZE], scratch)
        if file >= 0:
            call_for_int(job.posix_fadvise, (file, place[START], place[LENGTH], _WILL_NEED))
            call_for_int(job.close, (file,))
