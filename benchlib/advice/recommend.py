"""`benchlib.recommend`: a search over backends, formats and workers, within a time budget."""

import math
import shutil
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import pandas as pd
from torch.utils.data import DataLoader, Dataset

from benchlib.advice import ranking
from benchlib.advice.advice import Advice
from benchlib.advice.own_loader import OwnLoaderSearch
from benchlib.advice.pasting import Paster
from benchlib.advice.remedies import own_dataloader
from benchlib.base.cache import cache_dir
from benchlib.base.errors import BenchlibError, check_bool, check_choice, check_int, check_positive
from benchlib.base.limits import free_memory
from benchlib.base.signatures import takes_options_of
from benchlib.bench.benchmark import Benchmark
from benchlib.bench.cases import Case, check_one_job, expand, opened
from benchlib.bench.entries import Entry, entries_for
from benchlib.bench.runner import results_folder
from benchlib.bench.training_steps import training_step
from benchlib.bench.watcher import Progress, bar_watcher
from benchlib.data.datasets import is_dataset
from benchlib.data.formats.location import Source, is_plain_source
from benchlib.loading.load import load
from benchlib.loading.ranks import cores_per_rank
from benchlib.results.records import BASELINE, CaseResult, Method, Status
from benchlib.results.table import read_results, table_of
from benchlib.verification.judge import judge_of
from benchlib.verification.verify import FEW_SAMPLES

_FINALISTS = 3
_FILE_OVERHEAD_BYTES = 4096
_FINAL_ROUNDS = 4
_SECONDS = 1.0  # per repeat


class _OutOfTime(Exception):
    pass


