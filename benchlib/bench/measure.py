"""`benchlib.measure`."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from benchlib.bench.clock import time_batches
from benchlib.bench.resources import Resources
from benchlib.bench.training_steps import training_step
from benchlib.errors import BenchlibError, check_int, check_positive
from benchlib.loading.workers.portable import check_can_start
from benchlib.results.records import CaseResult, Status
from benchlib.results.table import table_of


def measure(
    loader: Iterable[Any],
    *,
    repeats: int = 3,
    seconds: float = 2.0,
    name: str | None = None,
    step: Any = None,
) -> pd.DataFrame:
    """Times any iterable of batches, and returns one row with the columns of `run`.

    It runs in this process, on all of its cores, and verifies nothing. An iterator, which cannot start
    again, is timed once. With a `step`, as `diagnose` takes it, each batch is fed to that.
    """
    repeats, seconds = check_int("repeats", repeats, 1), check_positive("seconds", seconds)
    if not isinstance(loader, Iterable) or isinstance(loader, str):
        raise BenchlibError(
            f"Cannot measure a {type(loader).__name__}. Give a loader, or use benchlib.run for a source."
        )
    check_can_start(getattr(loader, "loader", loader))  # also inside `prefetch`
    given = getattr(loader, "settings", None)
    workers = getattr(given, "workers", getattr(loader, "num_workers", None))
    batch_size = getattr(given or loader, "batch_size", None)
    prefetched = (workers or 0) * (getattr(loader, "prefetch_factor", None) or 2)
    pace: dict[str, Any] = {
        "ahead": getattr(loader, "batches_ahead", prefetched),
        "cycle": getattr(loader, "batches_per_cycle", max(1, workers or 0)),
    }
    timings, pace["step"] = [], training_step(step)
    for _ in range(repeats):
        timings.append(time_batches(loader, Resources(), seconds=seconds, **pace))
        if timings[-1].cut_short or hasattr(loader, "__next__"):
            break
    backend: Any = name or getattr(loader, "backend", type(loader).__name__)
    case = CaseResult(
        backend,
        {},
        Status.OK,
        "",
        tuple(timings),
        step=pace["step"] and pace["step"].record,
        settings={"workers": workers, "batch_size": batch_size},
        reads=getattr(loader, "reads", "its own data"),
    )
    return table_of([case])
