"""Takes a loader's files out of the page cache."""

import ctypes
import errno
import mmap
import os
import time
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from benchlib.base import progress
from benchlib.base.errors import Unavailable
from benchlib.bench.resources import Resources
from benchlib.data.local_files import open_bytes
from benchlib.data.samples import Samples
from benchlib.loading.engine import Engine

_ATTEMPTS = 4
_MOST_LEFT = 0.02  # of the pages
_RWF_NOWAIT = 8
_CHECKED_FILES = 1000
_PROBES = 16  # per file, where the system does not tell


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _is_cached(file: int, page: int) -> bool:
    """Tries to read without waiting. That starts a fetch, and a quick disk may finish it within the call."""
    import resource  # Windows has none

    byte = ctypes.create_string_buffer(1)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    blocks_read = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
    # Not every Python has os.RWF_NOWAIT.
    count = _libc().preadv2(file, vector, 1, ctypes.c_int64(page * mmap.PAGESIZE), _RWF_NOWAIT)
    would_wait = count <= 0 and ctypes.get_errno() == errno.EAGAIN
    return not would_wait and resource.getrusage(resource.RUSAGE_THREAD).ru_inblock == blocks_read


def _cached_pages(file: int) -> tuple[int, int]:
    """Returns how many of a file's pages are cached, and how many were looked at."""
    stat = os.fstat(file)
    pages = -(-stat.st_size // mmap.PAGESIZE)
    if not pages:
        return 0, 0
    if os.geteuid() in (0, stat.st_uid):  # about another's file, mincore says that all is cached
        with mmap.mmap(file, 0, prot=mmap.PROT_READ) as mapped:
            start, flags = np.frombuffer(mapped, np.uint8).ctypes.data, np.ones(pages, np.uint8)
            _libc().mincore(*map(ctypes.c_void_p, (start, stat.st_size, flags.ctypes.data)))
        return int(np.count_nonzero(flags & 1)), pages
    probed = range(0, pages, -(-pages // _PROBES))
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
    return sum(_is_cached(file, page) for page in probed), len(probed)


def _evict_once(samples: Samples, files: Callable[[], Iterable[str]], flush: bool) -> float:
    """Returns the share of pages that stayed."""
    counts, every = np.zeros(2), max(50, len(samples) // _CHECKED_FILES)  # a probe may fetch a page again
    for number, name in enumerate(files()):
        progress.heartbeat()
        with open_bytes(name) as file:
            if flush:
                os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            counts += _cached_pages(file.fileno()) if number % every == 0 else 0
    return counts[0] / max(1, counts[1])


def evict(samples: Samples, files: Callable[[], Iterable[str]] | None = None) -> None:
    """Drops the dataset's files, and nothing else, from the page cache, and checks that they left."""
    if not hasattr(os, "posix_fadvise"):
        raise Unavailable("cache='cold' needs posix_fadvise, which this system lacks. Use cache='warm'.")
    try:
        # Pages that were just written stay until they are flushed, and one that is being read stays too.
        for attempt in range(_ATTEMPTS):
            time.sleep(0.05 * attempt)
            if (left := _evict_once(samples, files or samples.files, flush=attempt > 0)) <= _MOST_LEFT:
                return
    except OSError as error:
        raise Unavailable(f"Cannot evict {samples.path}: {error.strerror}. Use cache='warm'.") from error
    raise Unavailable(
        f"{left:.0%} of {samples.path} stays in the page cache: it is on a disk in memory, or another "
        "process is using it. Move it, or use cache='warm'."
    )


def make_cold(loader: Engine, resources: Resources) -> None:
    """Makes a loader's next epoch start with nothing cached and nothing queued."""
    loader.stop_epoch()
    resources.wait_until_idle()
    loader.unmap()
    evict(loader.samples, loader.files)
