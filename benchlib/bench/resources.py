"""CPU time, reads and memory of a whole process tree."""

import os
import re
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchlib.bench.isolation import idle_host_pids


class Usage(NamedTuple):
    """Running totals."""

    cpu_s: float
    busy_s: float  # CPU time that anything at all, a hypervisor included, took on this process's cores
    read_bytes: float  # asked for with read calls, whether or not the page cache had them
    storage_bytes: float  # delivered by the disk


_MAPPING = re.compile(
    rb"^[0-9a-f]+-[0-9a-f]+ \S+ (\w+) \S+ (\d+) .*?^Rss: +(\d+)"
    rb".*?^Private_Dirty: +(\d+).*?^Anonymous: +(\d+)",
    re.M | re.S,
)


def memory_of_forked(pid: int) -> int:
    """Returns the bytes that a process and its workers would hold on their own, with shared pages once.

    The proportional set size would depend on how many other cases share the parent's pages.
    """
    of_files, anonymous = Counter[tuple[bytes, bytes]](), 0
    with suppress(psutil.Error):
        parent = (main := psutil.Process(pid)).parent()
        for process in (parent, main, *main.children(recursive=True)):
            if sys.platform != "linux":
                anonymous += process.memory_full_info().uss
                continue
            here = Counter[tuple[bytes, bytes]]()
            with suppress(OSError):  # it has ended
                for offset, inode, resident, private, own in _MAPPING.findall(
                    Path(f"/proc/{process.pid}/smaps").read_bytes()
                ):
                    here[inode, offset] += 1024 * (int(resident) - int(own))
                    if process is not parent:
                        anonymous += 1024 * (int(own) if process is main else min(int(own), int(private)))
            of_files |= here
    return of_files.total() + anonymous


def busy_s_by_core() -> list[float]:
    """Returns the seconds that anything at all has taken on each core that this process may use."""
    cores = psutil.cpu_times(percpu=True)
    mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    kinds = ("user", "nice", "system", "steal")
    return [sum(getattr(cores[core], kind, 0.0) for kind in kinds) for core in mine if core < len(cores)]


class Resources:
    """Watches this process and its descendants."""

    def __init__(self, *, forked: bool = False) -> None:
        """Watches this process and its children.

        `forked` says that its parent has imported libraries for it, and has other children too.
        """
        self._me, self._forked = psutil.Process(), forked

    def _processes(self) -> list[psutil.Process]:
        idle = idle_host_pids()
        return [self._me, *(child for child in self._me.children(recursive=True) if child.pid not in idle)]

    def usage(self) -> Usage:
        cpu_s, read_bytes, storage_bytes = 0.0, 0, 0
        for process in self._processes():
            with suppress(psutil.Error, AttributeError):  # it has ended, or the system counts no reads
                times = process.cpu_times()
                cpu_s += times.user + times.system + times.children_user + times.children_system
                reads = process.io_counters()
                read_bytes, storage_bytes = read_bytes + reads.read_chars, storage_bytes + reads.read_bytes
        return Usage(cpu_s, sum(busy_s_by_core()), read_bytes, storage_bytes)

    def wait_until_idle(self) -> None:
        """Workers may still be making the batches of an epoch that was left."""
        for _ in range(100):
            before = self.usage().cpu_s
            time.sleep(0.1)
            if self.usage().cpu_s - before < 0.025:
                return

    def memory_bytes(self) -> int:
        """Returns the proportional set size, which counts a shared page once.

        Unique size where there is no PSS.
        """
        if self._forked:
            return memory_of_forked(self._me.pid)
        total = 0
        for process in self._processes():
            with suppress(psutil.Error):
                info = process.memory_full_info()
                total += getattr(info, "pss", info.uss)
        return total
