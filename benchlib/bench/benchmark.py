"""The steps of a benchmark: convert, verify and time, each in a process of its own and saved at once."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from benchlib.base.errors import Unavailable
from benchlib.base.limits import free_memory, usable_cores
from benchlib.bench import jobs
from benchlib.bench.entries import Entry
from benchlib.bench.isolation import Isolation, Job, JobFailed
from benchlib.bench.machine import libraries, machine
from benchlib.bench.rounds import in_order_of_round
from benchlib.bench.team import Team, together
from benchlib.bench.turns import Turns
from benchlib.bench.watcher import Progress, Watcher
from benchlib.results.ratios import still_open
from benchlib.results.records import CaseResult, Json, Method, Repeat, Status, Verification
from benchlib.results.store import RunFile
from benchlib.verification.judge import Judge

_BLOCK_S = 0.3  # at most: how long each case is timed in one round
_LEAST_ROUNDS_TO_REFINE = 3
_ROOM_FOR_TWO_BYTES = 8e9
_EXTRA_BLOCKS = 1 / 2  # at most, of those that were asked for


def grouped(entries: list[Entry]) -> list[list[Entry]]:
    """Groups the entries that share a conversion and a verification, with the most workers first."""
    groups: list[list[Entry]] = []
    for entry in sorted(entries, key=lambda entry: -entry.plan.settings.workers):
        group = next((g for g in groups if g[0].loader_key() == entry.loader_key()), None)
        if group is None:
            groups.append(group := [])
        group.append(entry)
    return groups


class Benchmark:
    def __init__(
        self,
        entries: list[Entry],
        folder: Path,
        method: Method,
        watcher: Watcher,
        team: Team | None = None,
        judge: Judge | None = None,
    ) -> None:
        """Starts a run. Only rank 0 writes a file."""
        self.entries, self._method, self._watcher, self._team = entries, method, watcher, team or Team()
        self.file = RunFile(folder, machine(), libraries(), method) if self._team.rank == 0 else None
        self._isolation = Isolation(method.timeout_s, self._show, as_rank=self._team.size > 1)
        self.total_steps, self._done, self._doing, self._detail = 0, 0, "", ""
        self._round, self._judge = 0, judge
        self.save()

    @property
    def results(self) -> list[CaseResult]:
        return [entry.result for entry in self.entries]

    def save(self, finished: bool = False) -> None:
        if self.file:
            self.file.save(self.results, finished)

    def _show(self, detail: str = "") -> None:
        self._detail = f", {detail}" if detail else self._detail
        if self._team.rank == 0:
            self._watcher(Progress(self._done, max(self.total_steps, self._done), self._doing + self._detail))

    @contextmanager
    def _step(self, verb: str, entries: list[Entry]) -> Iterator[None]:
        """Shows one step of the run, and saves after it.

        A failure goes into the entries' results, and the run goes on.
        """
        self._doing, self._detail = f"{verb} {entries[0].result.backend} on {entries[0].result.reads}", ""
        self._show()
        try:
            yield
        except (JobFailed, Unavailable) as error:
            for entry in entries:
                entry.fail(error)
        self.save()
        self._done += 1

    def prepare(self, group: list[Entry]) -> None:
        with self._step("preparing", group):
            # Every rank asks, since machines need not share a cache. Where they do, one converts.
            job = partial(jobs.prepare, group[0].plan)
            found = self._team.each(lambda: self._isolation.call(job, usable_cores()))
            for entry in group:
                entry.update(
                    **found[0] | {"conversion_reused": all(one["conversion_reused"] for one in found)}
                )

    def _start_verifying(self, group: list[Entry]) -> Job:
        """Starts to verify a group, with its most workers, where sharing out the samples can go wrong."""
        seconds = max(min(1.2, 10 * self._method.seconds), 2 * self._method.seconds)
        work = partial(jobs.check, group[0].plan, self._method.verified_samples, seconds, self._judge)
        return self._isolation.start(work, usable_cores())

    def verify(self, groups: list[list[Entry]]) -> None:
        """Verifies each group.

        Much of a verification runs on one core, so the next starts beside it, given the memory.
        """
        started: dict[int, Job] = {}

        def check(number: int) -> tuple[Json, str | None]:
            job = started.pop(number) if number in started else self._start_verifying(groups[number])
            with closing(job):
                following = groups[number + 1 : number + 2]
                if (
                    following
                    and following[0][0].alive
                    and following[0][0].can_be_stopped
                    and free_memory() > _ROOM_FOR_TWO_BYTES
                ):
                    with suppress(JobFailed):  # it will fail again in its turn
                        started[number + 1] = self._start_verifying(following[0])
                verdict = asdict(job.result())
            images = verdict.pop("first_images")
            return verdict, self.file.save_samples(images) if self.file and images is not None else None

        for number, group in enumerate(groups):
            with self._step("verifying", group):
                if group[0].alive:
                    found, picture = self._team.first(partial(check, number))
                    for entry in group:
                        entry.update(verification=Verification(**found), samples_file=picture)
                    if found["problems"]:
                        raise JobFailed(f"wrong data: {'; '.join(found['problems'])}")

    def time(self, entry: Entry) -> None:
        """Adds one repeat, from a process of its own."""
        with self._step("timing", [entry]):
            if entry.alive:
                result, barrier, cores = entry.result, self._team.barrier(), entry.result.cores or 1
                how: dict[str, Any] = {"step": entry.step, "barrier": barrier}
                what = self._method.seconds, len(result.repeats), entry.counts_labels
                job = (
                    partial(jobs.time_remote, entry.plan, *what, **how)
                    if entry.reads_remotely
                    else partial(jobs.time_repeat, entry.plan.open, *what, cold=result.cache == "cold", **how)
                )
                call = partial(self._isolation.call, job, cores, self._team.local_rank * cores)
                found = self._team.each(lambda: asdict(call()), barrier)
                entry.add(together([Repeat(**one) for one in found]), self._round, len(result.repeats))

    def time_together(self, entries: list[Entry], repeats: int) -> None:
        """Adds that many repeats to each, in rounds. What cannot take turns gets a fresh process for each."""
        blocks = math.ceil(self._method.seconds / _BLOCK_S - 1e-9)
        first = {e: len(e.result.repeats) for e in entries}
        # The baseline is in every speed-up, so its noise counts most.
        block_s = {e: self._method.seconds / blocks * (1 + e.result.is_baseline) for e in entries}
        self._round += any(first.values())
        with closing(Turns(self._isolation, self._show)) as turns:
            for entry in entries:
                with self._step("starting", [entry]):
                    if entry.alive and entry.can_be_stopped:
                        turns.admit(entry, block_s[entry])
            for repeat in range(repeats):
                if repeat and not any(entry in turns for entry in entries):
                    self._isolation.end_host()  # so that repeats share no memory layout
                for entry in in_order_of_round(entries, repeat):
                    if entry not in turns:
                        self.time(entry)
                self._doing, self._detail = f"timing in turns, repeat {repeat + 1} of {repeats}", ""
                for block in range(blocks):
                    # A loader whose bursts outlast a block sits out until the others have caught up.
                    due = [e for e in entries if e.timed_s(first[e] + repeat) < (block + 0.9) * block_s[e]]
                    weighs = block == 0 and repeat in (0, repeats - 1)
                    self._time_round(turns, {entry: first[entry] + repeat for entry in due}, weighs)
                self._done += sum(entry in turns for entry in entries)
                self.save()
            if repeats * blocks >= _LEAST_ROUNDS_TO_REFINE:
                self._refine(turns, [entry for entry in entries if entry in turns], repeats * blocks)

    def _time_round(self, turns: Turns, repeats: Mapping[Entry, int], weighs: bool = False) -> None:
        """Times one round.

        Each entry's block goes into its repeat of that index. With `weighs`, its memory is read too.
        """
        for entry, block in turns.round([entry for entry in repeats if entry in turns]):
            if isinstance(block, Exception):
                entry.fail(block)
            else:
                memory = turns.memory_bytes(entry) if weighs else 0
                entry.add(replace(block, peak_memory_bytes=memory), self._round, repeats[entry])
        self._round += 1

    def _refine(self, turns: Turns, entries: list[Entry], rounds: int) -> None:
        """Times further rounds, for the comparisons that are still open."""
        self._doing = "timing the comparisons that are still open"
        left = _EXTRA_BLOCKS * rounds * len(entries)
        for number in range(2 * rounds):
            chosen = still_open([entry.result for entry in entries])
            if not 0 < len(chosen) <= left:
                return
            left -= len(chosen)
            # The blocks are dealt out over an entry's repeats, from the last backwards.
            repeats = {entries[n]: -1 - number % len(entries[n].result.repeats) for n in chosen}
            self._time_round(turns, repeats)

    def measure_all(self, repeats: int) -> None:
        # A case that one machine cannot run is skipped on all.
        for reasons in self._team.each(lambda: [None if e.alive else e.result.reason for e in self.entries]):
            for entry, reason in zip(self.entries, reasons, strict=True):
                if reason:
                    entry.update(status=Status.SKIPPED, reason=reason)
        alive = [entry for entry in self.entries if entry.alive]
        groups = grouped(alive)
        self.total_steps = 2 * len(groups) + (1 + repeats) * len(alive)
        for group in groups:
            self.prepare(group)
        self.verify(groups)
        self.time_together(alive, repeats)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *exception: Any) -> None:
        self._isolation.close()
        self.save(finished=kind is None)
        if kind is None:
            self._team.leave()
            if self._team.rank == 0:
                self._watcher(Progress(self._done, self._done, "done", finished=True))