class _Search:
    def __init__(self, benchmark: Benchmark, job: ranking.Job, limits: ranking.Limits) -> None:
        self._benchmark, self._job, self._limits = benchmark, job, limits

    def table(self) -> pd.DataFrame:
        results = self._benchmark.results
        return ranking.judged(table_of(results), results, self._job, self._limits)

    def _within_limits(self, entry: Entry) -> bool:
        return entry.alive and not self.table()["over_limit"][self._benchmark.entries.index(entry)]

    def try_each_once(self) -> None:
        """Times one repeat of each option, with all workers.

        The likely winners go first, in case time runs out.

        That is what needs no conversion, with `auto`'s choice first and the baseline last.
        """
        alive = [entry for entry in self._benchmark.entries if entry.alive]
        self._benchmark.total_steps = 3 * len(alive) + (2 + _FINAL_ROUNDS) * _FINALISTS
        for entry in sorted(
            alive,
            key=lambda e: (
                e.result.is_baseline,
                e.converts,
                e.case.backend != "native",
                e.case.backend == BASELINE[0],
            ),
        ):
            self._benchmark.prepare([entry])
            if self._within_limits(entry):
                self._benchmark.verify([[entry]])
            if self._within_limits(entry):
                self._benchmark.time(entry)

    def _with_workers(self, entry: Entry, workers: int) -> Entry:
        options, plan = {**entry.case.options, "workers": workers}, entry.plan.with_settings(workers=workers)
        case = replace(entry.case, options=options, plan=plan)
        earlier = entry.result
        result = replace(
            earlier,
            status=Status.PENDING,
            reason=CaseResult.reason,
            repeats=(),
            options={**earlier.options, "workers": workers},
            settings={**earlier.settings, "workers": workers},
            cores=min(earlier.cores or workers, workers),
        )
        return replace(entry, case=case, result=result)

    def try_fewer_workers(self) -> None:
        """Tries as few workers as should feed the step.

        Else it tries half, which may be as fast or fit in memory.
        """
        table = self.table()
        timed = table[table["status"] == "ok"].sort_values("job_s")
        too_large = timed[timed["over_limit"] == ranking.OVER_MEMORY]
        for index, row in pd.concat(
            [timed[timed["over_limit"] == ""][: 2 * _FINALISTS], too_large]
        ).iterrows():
            workers, entry = int(row["workers"]), self._benchmark.entries[index]
            enough = (
                math.ceil(workers * self._job.images_per_s / row["images_per_s"])
                if row["fed"]
                else workers // 2
            )
            while 0 < enough < workers:
                self._benchmark.entries.append(fewer := self._with_workers(entry, enough))
                self._benchmark.time(fewer)
                found = self.table().loc[len(self._benchmark.entries) - 1]
                if found["over_limit"]:
                    enough //= 2
                else:
                    enough = enough + max(1, enough // 4) if row["fed"] and not found["fed"] else 0

    def decide(self) -> None:
        for _ in range(2):  # again, since a lucky first repeat fades, and others may take its place
            leaders = ranking.in_order_of_merit(self.table())[:_FINALISTS]
            if leaders.empty or leaders["repeats"].iloc[0] > _FINAL_ROUNDS:
                return
            self._benchmark.time_together(
                [self._benchmark.entries[index] for index in leaders.index], _FINAL_ROUNDS
            )


def _page_cache_warning(row: pd.Series, job: ranking.Job, cold: bool) -> list[str]:
    whole, free = row["bytes_per_image"] * job.samples, free_memory()
    if cold or whole <= free or row.get("requests_per_image", 0) > 0:
        return []
    return [
        f"What was measured fits in the page cache, but the whole set ({whole / 1e9:,.1f} GB in this format) "
        f"will not ({free / 1e9:,.1f} GB are free). To keep this speed the disk must deliver "
        f"{row['bytes_per_image'] * min(row['images_per_s'], job.images_per_s) / 1e6:,.0f} MB/s. "
        "Check with cache='cold'."
    ]


def _kept_on_disk(cases: list[Case]) -> list[Case]:
    """Returns cases of `native` that keep what they fetch, for a URL that fits on local disk."""
    found = []
    for case in cases:
        if (
            case.plan
            and case.dataset.remote
            and case.backend == "native"
            and not case.plan.storage(case.plan.source())
        ):
            size = (case.dataset.disk_bytes or 0) + _FILE_OVERHEAD_BYTES * (case.dataset.samples or 0)
            gb = math.ceil(size / 1e8) / 10
            if 1e9 * gb < shutil.disk_usage(cache_dir("remote")).free:
                options, plan = {**case.options, "disk_cache_gb": gb}, replace(case.plan, disk_cache_gb=gb)
                found.append(replace(case, options=options, plan=plan))
    return found


def _warned(advice: Advice) -> Advice:
    for caution in advice.warnings:
        warnings.warn(caution, stacklevel=3)
    return advice


@takes_options_of(load)
def recommend(
    source: Source | Dataset | DataLoader,
    *,
    step_s: float | None = None,
    epochs: int = 90,
    budget_s: float = 180.0,
    max_disk_gb: float | None = None,
    max_memory_gb: float | None = None,
    max_pixel_error: float | None = None,
    sample: int = 2000,
    judge: Callable[..., Any] | str | None = None,
    backend: str | list[str] = "usual",
    cache: str = "warm",
    results_dir: Source | None = None,
    progress: bool = True,
    **options: Any,
) -> Advice:
    """Finds the cheapest loader that keeps your training step fed, or else the fastest, and gives its code.

    It picks a lossy copy only where the originals cannot feed the step. docs/choosing.md gives the rules.

    Args:
        source: Whatever `load` takes, or your own DataLoader, whose settings are then tuned too.
        step_s: The seconds that your training step takes for a batch. Without it, the fastest loader wins.
        epochs: The length of the job, over which a conversion has to pay.
        budget_s: The search stops after about this long.
        max_disk_gb: The most that a copy may take.
        max_memory_gb: The most that the loader may take.
        max_pixel_error: The most that evaluation images may differ from torchvision's, out of 255.
        sample: Only this many images are converted and timed.
        judge: A classifier, or a timm model's name, that says what a lossy copy costs.
        backend: The backends to try, as in `run`.
        cache: warm, or cold to empty the page cache before each timed epoch.
        results_dir: Where the results go. By default results/local.
        progress: Shows a progress bar.
        workers: By default this is searched too.
        copy: False, the default here, lets a backend overwrite a batch once you ask for the next.
    """
    began, budget_s = time.monotonic(), check_positive("budget_s", budget_s)
    check_bool("progress", progress)
    check_choice("cache", cache, ("warm", "cold"))
    limits = ranking.Limits(max_disk_gb, max_memory_gb, max_pixel_error)
    epochs, sample = check_int("epochs", epochs, 1), check_int("sample", sample, 1)
    step_s = None if step_s is None else check_positive("step_s", step_s)
    method = Method(1 + _FINAL_ROUNDS, min(_SECONDS, budget_s / 100), max(budget_s, 120.0), FEW_SAMPLES)
    asked = (
        {"backend": backend}
        if backend not in ("usual", "all")
        else {"cache": cache}
        if cache != "warm"
        else {}
    )
    if (own := own_dataloader(source, options | asked)) is not None:
        with bar_watcher(progress) as show:
            fixed = bool(options.keys() & {"workers", "num_workers"})
            given = limits, judge_of(judge), fixed
            tuning = OwnLoaderSearch(own, training_step(step_s), method, budget_s, show, *given)
            return _warned(tuning.advice(epochs, results_folder(results_dir)))
    if not is_plain_source(source) and not is_dataset(source):
        raise BenchlibError(
            f"A {type(source).__name__} cannot be made again with other settings. Give its Dataset."
        )
    # A training step is done with a batch before it asks for the next, and FFCV is faster for knowing that.
    cases = expand(
        cast(Source, source), backend, {"workers": cores_per_rank(), "copy": False, **options}, baseline=False
    )
    check_one_job(cases)
    cases = opened(cases, sample)
    if "disk_cache_gb" not in options:
        cases += _kept_on_disk(cases)
    samples = next(case.dataset.samples for case in cases if case.dataset.samples)
    batch_size = next(case.plan.settings.batch_size for case in cases if case.plan)
    job = ranking.Job(samples, epochs, math.inf if step_s is None else batch_size / step_s)

    with bar_watcher(progress) as show:

        def watch(progress: Progress) -> None:
            answered = any(entry.result.status is Status.OK for entry in entries)
            if not progress.finished and answered and time.monotonic() > deadline:
                raise _OutOfTime
            show(progress)

        entries = entries_for(cases, caches=[cache])
        with Benchmark(
            entries, results_folder(results_dir), method, watch, judge=judge_of(judge)
        ) as benchmark:
            search = _Search(benchmark, job, limits)
            # Each phase has until its share of the budget is gone.
            phases = {search.try_each_once: 0.75, search.try_fewer_workers: 0.85, search.decide: 1.0}
            if "workers" in options:
                del phases[search.try_fewer_workers]
            for phase, share in phases.items():
                deadline = began + share * budget_s
                with suppress(_OutOfTime):
                    phase()

    assert benchmark.file is not None
    table = ranking.judged(read_results(benchmark.file.path), benchmark.results, job, limits)
    ranked = ranking.in_order_of_merit(table)
    if ranked.empty:
        raise BenchlibError("No loader ran within the limits.\n" + "\n".join(ranking.why_not(table)))
    pick, entry = ranked.iloc[0], entries[ranked.index[0]]
    cautions = _page_cache_warning(pick, job, cache == "cold") + ranking.cautions(table, benchmark.results)
    arguments = {"backend": entry.case.backend, **entry.case.options}
    arguments |= {name: options[name] for name in ("root", "storage_options") if options.get(name)}
    code = Paster(source).call("benchlib.load", source, arguments)
    if not entry.plan.settings.copy:
        code += "\n# With copy=False, clone a batch that you keep after asking for the next."
    ties = ranking.ties(ranked)
    ordered = pd.concat([ranked, table.drop(ranked.index)])
    ordered.attrs = table.attrs
    opener = partial(load, source=cast(Source, source), **arguments)
    return _warned(Advice(ordered, ranking.why(ranked, job, ties), code, ties, tuple(cautions), opener))
