"""Cases that are all alive, and take short turns on the cores, so that a slow spell falls on all alike."""

import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchlib.base.errors import Unavailable
from benchlib.base.limits import free_memory
from benchlib.bench.entries import Entry
from benchlib.bench.isolation import Isolation, Job, JobFailed
from benchlib.bench.jobs import time_blocks
from benchlib.bench.resources import memory_of_forked
from benchlib.bench.stopwatch import Stopwatch
from benchlib.results.records import Repeat

_TURNS_PER_BLOCK = 15
_SHORTEST_TURN_S, _LONGEST_TURN_S = 0.02, 0.25
_LEAST_BUSY = 0.6  # of one core. A loader that mostly waits would go on waiting for free while it is stopped
_CPU_TICK_S = 0.02  # how exactly the system counts CPU time
_ROOM = 3  # times what the largest case so far took


def _free_bytes() -> np.ndarray:
    return np.array([free_memory(), shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0])


@dataclass
class _Player:
    job: Job
    stopwatch: Stopwatch
    block_s: float  # how long its last block took. Turns follow that, so that all end a round together
    stopped_at: float = 0.0

    def stop(self) -> None:
        self.job.signal(signal.SIGSTOP)
        self.stopped_at = time.monotonic()

    def take_turn(self) -> list[Repeat]:
        """Lets the case run for one turn. Returns the block that it finishes meanwhile, if any."""
        self.stopwatch.was_stopped(time.monotonic() - self.stopped_at)
        self.job.signal(signal.SIGCONT)
        try:
            blocks = self.job.listen(
                min(max(self.block_s / _TURNS_PER_BLOCK, _SHORTEST_TURN_S), _LONGEST_TURN_S)
            )
        finally:
            self.stop()
        self.block_s = blocks[0].elapsed_s if blocks else self.block_s
        return blocks


class Turns:
    def __init__(self, isolation: Isolation, between_turns: Callable[[], None]) -> None:
        self._isolation, self._between_turns = isolation, between_turns
        self._players: dict[Entry, _Player] = {}
        self._largest, self._rng = np.zeros(2), np.random.default_rng()

    def __contains__(self, entry: Entry) -> bool:
        return entry in self._players

    def admit(self, entry: Entry, block_s: float) -> None:
        """Starts and warms up a case while the others are stopped, if it fits beside them and suits turns."""
        free = _free_bytes()
        if (free < _ROOM * self._largest).any():
            return
        with tempfile.NamedTemporaryFile() as file, ExitStack() as unless_admitted:
            file.truncate(8)
            stopwatch = Stopwatch(file.name)
            epoch = len(entry.result.repeats)
            work = partial(time_blocks, entry.plan.open, block_s, epoch, entry.counts_labels, stopwatch)
            job = self._isolation.start(work, entry.result.cores or 1)
            warm_up = unless_admitted.enter_context(closing(job)).result()
            (player := _Player(job, stopwatch, block_s)).stop()
            self._largest = np.maximum(self._largest, free - _free_bytes())
            if warm_up.cpu_s + _CPU_TICK_S >= _LEAST_BUSY * warm_up.elapsed_s:
                self._players[entry] = player
                unless_admitted.pop_all()

    def round(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Repeat | Exception]]:
        """Yields one block of each entry, or its failure.

        Only entries with equally many cores take turns with each other. A core that was idle a moment ago
        is slower, which would count against those that use more.
        """
        for cores in sorted({entry.result.cores or 1 for entry in entries}):
            yield from self._one_block_each(
                [entry for entry in entries if (entry.result.cores or 1) == cores]
            )

    def _one_block_each(self, waiting: list[Entry]) -> Iterator[tuple[Entry, Repeat | Exception]]:
        """Gives the entries turns, in an order that is drawn anew each time, until each has a block."""
        while waiting:
            for entry in [waiting[index] for index in self._rng.permutation(len(waiting))]:
                self._between_turns()
                try:
                    finished: Sequence[Repeat | Exception] = self._players[entry].take_turn()
                except (JobFailed, Unavailable) as error:
                    self._players.pop(entry).job.close()
                    finished = [error]
                for outcome in finished:
                    waiting.remove(entry)
                    yield entry, outcome

    def memory_bytes(self, entry: Entry) -> int:
        return memory_of_forked(self._players[entry].job.pid or 0)

    def close(self) -> None:
        while self._players:
            self._players.popitem()[1].job.close()
