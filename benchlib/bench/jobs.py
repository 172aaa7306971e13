"""The steps of a case that run in a process of their own."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from benchlib import progress
from benchlib.bench.clock import time_batches
from benchlib.bench.cold import make_cold
from benchlib.bench.resources import Resources
from benchlib.bench.team import RankBarrier
from benchlib.bench.training_steps import TrainingStep
from benchlib.loading.plan import Plan
from benchlib.results.records import Repeat
from benchlib.verification.delivery import Census


def prepare(plan: Plan) -> dict[str, Any]:
    """Converts the source if the backend needs that, and says what it reads."""
    plan.backend.loader_class()
    source = plan.source()
    conversion = plan.conversion(source)
    samples = conversion.samples if conversion else source
    return {
        "format": samples.format,
        "reads": plan.options.reads(samples),
        "disk_bytes": samples.disk_bytes,
        "convert_s": conversion.convert_s if conversion else 0.0,
        "conversion_reused": bool(conversion and conversion.reused),
    }


def time_repeat(
    open_loader: Callable[[], Any],
    seconds: float,
    epoch: int,
    count_labels: bool,
    *,
    cold: bool = False,
    step: TrainingStep | None = None,
    barrier: RankBarrier | None = None,
) -> Repeat:
    """Starts at `epoch`, so that repeats see different samples and their spread includes the data's.

    `count_labels` holds every whole epoch that the clock sees to the loader's stored labels. With a
    `barrier`, all ranks start together, and each goes on loading until the last has stopped its clock.
    """
    began = time.perf_counter()
    loader = open_loader()
    setup_s = time.perf_counter() - began
    loader.set_epoch(epoch)
    census, started = Census(loader.samples.targets) if count_labels and not cold else None, False

    def on_batch(batch: Any, position: int) -> None:
        nonlocal started
        progress.heartbeat()
        if census:
            if started and position == 0:
                census.end_epoch()
            census.add(batch[1])
        if barrier and not started:
            barrier.wait_for_all("ready")
        started = True

    # The host holds a share of the pages that torch's import made.
    timing = time_batches(
        loader,
        resources := Resources(memory_root=os.getppid()),
        seconds=seconds,
        ahead=loader.batches_ahead,
        cycle=loader.batches_per_cycle,
        on_batch=on_batch,
        step=step,
        before_epoch=partial(make_cold, loader, resources) if cold else None,
    )
    if barrier:
        barrier.wait_for_all("done", meanwhile=None if cold or step else loader)
    decoded = loader.decoded()
    loader.close()
    return replace(timing, pid=os.getpid(), setup_s=setup_s, decoded=decoded)
