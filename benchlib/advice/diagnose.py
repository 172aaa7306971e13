"""`benchlib.diagnose`."""

from collections.abc import Iterable, Sized
from contextlib import suppress
from functools import partial
from typing import Any, cast

import pandas as pd
from torch.utils.data import Dataset

from benchlib.advice.diagnosis import Diagnosis
from benchlib.advice.own_loader import OwnLoaderSearch
from benchlib.advice.remedies import has_samples, own_dataloader
from benchlib.advice.stages import stages_of, stages_of_plan
from benchlib.base.errors import BenchlibError, check_int, check_positive
from benchlib.base.signatures import takes_options_of
from benchlib.bench.cases import check_one_job
from benchlib.bench.isolation import Isolation, JobFailed
from benchlib.bench.measure import measure
from benchlib.bench.runner import Request, run
from benchlib.bench.training_steps import TrainingStep, training_step
from benchlib.bench.watcher import bar_watcher
from benchlib.data.formats.location import Source, is_plain_source
from benchlib.results.records import Method
from benchlib.results.rows import cases_of
from benchlib.results.summary import not_timed
from benchlib.verification.verify import FEW_SAMPLES

_BUDGET = 100  # times `seconds`, for remedies
_OF_THE_RUN = ("backend", "baseline", "cores", "timeout_s", "results_dir", "cache", "ranks", "judge")


def _of_loader(loader: Iterable[Any], step: TrainingStep, method: Method, name: str | None) -> Diagnosis:
    if hasattr(loader, "__next__"):
        raise BenchlibError(
            "An iterator runs out, and a diagnosis takes several passes. Give the loader itself."
        )
    free, fed = (
        measure(loader, step=one, repeats=method.repeats, seconds=method.seconds, name=name)
        for one in (None, step)
    )
    dataset = getattr(loader, "dataset", None)
    return Diagnosis(free, fed, [stages_of(loader)], len(dataset) if isinstance(dataset, Sized) else None)


@takes_options_of(run)
def diagnose(
    source: Source | Dataset | Iterable[Any] = "demo",
    *,
    step: Any = "mlperf-h100",
    sample: int = 2000,
    repeats: int = 3,
    seconds: float = 1.0,
    budget_s: float | None = None,
    **options: Any,
) -> Diagnosis:
    """Says whether a training step waits for data, where the loader's time goes, and whether converting pays.

    Where your own DataLoader keeps the step waiting, remedies are tried, and `advice` has the best.

    Args:
        source: Whatever `load` takes, or a loader of your own.
        step: Seconds per batch, mlperf-h100 or mlperf-a100 (all three are emulated by sleeping), the name of
            a torchvision model to train, or your own function of a batch.
        sample: A source is measured on at most this many images.
        repeats: How often each loader is timed.
        seconds: For how long, each time.
        budget_s: About how long to try remedies for your own DataLoader. By default 100 times `seconds`.
        baseline: Also times a plain PyTorch DataLoader. By default true.
    """
    step = training_step(step)
    if step is None:
        raise BenchlibError(
            "step=None is not valid. Give seconds per batch, a preset, a model or a function."
        )
    shown, is_path = options.pop("progress", True), is_plain_source(source)
    name = None if is_path else options.pop("name", None)
    own = own_dataloader(source, options)
    if budget_s is not None and check_positive("budget_s", budget_s) and own is None:
        raise BenchlibError("budget_s is for the remedies of your own DataLoader or Dataset. Leave it out.")
    if own is not None or not (is_path or has_samples(source, options)):
        method = Method(check_int("repeats", repeats, 1), check_positive("seconds", seconds), 0, FEW_SAMPLES)
        found = _of_loader(cast(Iterable[Any], source) if own is None else own, step, method, name)
        if own is not None and found.is_bottleneck:
            budget_s = budget_s or _BUDGET * seconds
            with bar_watcher(shown) as watcher:
                found.advice = OwnLoaderSearch(own, step, method, budget_s, watcher).advice()
        return found
    if isinstance(options.get("cache"), list | tuple):
        raise BenchlibError("A diagnosis takes one value for cache. Give 'warm' or 'cold'.")

    how: dict[str, Any] = {"baseline": True} | {
        name: options.pop(name) for name in _OF_THE_RUN if name in options
    }
    request = Request(
        cast(Source, source),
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
