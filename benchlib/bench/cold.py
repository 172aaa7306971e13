"""Times a loader whose files are not in the page cache."""

import ctypes
import errno
import mmap
import os
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from benchlib import progress
from benchlib.bench.clock import Timing, images_of, wait_for_gpu
from benchlib.bench.resources import Resources
from benchlib.errors import BenchlibError, Unavailable
from benchlib.loading.loader import Loader
from benchlib.sources.samples import Samples

_MOST_LEFT = 0.02  # of the pages
_RWF_NOWAIT = 8
_CHECKED_FILES = 1000
_PROBES = 16  # per file, where the system does not tell


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _cached_pages(file: int) -> tuple[int, int]:
    """How many of the pages that were looked at are cached, and how many those were."""
    stat = os.fstat(file)
    pages = -(-stat.st_size // mmap.PAGESIZE)
    if not pages:
        return 0, 0
    if os.geteuid() in (0, stat.st_uid):  # about another's file, mincore says that all is cached
        with mmap.mmap(file, 0, prot=mmap.PROT_READ) as mapped:
            start, flags = np.frombuffer(mapped, np.uint8).ctypes.data, np.ones(pages, np.uint8)
            _libc().mincore(*map(ctypes.c_void_p, (start, stat.st_size, flags.ctypes.data)))
        return int(np.count_nonzero(flags & 1)), pages
    probed, cached = range(0, pages, -(-pages // _PROBES)), 0
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
    byte = ctypes.create_string_buffer(1)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    for page in probed:  # not every Python has os.RWF_NOWAIT
        count = _libc().preadv2(file, vector, 1, ctypes.c_int64(page * mmap.PAGESIZE), _RWF_NOWAIT)
        cached += count > 0 or ctypes.get_errno() != errno.EAGAIN
    return cached, len(probed)


def _evict_once(samples: Samples, flush: bool) -> float:
    """Returns the share of pages that stayed."""
    counts, every = np.zeros(2), max(50, len(samples) // _CHECKED_FILES)  # a probe may fetch a page again
    for number, name in enumerate(samples.files()):
        progress.report("Evicting")
        with open(name, "rb", buffering=0) as file:
            if flush:
                os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            counts += _cached_pages(file.fileno()) if number % every == 0 else 0
    return counts[0] / max(1, counts[1])


def evict(samples: Samples) -> None:
    """Drops the dataset's files, and nothing else, from the page cache, and checks that they left."""
    if not hasattr(os, "posix_fadvise"):
        raise Unavailable("cache='cold' needs posix_fadvise, which this system lacks. Use cache='warm'.")
    try:
        # Pages that were just written stay until they are flushed.
        if _evict_once(samples, False) <= _MOST_LEFT or (left := _evict_once(samples, True)) <= _MOST_LEFT:
            return
    except OSError as error:
        raise Unavailable(f"Cannot evict {samples.path}: {error.strerror}. Use cache='warm'.") from error
    raise Unavailable(
        f"{left:.0%} of {samples.path} stays in the page cache: it is on a disk in memory, or another "
        "process is using it. Move it, or use cache='warm'."
    )


def _wait_until_idle(resources: Resources) -> None:
    """Workers may still be making the batches of an epoch that was left."""
    for _ in range(100):
        before = resources.usage().cpu_s
        time.sleep(0.1)
        if resources.usage().cpu_s - before < 0.025:
            return


def time_cold(
    loader: Loader,
    resources: Resources,
    *,
    seconds: float,
    on_batch: Callable[[Any, int], None],
    step: Callable[[Any], None] | None,
) -> Timing:
    """Every timed epoch starts with nothing cached and nothing queued. Evicting is not timed."""
    began = time.perf_counter()
    if not len(loader):
        raise BenchlibError("The loader yields no batch. Check its data, and drop_last.")
    batch = next(iter(loader))  # which compiles, and starts the workers
    first_batch_s = time.perf_counter() - began
    on_batch(batch, 0)
    if step:
        step(batch)
    waits_s: list[float] = []
    used, images, step_s, memory = np.zeros(4), 0, 0.0, 0
    least = 4 * max(1, loader.batches_ahead)  # so that filling the queue weighs little
    while sum(waits_s) + step_s < seconds:
        loader.stop_epoch()
        _wait_until_idle(resources)
        loader.unmap()
        evict(loader.samples)
        before, asked = np.array([*resources.usage(), resources.storage_bytes()]), time.perf_counter()
        for position, batch in enumerate(loader):
            wait_for_gpu(images_of(batch))
            arrived = time.perf_counter()
            waits_s.append(round(arrived - asked, 6))
            images += len(images_of(batch))
            on_batch(batch, position)
            if step:
                step(batch)
            asked = time.perf_counter() if step else arrived
            step_s += asked - arrived
            if len(waits_s) >= least and sum(waits_s) + step_s >= seconds:
                break
        used += np.array([*resources.usage(), resources.storage_bytes()]) - before
        memory = max(memory, resources.memory_bytes())
    cpu_s, busy_s, read_bytes, storage_bytes = used.tolist()
    return Timing(
        first_batch_s=first_batch_s,
        warmup_batches=1,
        elapsed_s=sum(waits_s) + step_s,
        images=images,
        waits_s=waits_s,
        peak_memory_bytes=memory,
        cpu_s=cpu_s,
        other_cpu_s=max(0.0, busy_s - cpu_s),
        read_bytes=read_bytes,
        step_s=step_s if step else None,
        storage_bytes=storage_bytes,
    )
