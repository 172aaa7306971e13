"""The steps of a case that run in a process of their own."""

import os
import time
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from typing import Any

from benchlib.base import progress
from benchlib.base.system import keep_freed_memory
from benchlib.bench.clock import Clock, time_batches
from benchlib.bench.cold import make_cold
from benchlib.bench.resources import Resources
from benchlib.bench.stopwatch import Stopwatch
from benchlib.bench.team import RankBarrier
from benchlib.bench.training_steps import TrainingStep
from benchlib.bench.warm import WarmCache
from benchlib.data.remote import traffic
from benchlib.data.remote.disk_cache import nothing_downloaded
from benchlib.loading.plan import Plan
from benchlib.results.records import Repeat
from benchlib.verification.delivery import Census
from benchlib.verification.judge import Judge
from benchlib.verification.verify import Verdict, verify_plan

_FIRST_EPOCH_LIMIT = 5  # times `seconds`


def prepare(plan: Plan) -> dict[str, Any]:
    """Converts the source if the backend needs that, and says what it reads."""
    plan.backend.loader_class()
    source = plan.source()
    conversion = plan.conversion(source)
    samples = conversion.samples if conversion else source
    index = {}
    if plan.backend.has_index and not samples.is_remote:  # a URL's first epoch is timed as it comes
        with plan.without_own_code().open() as loader:
            loader.order.unshard()
            index = loader.build_index()
    return index | {
        "format": samples.format,
        "reads": plan.options.reads(samples),
        "disk_bytes": samples.disk_bytes,
        "convert_s": conversion.convert_s if conversion else 0.0,
        "conversion_reused": bool(conversion and conversion.reused),
    }


def check(plan: Plan, samples: int, seconds: float, judge: Judge | None) -> Verdict:
    keep_freed_memory()  # nothing is timed here, and page faults would take a third of the time
    return verify_plan(plan, samples, seconds, judge)


def _opened(open_loader: Callable[[], Any], epoch: int) -> tuple[Any, Callable[[Repeat], Repeat]]:
    """Starts at `epoch`, so that repeats see different samples. Also gives what completes a repeat."""
    began = time.perf_counter()
    loader = open_loader()
    setup_s = time.perf_counter() - began
    loader.set_epoch(epoch)
    return loader, lambda timed: replace(timed, pid=os.getpid(), setup_s=setup_s, decoded=loader.decoded())


def _watchers(loader: Any, count_labels: bool, barrier: RankBarrier | None = None) -> dict[str, Any]:
    """Arguments of `Clock`. With `count_labels`, every whole epoch is held to the loader's stored labels."""
    census, started = Census(loader.samples.targets) if count_labels else None, False

    def on_batch(batch: Any, position: int) -> None:
        nonlocal started
        progress.heartbeat()
        if census:
            census.add(batch[1], anew=position == 0)
        if barrier and not started:
            barrier.wait_for_all("ready")
        started = True

    pace = {"ahead": loader.batches_ahead, "cycle": loader.batches_per_cycle}
    return {**pace, "on_batch": on_batch, "on_whole_epoch": census.end_epoch if census else None}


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
    """Opens a loader, and times one repeat.

    With a `barrier`, all ranks start together, and each goes on loading until the last is done.
    """
    (loader, complete), resources = _opened(open_loader, epoch), Resources(forked=True)
    before_epoch = partial(make_cold, loader, resources) if cold else None
    watchers = _watchers(loader, count_labels, barrier)
    how = {"seconds": seconds, "step": step, "before_epoch": before_epoch, **watchers}
    timed = time_batches(loader, resources, **how)
    if not cold and WarmCache(loader).filled_after(timed):
        timed = replace(time_batches(loader, resources, **how), first_batch_s=timed.first_batch_s)
    timed = complete(timed)
    if barrier:
        barrier.wait_for_all("done", meanwhile=None if cold or step else loader)
    loader.close()
    return timed


def time_remote(
    plan: Plan,
    seconds: float,
    epoch: int,
    count_labels: bool,
    *,
    step: TrainingStep | None = None,
    barrier: RankBarrier | None = None,
) -> Repeat:
    """Times the first epoch, from opening the loader with nothing downloaded, and then a later one.

    Where an epoch takes too long, its start stands for it, both times.
    """
    plan.backend.loader_class()  # importing a library is no part of an epoch
    traffic.start_counting()
    with nothing_downloaded():
        began = time.perf_counter()
        (loader, complete), resources = _opened(plan.open, epoch), Resources(forked=True)
        clock = Clock(loader, resources, step=step, **_watchers(loader, count_labels, barrier))
        clock.start()
        limit = clock.now() + _FIRST_EPOCH_LIMIT * seconds
        while len(clock) < len(loader) and (clock.now() < limit or len(clock) <= loader.batches_ahead):
            clock.advance()
        first = {"images": clock.images, "elapsed_s": clock.now() - began}
        memory = resources.memory_bytes()
        if len(clock) < len(loader):
            loader.stop_epoch()
            traffic.wait_until_quiet()
            resources.wait_until_idle()
            # The same samples again, so that whatever a loader keeps serves as it would in a later epoch.
            # A disk cache that is too small for all would hold just these, and so gets others.
            if not plan.disk_cache_gb or 1e9 * plan.disk_cache_gb >= loader.samples.disk_bytes:
                loader.set_epoch(epoch)
        requests, size = traffic.so_far()
        later = complete(clock.from_an_epochs_start(len(clock), seconds))
        requests_in_all, size_in_all = traffic.so_far()
        if barrier:
            barrier.wait_for_all("done")
        loader.close()
    return replace(
        later,
        peak_memory_bytes=memory,
        requests=requests_in_all - requests,
        remote_bytes=size_in_all - size,
        first_epoch=first | {"requests": requests, "remote_bytes": size},
    )


def time_blocks(
    open_loader: Callable[[], Any], seconds: float, epoch: int, count_labels: bool, stopwatch: Stopwatch
) -> Generator[Repeat, None, None]:
    """Yields the warm-up, and then one window of `seconds` after another, until it is killed."""
    (loader, complete), resources = _opened(open_loader, epoch), Resources()
    cache = WarmCache(loader)

    def warmed_up() -> tuple[Clock, Repeat]:
        clock = Clock(loader, resources, now=stopwatch.now, **_watchers(loader, count_labels))
        clock.start()
        return clock, clock.warm_up(seconds, resources.wait_until_idle)

    clock, warm_up = warmed_up()
    first_batch_s = warm_up.first_batch_s
    if cache.filled_after(warm_up):
        clock, warm_up = warmed_up()
    yield warm_up
    while True:
        block = clock.window(seconds)
        if cache.filled_after(block):
            clock, _ = warmed_up()
            continue
        # What other processes took cannot be told from what the other cases took in their turns.
        yield replace(complete(block), first_batch_s=first_batch_s, other_cpu_s=None)
