"""The steps of a benchmark: convert, verify and time, each in a process of its own and saved at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from benchlib.bench import jobs
from benchlib.bench.entries import Entry
from benchlib.bench.isolation import Isolation, JobFailed
from benchlib.bench.machine import libraries, machine
from benchlib.bench.team import Team, together
from benchlib.errors import Unavailable
from benchlib.limits import usable_cores
from benchlib.progress import Bar
from benchlib.results.store import RunFile

# Is told the steps done, their total and what is going on, several times a second. It may raise, to stop.
Watcher = Callable[[int, int, str], None]


@contextmanager
def bar_watcher(shown: bool) -> Iterator[Watcher]:
    layout = "{n_fmt}/{total_fmt} |{bar:16}| {elapsed}<{remaining} {desc}"
    options: dict[str, Any] = {"delay": 0.01, "smoothing": 0, "miniters": 0, "mininterval": 0}
    with Bar("", None, bar_format=layout, **options) if shown else nullcontext() as bar:

        def watch(done: int, total: int, text: str) -> None:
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
        self,
        entries: list[Entry],
        folder: Path,
        method: dict[str, Any],
        watcher: Watcher,
        team: Team | None = None,
    ) -> None:
        """`method` holds `seconds`, `timeout_s` and `verified_samples`. Only rank 0 writes a file."""
        self.entries, self._seconds, self._watcher, self._team = (
            entries,
            method["seconds"],
            watcher,
            team or Team(),
        )
        self._verified = method["verified_samples"]
        self._records = [entry.record for entry in entries]
        self.file = (
            RunFile(folder, machine(), libraries(), method, self._records) if self._team.rank == 0 else None
        )
        self._isolation = Isolation(method["timeout_s"], self._show, as_rank=self._team.size > 1)
        self.total_steps, self._done, self._doing, self._detail = 0, 0, "", ""

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self._records.append(entry.record)

    def save(self, finished: bool = False) -> None:
        if self.file:
            self.file.save(finished)

    def _show(self, text: str = "") -> None:
        if text.startswith(("Converting", "Checking", "Waiting")):
            self._detail = f", {text}"
        if self._team.rank == 0:
            self._watcher(self._done, max(self.total_steps, self._done), self._doing + self._detail)

    def _step(self, verb: str, entries: list[Entry], work: Callable[[], None]) -> None:
        """A failure goes into the entries' records, and the run goes on."""
        record = entries[0].record
        self._doing, self._detail = f"{verb} {record['backend']} on {record['reads']}", ""
        self._show()
        try:
            if entries[0].alive:
                work()
        except (JobFailed, Unavailable) as error:
            status = "skipped" if isinstance(error, Unavailable) else "failed"
            for entry in entries:
                entry.record.update(status=status, reason=str(error))
        self.save()
        self._done += 1

    def prepare(self, group: list[Entry]) -> None:
        def work() -> None:
            # Every rank asks, since machines need not share a cache. Where they do, one converts.
            job = partial(jobs.prepare, group[0].plan)
            found = self._team.each(lambda: self._isolation.call(job, usable_cores()))
            reused = all(one["conversion_reused"] for one in found)
            for entry in group:
                entry.record.update(found[0], conversion_reused=reused)

        self._step("preparing", group, work)

    def verify(self, group: list[Entry]) -> None:
        def check() -> dict[str, Any]:
            # With the most workers, where sharing out the samples can go wrong.
            job = partial(
                jobs.check,
                group[0].plan,
                self._verified,
                max(min(2.0, 10 * self._seconds), 2 * self._seconds),
            )
            verdict = asdict(self._isolation.call(job, usable_cores()))
            images = verdict.pop("first_images")
            picture = self.file.save_samples(images) if self.file and images is not None else None
            return {"verification": verdict, "samples_file": picture}

        def work() -> None:
            found = self._team.first(check)
            for entry in group:
                entry.record.update(found)
            if problems := found["verification"]["problems"]:
                raise JobFailed(f"wrong data: {'; '.join(problems)}")

        self._step("verifying", group, work)

    def time(self, entry: Entry) -> None:
        """Adds one repeat."""

        def work() -> None:
            plan, record, barrier = entry.plan, entry.record, self._team.barrier()
            own_labels = plan.backend_options.keys() & {"target_transform", "batch_transform"}
            countable = not (plan.settings.drop_last or own_labels or barrier)
            options: dict[str, Any] = {
                "cold": record["cache"] == "cold",
                "step": entry.step,
                "barrier": barrier,
            }
            job = partial(
                jobs.time_repeat, plan.open, self._seconds, len(record["repeats"]), countable, **options
            )
            call = partial(
                self._isolation.call, job, record["cores"], self._team.local_rank * record["cores"]
            )
            record["repeats"].append(together(self._team.each(call, barrier)))
            record.update(status="ok", reason="")

        self._step("timing", [entry], work)

    def time_round(self, entries: list[Entry], number: int) -> None:
        if number:
            self._isolation.close()  # a new interpreter, so that repeats share no memory layout
        # A new order in each round spreads any drift of the machine over all cases.
        for index in np.random.default_rng(number).permutation(len(entries)):
            self.time(entries[index])

    def measure_all(self, repeats: int) -> None:
        # A case that one machine cannot run is skipped on all.
        for reasons in self._team.each(
            lambda: [None if e.alive else e.record["reason"] for e in self.entries]
        ):
            for entry, reason in zip(self.entries, reasons, strict=True):
                entry.record["reason"] = reason or entry.record["reason"]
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
            self._doing, self._detail, self.total_steps = "done", "", self._done
            self._show()
