"""`benchlib.diagnose`."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import pandas as pd

from benchlib.advice.diagnosis import Diagnosis
from benchlib.advice.stages import stages_of, stages_of_plan
from benchlib.bench.cases import check_one_job
from benchlib.bench.isolation import Isolation, JobFailed
from benchlib.bench.measure import measure
from benchlib.bench.runner import Request
from benchlib.bench.training_steps import training_step
from benchlib.bench.watcher import bar_watcher
from benchlib.errors import BenchlibError
from benchlib.formats.source import Source
from benchlib.results.summary import not_timed
from benchlib.results.table import cases_of

_OF_THE_RUN = ("backend", "baseline", "cores", "timeout_s", "results_dir", "cache", "ranks", "judge")


def _of_loader(loader: Iterable[Any], step: Any, options: dict[str, Any]) -> Diagnosis:
    if hasattr(loader, "__next__"):
        raise BenchlibError(
            "An iterator runs out, and a diagnosis takes several passes. Give the loader itself."
        )
    if extra := options.keys() - {"repeats", "seconds", "name"}:
        raise BenchlibError(
            f"{min(extra)}= is for a source, and a loader is measured as it is. Leave it out."
        )
    free, fed = (measure(loader, step=one, **options) for one in (None, step))
    return Diagnosis(free, fed, [stages_of(loader)], samples=None)


def diagnose(
    source: Source | Iterable[Any] = "demo",
    *,
    step: Any = "mlperf-h100",
    sample: int = 2000,
    repeats: int = 3,
    seconds: float = 1.0,
    **options: Any,
) -> Diagnosis:
    """Is loading the bottleneck, where does its time go, what would a disk need, and does converting pay?

    `source` is one that `load` takes, with `options` as for `run`, or a loader of your own. `step` is seconds
    per batch, "mlperf-h100" or "mlperf-a100" (all three emulated by sleeping), the name of a torchvision
    model to train, or your own function of a batch. A source is measured on at most `sample` images.
    """
    step = training_step(step)
    if step is None:
        raise BenchlibError(
            "step=None is not valid. Give seconds per batch, a preset, a model or a function."
        )
    if not isinstance(source, str | os.PathLike):
        return _of_loader(source, step, {"repeats": repeats, "seconds": seconds, **options})
    if isinstance(options.get("cache"), list | tuple):
        raise BenchlibError("A diagnosis takes one value for cache. Give 'warm' or 'cold'.")
    shown = options.pop("progress", True)
    how: dict[str, Any] = {"baseline": True} | {
        name: options.pop(name) for name in _OF_THE_RUN if name in options
    }
    request = Request(
        source,
        repeats=repeats,
        seconds=seconds,
        step=[None, step],
        sample=sample,
        few_checks=True,
        options=options,
        **how,
    )
    check_one_job(cases := request.cases)
    with bar_watcher(shown) as watcher:
        table = request.measure(watcher)
    free, fed = table[0::2].reset_index(drop=True), table[1::2].reset_index(drop=True)
    if not ((free["status"] == "ok") & (fed["status"] == "ok")).any():
        raise BenchlibError("Nothing that was asked for could run.\n" + "\n".join(not_timed(table)))

    whole, stages = next(case.dataset.samples for case in cases if case.plan), list[dict[str, float]]()
    with Isolation(request.timeout_s) as isolation:
        for case, status in zip(cases, free["status"], strict=True):
            stages.append({})
            if case.plan and status == "ok":
                with suppress(JobFailed):  # then it is left out of that one plot
                    stages[-1] = isolation.call(partial(stages_of_plan, case.plan), 1)
    measured = pd.Series([case.samples for case in cases_of(table)[::2]], dtype=float)
    for column in ("convert_s", "disk_bytes"):
        free[column] *= whole / measured
    return Diagnosis(free, fed, stages, whole)
