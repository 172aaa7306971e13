"""The steps of a benchmark: convert, verify and time, each in a process of its own and saved at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from benchlib.bench import jobs
from benchlib.bench.entries import Entry
from benchlib.bench.isolation import Isolation, JobFailed
from benchlib.bench.machine import libraries, machine
from benchlib.bench.team import Team, together
from benchlib.errors import Unavailable
from benchlib.limits import usable_cores
from benchlib.progress import Bar
from benchlib.results.records import CaseResult, Json, Method, Repeat, Status, Verification
from benchlib.results.store import RunFile
from benchlib.verification.verify import verify_plan


class Progress(NamedTuple):
    done: int  # steps
    total: int
    text: str
    finished: bool = False


# Is called several times a second. Until the run has finished it may raise, to stop it.
Watcher = Callable[[Progress], None]


@contextmanager
def bar_watcher(shown: bool) -> Iterator[Watcher]:
    layout = "{n_fmt}/{total_fmt} |{bar:16}| {elapsed}<{remaining} {desc}"
    options: dict[str, Any] = {"delay": 0.01, "smoothing": 0, "miniters": 0, "mininterval": 0}
    with Bar("", None, bar_format=layout, **options) if shown else nullcontext() as bar:

        def watch(progress: Progress) -> None:
            done, total, text, _ = progress
            if bar and (bar.done, bar.text) != (done, text):  # drawing while the clock runs would disturb it
                bar.text, bar.total = text, total
                bar.update(done - bar.done)

        yield watch


def grouped(entries: list[Entry]) -> list[list[Entry]]:
    """Those that share a conversion and a verification, with the most workers first."""
    groups: list[list[Entry]] = []
    for entry in sorted(entries, key=lambda entry: -entry.plan.settings.workers):
        group = next((g for g in groups if g[0].loader_key() == entry.loader_key()), None)
        if group is None:
            groups.append(group := [])
        group.append(entry)
    return groups


class Benchmark:
    def __init__(
        self, entries: list[Entry], folder: Path, method: Method, watcher: Watcher, team: Team | None = None
    ) -> None:
        """Only rank 0 writes a file."""
        self.entries, self._method, self._watcher, self._team = entries, method, watcher, team or Team()
        self.file = RunFile(folder, machine(), libraries(), method) if self._team.rank == 0 else None
        self._isolation = Isolation(method.timeout_s, self._show, as_rank=self._team.size > 1)
        self.total_steps, self._done, self._doing, self._detail = 0, 0, "", ""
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
        """A failure goes into the entries' results, and the run goes on."""
        self._doing, self._detail = f"{verb} {entries[0].result.backend} on {entries[0].result.reads}", ""
        self._show()
        try:
            yield
        except (JobFailed, Unavailable) as error:
            for entry in entries:
                entry.update(
                    status=Status.SKIPPED if isinstance(error, Unavailable) else Status.FAILED,
                    reason=str(error),
                )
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

    def verify(self, group: list[Entry]) -> None:
        """With the most workers, where sharing out the samples can go wrong."""
        seconds = max(min(2.0, 10 * self._method.seconds), 2 * self._method.seconds)
        job = partial(verify_plan, group[0].plan, self._method.verified_samples, seconds)

        def check() -> tuple[Json, str | None]:
            verdict = asdict(self._isolation.call(job, usable_cores()))
            images = verdict.pop("first_images")
            return verdict, self.file.save_samples(images) if self.file and images is not None else None

        with self._step("verifying", group):
            if group[0].alive:
                found, picture = self._team.first(check)
                for entry in group:
                    entry.update(verification=Verification(**found), samples_file=picture)
                if found["problems"]:
                    raise JobFailed(f"wrong data: {'; '.join(found['problems'])}")

    def time(self, entry: Entry) -> None:
        """Adds one repeat."""
        with self._step("timing", [entry]):
            if entry.alive:
                plan, result, barrier = entry.plan, entry.result, self._team.barrier()
                own_labels = plan.backend_options.keys() & {"target_transform", "batch_transform"}
                countable, cores = not (plan.settings.drop_last or own_labels or barrier), result.cores or 1
                job = partial(
                    jobs.time_repeat,
                    plan.open,
                    self._method.seconds,
                    len(result.repeats),
                    countable,
                    cold=result.cache == "cold",
                    step=entry.step,
                    barrier=barrier,
                )
                found = self._team.each(
                    lambda: asdict(self._isolation.call(job, cores, self._team.local_rank * cores)), barrier
                )
                entry.update(
                    status=Status.OK,
                    reason="",
                    repeats=(*result.repeats, together([Repeat(**one) for one in found])),
                )

    def time_round(self, entries: list[Entry], number: int) -> None:
        if number:
            self._isolation.close()  # a new interpreter, so that repeats share no memory layout
        # A new order in each round spreads any drift of the machine over all cases.
        for index in np.random.default_rng(number).permutation(len(entries)):
            self.time(entries[index])

    def measure_all(self, repeats: int) -> None:
        # A case that one machine cannot run is skipped on all.
        for reasons in self._team.each(lambda: [None if e.alive else e.result.reason for e in self.entries]):
            for entry, reason in zip(self.entries, reasons, strict=True):
                if reason:
                    entry.update(status=Status.SKIPPED, reason=reason)
        alive = [entry for entry in self.entries if entry.alive]
        groups = grouped(alive)
        self.total_steps = 2 * len(groups) + repeats * len(alive)
        for step in (self.prepare, self.verify):
            for group in groups:
                step(group)
        for number in range(repeats):
            self.time_round(alive, number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *exception: Any) -> None:
        self._isolation.close()
        self.save(finished=kind is None)
        if kind is None:
            self._team.leave()
            if self._team.rank == 0:
                self._watcher(Progress(self._done, self._done, "done", finished=True))
