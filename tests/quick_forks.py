"""Makes forking cheap. The tests fork 3,000 times, from processes that have imported dozens of libraries."""

import ctypes
import gc
import sys
from pathlib import Path

import pytest

_MADV_COLLAPSE = 25
_LEAST_BYTES = 9 << 20  # more than a thread's stack


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # collecting garbage takes a good part of the imports' time
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _heap_in_huge_pages():
    """Linux then copies one entry of a page table where it would copy 512."""
    for line in Path("/proc/self/maps").read_text().splitlines() if sys.platform == "linux" else ():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(address, 16) for address in span.split("-"))
        if (permissions, inode) == ("rw-p", "0") and end - start >= _LEAST_BYTES:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


@pytest.fixture(scope="module", autouse=True)
def _libraries_left_alone():
    """A collection that visits every imported library takes a second, here and in each forked worker."""
    gc.collect()
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "unfreeze", lambda: None)  # which LitData calls after each epoch
        yield
