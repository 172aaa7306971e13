"""`benchlib.run`: convert, verify and time every case, and store the results as they come."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from benchlib.base.errors import BenchlibError, check_bool, check_choice, check_int, check_positive
from benchlib.base.signatures import takes_options_of
from benchlib.bench.benchmark import Benchmark
from benchlib.bench.cases import Case, as_list, backend_asked_alone, expand, opened
from benchlib.bench.entries import entries_for
from benchlib.bench.launch import launch
from benchlib.bench.team import Ranks, Team
from benchlib.bench.training_steps import training_step
from benchlib.bench.watcher import Watcher, bar_watcher
from benchlib.data.formats.location import Source, as_path
from benchlib.loading.load import load
from benchlib.results.records import Method
from benchlib.results.store import default_folder
from benchlib.results.summary import not_timed
from benchlib.results.table import read_results, table_of
from benchlib.verification.judge import judge_of
from benchlib.verification.verify import FEW_SAMPLES, SAMPLES

_SAMPLES_OF_QUICK_RUN = 130  # that are verified: two usual batches and a short one


def results_folder(results_dir: Source | None) -> Path:
    return default_folder() if results_dir is None else as_path("results_dir", results_dir)


@dataclass(frozen=True)
class Request:
    """The arguments of `run`."""

    source: Source
    backend: str | list[str] = "usual"
    repeats: int = 3
    seconds: float = 2.0
    baseline: bool = False
    cores: int | None = None
    timeout_s: float = 120.0
    results_dir: Source | None = None
    cache: str | list[str] = "warm"
    step: Any = None
    ranks: int | str = 1
    options: Mapping[str, Any] = field(default_factory=dict)
    sample: int | None = None
    judge: Any = None
    few_checks: bool = False  # where time is short
    saved: list[Path] = field(default_factory=list)  # gets the results file, for a caller that stops the run

    @cached_property
    def cases(self) -> list[Case]:
        return opened(expand(self.source, self.backend, self.options, baseline=self.baseline), self.sample)

    def measure(self, watcher: Watcher) -> pd.DataFrame:
        repeats, seconds = check_int("repeats", self.repeats, 1), check_positive("seconds", self.seconds)
        verified = SAMPLES if seconds >= 1 else _SAMPLES_OF_QUICK_RUN
        if self.few_checks or seconds < 0.1:
            verified = FEW_SAMPLES
        method = Method(repeats, seconds, check_positive("timeout_s", self.timeout_s), verified)
        cores = None if self.cores is None else check_int("cores", self.cores, 1)
        check_bool("baseline", self.baseline)
        for cache in (caches := as_list("cache", self.cache)):
            check_choice("cache", cache, ("warm", "cold"))
        steps = [training_step(step) for step in as_list("step", self.step)]
        folder = results_folder(self.results_dir)
        cases, judge = self.cases, judge_of(self.judge)
        if self.ranks != "torchrun" and (count := check_int("ranks", self.ranks, 1)) > 1:
            each = replace(self, ranks="torchrun", results_dir=folder, judge=judge)
            return read_results(launch(lambda told: each.measure(told).attrs.get("path"), count, watcher))

        team = Ranks() if self.ranks == "torchrun" else Team()
        entries = entries_for(cases, cores=cores, caches=caches, steps=steps, ranks=team.size)
        benchmark = Benchmark(entries, folder, method, watcher, team, judge)
        if benchmark.file:
            self.saved.append(benchmark.file.path)
        try:
            with benchmark:
                benchmark.measure_all(self.repeats)
        except KeyboardInterrupt:
            if benchmark.file:
                kept = f"benchlib.read_results({str(benchmark.file.path)!r})"
                print(f"\nInterrupted. What was done is kept: {kept}", file=sys.stderr)
            raise
        return read_results(benchmark.file.path) if benchmark.file else table_of(benchmark.results)


@takes_options_of(load)
def run(
    source: Source = "demo",
    *,
    backend: str | list[str] = "usual",
    repeats: int = 3,
    seconds: float = 2.0,
    baseline: bool = False,
    cores: int | None = None,
    timeout_s: float = 120.0,
    results_dir: Source | None = None,
    progress: bool = True,
    cache: str | list[str] = "warm",
    step: Any = None,
    ranks: int | Literal["torchrun"] = 1,
    sample: int | None = None,
    judge: Callable[..., Any] | str | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Verifies and times every combination of `backend` and the options, and returns a row for each case.

    Each option of `load` takes a value or a list. One that a backend lacks is left out for it. Results are
    saved after every step, and `table.attrs["path"]` names the file.

    Args:
        source: Whatever `load` takes.
        backend: A name or a list. usual is native, pytorch, hdf5, ffcv and dali. all adds the others.
        repeats: How often each case is timed.
        seconds: For how long, each time.
        baseline: Also times a plain PyTorch DataLoader, which speed-ups refer to.
        cores: The cores that each case may use. By default one for each worker.
        timeout_s: A case that makes no progress for this long has failed.
        results_dir: Where the results go. By default results/local.
        progress: Shows a progress bar.
        cache: warm, or cold to empty the page cache before each timed epoch.
        step: A training step to feed, as in `diagnose`.
        ranks: How many processes load together, or "torchrun" in a program that torchrun started.
        sample: Of a larger source, only this many images are converted and timed.
        judge: A classifier, or a timm model's name, that says what a lossy copy costs.
    """
    check_bool("progress", progress)
    request = Request(
        source,
        backend,
        repeats,
        seconds,
        baseline,
        cores,
        timeout_s,
        results_dir,
        cache,
        step,
        ranks,
        options,
        sample,
        judge,
    )
    with bar_watcher(progress) as watcher:
        return request.measure(watcher)


def check_something_ran(table: pd.DataFrame, arguments: Mapping[str, Any]) -> None:
    """Raises if no case was timed, or none of a backend that was asked for alone."""
    alone = backend_asked_alone(arguments)
    asked = table[table["backend"] == alone] if alone else table
    if not (asked["status"] == "ok").any():
        raise BenchlibError("Nothing that was asked for could run.\n" + "\n".join(not_timed(asked)))
