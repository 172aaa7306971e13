"""`benchlib.watch`."""

import pickle
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, Generic, Self, TypeVar

import torch.distributed as dist
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from benchlib.base.errors import BenchlibError, check_bool, check_choice
from benchlib.loading.ranks import accelerators_state, has_process_group, rank_and_world_size
from benchlib.watching.evidence import Observer
from benchlib.watching.live_line import LiveLine, in_jupyter
from benchlib.watching.record import START, STEADY, STEP, TURN
from benchlib.watching.report import RankRun, Report
from benchlib.watching.stopwatch import Moment, Stopwatch

Batch = TypeVar("Batch")


def _check_is_shared_out(loader: Any) -> None:
    """Refuses a DataLoader that would not be shared out once it is watched.

    Lightning and Accelerate share a DataLoader out among ranks only if they see that it is one.
    """
    is_plain = type(loader) is DataLoader and type(loader.sampler) in (RandomSampler, SequentialSampler)
    if not is_plain or loader.batch_size is None or rank_and_world_size()[1] == 1:
        return
    if accelerators_state() or {"lightning", "pytorch_lightning"} & sys.modules.keys():
        raise BenchlibError(
            "Every rank would get all samples, since Lightning and Accelerate do not share out a watched "
            "DataLoader. Watch what they return, give it a DistributedSampler, or use benchlib.load."
        )


class _Run:
    """What the epochs of one watched loader share."""

    def __init__(self, loader: Any, live: bool) -> None:
        self.workers = int(getattr(loader, "num_workers", 0) or 0)
        self.stopwatch, self.observer = Stopwatch(), Observer(self.workers)
        self.line = LiveLine() if live else None
        self.epochs = self.batches = 0

    def after_batch(self, clock_s: float) -> None:
        self.batches += 1
        self.observer.after_batch(clock_s, self.batches)
        if self.line:
            self.line.after_batch(clock_s, self.stopwatch.record, self.batches)


class _Epoch(Generic[Batch]):
    """An iterator that times the loader's own. A step is the time between a batch and the next request."""

    def __init__(self, loader: Iterable[Batch], run: _Run) -> None:
        self._run, self._number, self._count = run, run.epochs, 0
        self._first_kind = TURN if run.batches else START
        self._delivered: Moment | None = None
        run.epochs += 1
        run.observer.start_epoch()
        asked = run.stopwatch.now()
        self._batches = iter(loader)
        run.stopwatch.add(self._first_kind, asked, run.stopwatch.now(), self._number, 0)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        run, stopwatch = self._run, self._run.stopwatch
        asked = stopwatch.now()
        if self._delivered:
            stopwatch.add(STEP, self._delivered, asked, self._number, self._count - 1)
        self._delivered, cpu_before_s = None, time.thread_time()
        try:
            batch = next(self._batches)
        except StopIteration:  # for which a DataLoader has ended its workers
            stopwatch.add(TURN, asked, stopwatch.now(), self._number, self._count)
            raise
        clock_s = time.perf_counter()
        if self._count:
            run.observer.evidence.loop_cpu_s += time.thread_time() - cpu_before_s
            run.observer.evidence.wait_s += clock_s - asked.clock_s
        run.after_batch(clock_s)  # which the loop waits for too
        self._delivered = delivered = stopwatch.now()
        stopwatch.add(
            STEADY if self._count else self._first_kind, asked, delivered, self._number, self._count
        )
        self._count += 1
        return batch


class Watched(Generic[Batch]):
    """A loader whose waits are timed. Its other attributes are the loader's own."""

    _loader: Any
    _run: _Run

    def __init__(self, loader: Iterable[Batch], live: bool) -> None:
        vars(self).update(_loader=loader, _run=_Run(loader, live), _entered=ExitStack())
        for name in ("state_dict", "load_state_dict"):  # which Lightning looks for without `__getattr__`
            if hasattr(loader, name):
                vars(self)[name] = getattr(loader, name)

    def __iter__(self) -> Iterator[Batch]:
        _check_is_shared_out(self._loader)
        return _Epoch(self._loader, self._run)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return bool(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":  # of a copy that is not yet filled
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)

    def __enter__(self) -> Self:
        self._entered.enter_context(self._loader)
        return self

    def __exit__(self, *exception: Any) -> Any:
        return self._entered.__exit__(*exception)

    def report(self, *, all_ranks: bool = False) -> Report:
        """Returns how long the loop has waited so far, and why.

        Args:
            all_ranks: Gathers the reports of all ranks. Every rank must then make this call.
        """
        check_bool("all_ranks", all_ranks)
        run, (rank, world_size) = self._run, rank_and_world_size()
        run.stopwatch.collect()
        is_remote = getattr(getattr(self._loader, "samples", None), "is_remote", False) is True
        own = RankRun(rank, run.stopwatch.record, run.observer.evidence, run.workers, is_remote, run.batches)
        if not all_ranks or world_size == 1:
            return Report([pickle.loads(pickle.dumps(own))], self._loader)  # a copy, since the run goes on
        if not has_process_group():
            raise BenchlibError(
                "all_ranks=True needs a process group. Ask for the report while there is one."
            )
        runs = [own] * world_size
        dist.all_gather_object(runs, own)
        return Report(runs, self._loader)


class WatchedIterator(Watched[Batch]):
    """A watched iterator, which has just one epoch."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if "_epoch" not in vars(self):
            vars(self)["_epoch"] = _Epoch(self._loader, self._run)
        batch: Batch = next(self._epoch)
        return batch


def watch(loader: Iterable[Batch], *, live: bool | None = None) -> Watched[Batch]:
    """Returns a loader that gives the same batches, and whose `report()` says how long they were waited for.

    Args:
        loader: Any iterable of batches.
        live: Whether a line in the cell's output follows the run. By default it does in Jupyter.
    """
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise BenchlibError(f"A {type(loader).__name__} cannot be watched. Give a loader, or any iterable.")
    if isinstance(loader, str):
        raise BenchlibError(f"{loader!r} is no loader. Give what benchlib.load returns for it.")
    check_choice("live", live, (None, True, False))
    if live and not in_jupyter():
        raise BenchlibError("live=True needs Jupyter. Elsewhere, log report().metrics().")
    kind = WatchedIterator if isinstance(loader, Iterator) else Watched
    return kind(loader, in_jupyter() if live is None else live)
