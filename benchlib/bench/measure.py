"""`benchlib.measure`."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from benchlib.base.errors import BenchlibError, check_int, check_positive
from benchlib.bench.clock import time_batches
from benchlib.bench.counting import counted
from benchlib.bench.resources import Resources
from benchlib.bench.training_steps import TrainingStep, training_step
from benchlib.loading.workers.portable import check_can_start
from benchlib.results.records import CaseResult, Repeat, Status
from benchlib.results.table import table_of


def time_loader(loader: Iterable[Any], seconds: float, step: TrainingStep | None) -> Repeat:
    check_can_start(getattr(loader, "loader", loader))  # also inside `prefetch`
    workers = getattr(loader, "num_workers", None) or 0
    return time_batches(
        counted(loader),
        Resources(),
        seconds=seconds,
        ahead=getattr(loader, "batches_ahead", workers * (getattr(loader, "prefetch_factor", None) or 2)),
        cycle=getattr(loader, "batches_per_cycle", max(1, workers)),
        step=step,
    )


def measure(
    loader: Iterable[Any],
    *,
    repeats: int = 3,
    seconds: float = 2.0,
    name: str | None = None,
    step: Any = None,
) -> pd.DataFrame:
    """Times a loader of your own, in this process, and returns one row with the columns of `run`.

    Args:
        loader: Any iterable of batches. An iterator, which cannot start again, is timed once.
        repeats: How often it is timed.
        seconds: For how long, each time.
        name: What the table calls it.
        step: A training step to feed, as in `diagnose`.
    """
    repeats, seconds = check_int("repeats", repeats, 1), check_positive("seconds", seconds)
    if not isinstance(loader, Iterable) or isinstance(loader, str):
        raise BenchlibError(
            f"Cannot measure a {type(loader).__name__}. Give a loader, or use benchlib.run for a source."
        )
    given = getattr(loader, "settings", None)
    workers = getattr(given, "workers", getattr(loader, "num_workers", None))
    batch_size = getattr(given or loader, "batch_size", None)
    timings, step = [], training_step(step)
    for _ in range(repeats):
        timings.append(time_loader(loader, seconds, step))
        if timings[-1].cut_short or hasattr(loader, "__next__"):
            break
    backend: Any = name or getattr(loader, "backend", type(loader).__name__)
    case = CaseResult(
        backend,
        {},
        Status.OK,
        "",
        tuple(timings),
        step=step and step.record,
        settings={"workers": workers, "batch_size": batch_size},
        reads=getattr(loader, "reads", "its own data"),
    )
    return table_of([case])
