"""`benchlib.run`: convert, verify and time every case, and store the results as they come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchlib.data.samples import Samples
from benchlib.errors import BenchlibError, Unavailable, check_bool, check_int, check_positive
from benchlib.formats.source import Source, as_path
from benchlib.formats.storage import describe
from benchlib.loaders.plan import Plan
from benchlib.measurement import jobs
from benchlib.measurement.cases import Case, expand, plain
from benchlib.measurement.isolation import Isolation, JobFailed
from benchlib.measurement.machine import libraries, machine
from benchlib.progress import Bar
from benchlib.report.store import RunFile, default_folder
from benchlib.report.table import read_results
from benchlib.system import usable_cores

_NOT_REACHED = "the run ended before this case was timed"


def describe_dataset(name: str, samples: Samples) -> dict[str, Any]:
    try:
        fingerprint = samples.fingerprint()
    except BenchlibError:  # each case will name the bad file
        fingerprint = None
    samples.close()
    return {
        "name": name,
        "fingerprint": fingerprint,
        "samples": len(samples),
        "classes": len(samples.classes),
        "disk_bytes": samples.disk_bytes,
    }


@dataclass
class _Entry:
    """A case that can run, and its part of the results file."""

    plan: Plan
    record: dict[str, Any]

    @property
    def alive(self) -> bool:
        return self.record["status"] == "ok" or self.record["reason"] == _NOT_REACHED

    def loader_key(self) -> Plan:
        """Cases that differ only in workers read the same data, and are verified once."""
        return self.plan.with_settings(workers=0)


def _records(source: Source, cases: list[Case], cores: int | None) -> Iterator[tuple[Case, dict[str, Any]]]:
    opened: dict[str, tuple[Samples, dict[str, Any]]] = {}
    for case in cases:
        record: dict[str, Any] = {
            "backend": case.backend,
            "options": {name: plain(value) for name, value in case.options.items()},
            "status": "skipped",
            "reason": case.conflict or _NOT_REACHED,
            "repeats": [],
        }
        if plan := case.plan:
            key = repr((plan.settings.split, plan.source_options))
            if key not in opened:
                samples = plan.source()
                opened[key] = (
                    samples,
                    describe_dataset("demo" if source == "demo" else plan.path.name, samples),
                )
            samples, record["dataset"] = opened[key]
            storage = plan.storage(samples)
            record["reads"] = describe(storage.size, storage.encoding) if storage else samples.reads
            record["settings"] = asdict(plan.settings)
            record["cores"] = min(cores or max(1, plan.settings.workers), usable_cores())
            try:
                plan.check_available()
            except Unavailable as error:
                record["reason"] = str(error)
        yield case, record


class _Run:
    def __init__(
        self,
        file: RunFile,
        entries: list[_Entry],
        repeats: int,
        seconds: float,
        timeout_s: float,
        quiet: bool,
    ) -> None:
        self._file, self._entries, self._repeats, self._seconds = file, entries, repeats, seconds
        self._groups: list[list[_Entry]] = []
        for entry in sorted(entries, key=lambda entry: -entry.plan.settings.workers):
            group = next((g for g in self._groups if g[0].loader_key() == entry.loader_key()), None)
            if group is None:
                self._groups.append(group := [])
            group.append(entry)
        steps = 2 * len(self._groups) + repeats * len(entries)
        layout = "{n_fmt}/{total_fmt} |{bar:16}| {elapsed}<{remaining} {desc}{postfix}"
        self._bar = Bar("", steps, bar_format=layout, delay=0, smoothing=0, mininterval=0, disable=quiet)
        self._isolation = Isolation(timeout_s, self._show)

    def _show(self, text: str) -> None:
        if text.startswith(
            ("Converting", "Checking", "Waiting")
        ):  # drawing while the clock runs would disturb it
            self._bar.set_postfix_str(text)

    @contextmanager
    def _step(self, verb: str, entries: list[_Entry]) -> Iterator[None]:
        """A failure goes into the entries' records, and the run goes on."""
        record = entries[0].record
        self._bar.set_postfix_str("", refresh=False)
        self._bar.set_description_str(f"{verb} {record['backend']} on {record['reads']}")
        try:
            yield
        except (JobFailed, Unavailable) as error:
            for entry in entries:
                entry.record.update(
                    status="skipped" if isinstance(error, Unavailable) else "failed", reason=str(error)
                )
        self._file.save()
        self._bar.update()

    def _each(self, verb: str, groups: list[list[_Entry]], work: Callable[[list[_Entry]], None]) -> None:
        for group in groups:
            with self._step(verb, group):
                if group[0].alive:
                    work(group)

    def _prepare(self, group: list[_Entry]) -> None:
        found = self._isolation.call(partial(jobs.prepare, group[0].plan), usable_cores())
        for entry in group:
            entry.record.update(found)

    def _verify(self, group: list[_Entry]) -> None:
        # With the most workers, where sharing out the samples can go wrong.
        verdict = self._isolation.call(
            partial(jobs.check, group[0].plan, max(2.0, 2 * self._seconds)), usable_cores()
        )
        stored = asdict(verdict)
        images = stored.pop("first_images")
        picture = None if images is None else self._file.save_samples(images)
        for entry in group:
            entry.record.update(verification=stored, samples_file=picture)
        if not verdict:
            raise JobFailed(f"wrong data: {'; '.join(verdict.problems)}")

    def _time(self, group: list[_Entry]) -> None:
        (entry,) = group
        countable = not entry.plan.settings.drop_last and "target_transform" not in entry.plan.backend_options
        job = partial(
            jobs.time_repeat, entry.plan.open, self._seconds, len(entry.record["repeats"]), countable
        )
        entry.record["repeats"].append(self._isolation.call(job, entry.record["cores"]))
        entry.record.update(status="ok", reason="")

    def execute(self) -> None:
        with self._bar, self._isolation:
            self._each("preparing", self._groups, self._prepare)
            self._each("verifying", self._groups, self._verify)
            for number in range(self._repeats):
                if number:
                    self._isolation.close()  # a new interpreter, so that repeats share no memory layout
                # A new order in each round spreads any drift of the machine over all cases.
                order = np.random.default_rng(number).permutation(len(self._entries))
                self._each("timing", [[self._entries[index]] for index in order], self._time)
            self._bar.set_description_str("done", refresh=False)


