"""CPU time, reads and memory of a whole process tree."""

import os
from contextlib import suppress
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    """Running totals."""

    cpu_s: float
    busy_s: float  # CPU time that anything at all, a hypervisor included, took on this process's cores
    read_bytes: float  # asked for with read calls, whether or not the page cache had them
    storage_bytes: float  # delivered by the disk


class Resources:
    """Watches this process and its descendants."""

    def __init__(self, memory_root: int | None = None) -> None:
        """`memory_root` is an ancestor that shares pages with this process, and so counts towards memory."""
        self._me = psutil.Process()
        self._memory_root = psutil.Process(memory_root)

    def usage(self) -> Usage:
        cpu_s, read_bytes, storage_bytes = 0.0, 0, 0
        for process in (self._me, *self._me.children(recursive=True)):
            with suppress(psutil.Error, AttributeError):  # it has ended, or the system counts no reads
                times = process.cpu_times()
                cpu_s += times.user + times.system + times.children_user + times.children_system
                reads = process.io_counters()
                read_bytes, storage_bytes = read_bytes + reads.read_chars, storage_bytes + reads.read_bytes
        cores = psutil.cpu_times(percpu=True)
        mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
        kinds = ("user", "nice", "system", "steal")
        busy_s = sum(getattr(cores[core], kind, 0.0) for core in mine if core < len(cores) for kind in kinds)
        return Usage(cpu_s, busy_s, read_bytes, storage_bytes)

    def memory_bytes(self) -> int:
        """The proportional set size, which counts a shared page once. Unique size where there is no PSS."""
        total = 0
        for process in (self._memory_root, *self._memory_root.children(recursive=True)):
            with suppress(psutil.Error):
                info = process.memory_full_info()
                total += getattr(info, "pss", info.uss)
        return total
