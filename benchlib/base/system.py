"""What the package needs from the system: files that appear whole, and settings for child processes."""

import ctypes
import os
import platform
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchlib.base.errors import BenchlibError

_SEARCH_PAUSE = 20  # times as long as the last search took
_searched: dict[Path, tuple[float, list[Path]]] = {}


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks, and not fault in their pages anew. It is for worker processes only."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, 2**31 - 1)


def reuse_blocks_up_to(size: int) -> None:
    """Has glibc reuse freed blocks of up to that size, as it does once it has seen one being freed.

    Before that, it maps each anew, and its page faults take longer than a transfer into it.
    """
    np.empty(size, np.uint8)


def environment_for_children() -> dict[str, str]:
    """Returns the environment in which child processes import this very benchlib."""
    search = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search)}


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _scratch_stem(dest: Path) -> str:
    # The host is in the name because a process id means nothing to another machine on a shared disk.
    return f".{dest.name}.{zlib.crc32(socket.gethostname().encode()):x}-"


def scratch_name(dest: Path) -> Path:
    return dest.with_name(f"{_scratch_stem(dest)}{os.getpid()}-{secrets.token_hex(4)}.partial")


def _unfinished_in(folder: Path) -> list[Path]:
    """Returns a folder's scratch files. A large folder is not searched again for each file written to it."""
    until_s, found = _searched.get(folder, (0.0, []))
    if (began_s := time.monotonic()) >= until_s:
        found, ended_s = list(folder.glob(".*.partial")), time.monotonic()
        _searched[folder] = ended_s + _SEARCH_PAUSE * (ended_s - began_s), found
    return found


@contextmanager
def scratch(dest: Path) -> Iterator[Path]:
    """Yields a hidden path beside `dest`, and removes it afterwards, with any that a killed process left."""
    stem = _scratch_stem(dest)
    for left in [path for path in _unfinished_in(dest.parent) if path.name.startswith(stem)]:
        import psutil

        if not psutil.pid_exists(int(left.name.removeprefix(stem).split("-")[0])):
            remove(left)
    path = scratch_name(dest)
    try:
        yield path
    finally:
        remove(path)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def writing(dest: Path) -> Iterator[Path]:
    """Yields a hidden path beside `dest`, and turns the system's errors into one that names `dest`."""
    try:
        dest.parent.mkdir(parents=True, exist_ok=True)
        with scratch(dest) as partial:
            yield partial
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise BenchlibError(
            f"Cannot write {dest}: {cause}. Check the folder's free space and permissions."
        ) from error


@contextmanager
def atomic(dest: Path) -> Iterator[Path]:
    """Yields a hidden path to write a file or folder to, and renames it to `dest` once that succeeded."""
    with writing(dest) as partial:
        yield partial
        if partial.is_file():
            flush_to_disk(partial)
        if dest.is_dir() and partial.is_dir():  # which no rename replaces
            with scratch(dest) as earlier:
                dest.replace(earlier)
                partial.replace(dest)
        else:
            partial.replace(dest)


@contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute for a while, where a library has no argument for that setting or function."""
    usual = vars(owner).get(name, getattr(owner, name))  # a classmethod as it is, and not bound
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)