def run(
    source: Source = "demo",
    *,
    backend: str | list[str] = "all",
    repeats: int = 3,
    seconds: float = 2.0,
    baseline: bool = False,
    cores: int | None = None,
    timeout_s: float = 120.0,
    results_dir: Source | None = None,
    progress: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """Measures every combination of `backend` and `options`, and returns one row per case.

    `options` are those of `load`, each a value or a list; one that a backend lacks is left out for it. Each
    case is verified, then timed `repeats` times for about `seconds`, each time in a fresh process that is
    confined to `cores` cores (default: one per worker). A step that makes no progress for `timeout_s` fails
    its case. `baseline` adds textbook PyTorch, which speed-ups refer to. Results are saved under
    `results_dir` after every step; `table.attrs["path"]` names the file.
    """
    repeats, seconds = check_int("repeats", repeats, 1), check_positive("seconds", seconds)
    timeout_s, cores = (
        check_positive("timeout_s", timeout_s),
        cores if cores is None else check_int("cores", cores, 1),
    )
    check_bool("baseline", baseline)
    check_bool("progress", progress)
    folder = default_folder() if results_dir is None else as_path("results_dir", results_dir)
    described = list(_records(source, expand(source, backend, options, baseline=baseline), cores))

    method = {"repeats": repeats, "seconds": seconds, "timeout_s": timeout_s}
    file = RunFile(folder, machine(), libraries(), method, [record for _, record in described])
    entries = [_Entry(case.plan, record) for case, record in described if case.plan]
    try:
        _Run(
            file, [entry for entry in entries if entry.alive], repeats, seconds, timeout_s, not progress
        ).execute()
    except KeyboardInterrupt:
        file.save()
        print(
            f"\nInterrupted. What was done is kept: benchlib.read_results({str(file.path)!r})",
            file=sys.stderr,
        )
        raise
    file.save(finished=True)
    return read_results(file.path)
