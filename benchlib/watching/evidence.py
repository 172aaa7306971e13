"""What a loader's workers, the cores and the storage do while a training loop runs."""

import statistics
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchlib.base.limits import usable_cores
from benchlib.bench.resources import busy_s_by_core

_EVERY_S = 0.25
# Looking takes the loop's time. It may take this much at the start, and then this much for each batch.
_FIRST_ALLOWANCE_S, _ALLOWANCE_S = 0.03, 10e-6
_ACTIVE = 0.5  # of its time, a worker computes or waits for a core


@dataclass
class Evidence:
    """Totals over the stretches that were looked at. None of those reaches over the turn of an epoch."""

    cores: int = 1  # that the process may use
    seconds: float = 0.0
    batches: int = 0
    worker_cpu_s: float = 0.0  # of all threads and child processes, but for the loop's own thread
    worker_queued_s: float = 0.0  # in which they were ready to run, and had no core
    busy_core_s: float = 0.0  # that any program took from the cores
    disk_bytes: int = 0  # that were not in the page cache
    on_network_s: float = 0.0  # of `seconds`, in which idle workers had connections of their own
    # Over all waits within epochs, and not just those stretches.
    wait_s: float = 0.0
    loop_cpu_s: float = 0.0  # that the loop's thread computed during them

    def active_workers(self) -> float:
        """Returns how many workers, on average, computed or wanted to."""
        return (self.worker_cpu_s + self.worker_queued_s) / self.seconds

    def are_idle(self, workers: int) -> bool:
        return self.active_workers() < _ACTIVE * max(1, workers)


@dataclass
class _Look:
    """Running totals at one moment."""

    clock_s: float
    batches: int
    busy_core_s: float
    threads: dict[int, tuple[float, float]] = field(default_factory=dict)  # seconds on a core, and queued
    disk_bytes: dict[int, int] = field(default_factory=dict)  # by process


def _busy_core_s() -> float:
    """Returns the time that this process's cores have worked, or the share of it that a quota allows."""
    return statistics.fmean(busy_s_by_core()) * usable_cores()


def _look(processes: list[psutil.Process], batches: int) -> _Look:
    """Reads Linux's counters. Other systems leave `threads` empty."""
    look = _Look(time.perf_counter(), batches, _busy_core_s())
    for process in processes:
        with suppress(OSError, psutil.Error):  # it has ended
            for thread in Path(f"/proc/{process.pid}/task").iterdir():
                running_ns, queued_ns, _ = (thread / "schedstat").read_bytes().split()
                look.threads[int(thread.name)] = int(running_ns) / 1e9, int(queued_ns) / 1e9
            look.disk_bytes[process.pid] = process.io_counters().read_bytes
    return look


def _have_own_connections(me: psutil.Process, children: list[psutil.Process]) -> bool:
    """Returns True if a child has a TCP connection that it has not inherited."""

    def connections(process: psutil.Process) -> set[object]:
        with suppress(psutil.Error):
            return {(one.laddr, one.raddr) for one in process.net_connections("tcp") if one.raddr}
        return set()

    inherited = connections(me)
    return any(connections(child) - inherited for child in children)


class Observer:
    """Gathers `Evidence` on the loop's own thread, as often as it can afford."""

    def __init__(self, workers: int) -> None:
        self.evidence, self._workers = Evidence(usable_cores()), workers
        self._last: _Look | None = None
        self._spent_s, self._next_s = 0.0, 0.0

    def start_epoch(self) -> None:
        self._last = None

    def after_batch(self, clock_s: float, batches: int) -> None:
        if clock_s < self._next_s or self._spent_s > _FIRST_ALLOWANCE_S + _ALLOWANCE_S * batches:
            return
        began_s, me = time.thread_time(), psutil.Process()
        children = me.children(recursive=True)
        look = _look([me, *children], batches)
        if self._last and look.threads:
            self._add(self._last, look)
            if self.evidence.are_idle(self._workers) and _have_own_connections(me, children):
                self.evidence.on_network_s += look.clock_s - self._last.clock_s
        self._last, self._next_s = look, clock_s + _EVERY_S
        self._spent_s += time.thread_time() - began_s

    def _add(self, before: _Look, after: _Look) -> None:
        evidence = self.evidence
        evidence.seconds += after.clock_s - before.clock_s
        evidence.batches += after.batches - before.batches
        evidence.busy_core_s += after.busy_core_s - before.busy_core_s
        for thread in after.threads.keys() - {threading.get_native_id()}:
            running_s, queued_s = before.threads.get(thread, (0.0, 0.0))
            evidence.worker_cpu_s += after.threads[thread][0] - running_s
            evidence.worker_queued_s += after.threads[thread][1] - queued_s
        for process, count in after.disk_bytes.items():
            evidence.disk_bytes += count - before.disk_bytes.get(process, 0)
