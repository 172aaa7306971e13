"""A DataLoader with persistent workers, used as a pool that runs tasks in order."""

import os
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from benchlib.base.errors import BenchlibError
from benchlib.base.parallel import exit_with, main_guard_advice, never_collect

PREFETCH_FACTOR = 2


Task = tuple[Any, ...]  # the name of one of the worker's methods, and its arguments


class _Dispatch(Dataset):
    def __init__(self, worker: object) -> None:
        self.worker: Any = worker

    def __getitem__(self, task: Task) -> Any:
        try:
            return getattr(self.worker, task[0])(*task[1:])
        except BenchlibError as error:  # raising it here would bury its message in a traceback
            return BenchlibError(str(error))


class _Tasks:
    """The DataLoader's sampler. It stays in the main process, so it can change between passes."""

    current: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        # The DataLoader keeps this iterator. It must not hold the tasks, which may hold the whole loader.
        while task := next(self.current, None):
            yield task


def _unchanged(result: Any) -> Any:
    return result


def start_worker(owner: int, on_start: Callable[[int], None] | None, worker: int) -> None:
    exit_with(owner)  # PyTorch watches a worker's parent, which under forkserver outlives the owner
    info = get_worker_info()
    if info and isinstance(info.dataset, _Dispatch) and hasattr(info.dataset.worker, "dataset"):
        object.__setattr__(info, "dataset", info.dataset.worker.dataset)  # the user's code expects their own
    if on_start:
        on_start(worker)


class Pool:
    """Starts on first use, and again after a failure or `stop`."""

    def __init__(
        self,
        workers: int,
        start_method: str | None,
        *,
        pin_memory: bool,
        prefetch_factor: int = PREFETCH_FACTOR,
        timeout: float = 0,
        on_start: Callable[[int], None] | None = None,
    ) -> None:
        self._on_start = on_start
        self._options: dict[str, Any] = {"num_workers": workers, "pin_memory": pin_memory}
        if workers:
            self._options |= {
                "persistent_workers": True,
                "prefetch_factor": prefetch_factor,
                "multiprocessing_context": start_method,
                "timeout": timeout,
            }
        self._tasks = _Tasks()
        self._dataloader: DataLoader | None = None

    def results(
        self, make_worker: Callable[[], object], tasks: Iterable[Task], seed: int = 0
    ) -> Generator[Any, None, None]:
        """Yields the result of each task, in order.

        `make_worker` is called when the pool starts. Each process gets a copy of what it returns.
        """
        if self._dataloader is None:
            self._dataloader = DataLoader(
                _Dispatch(make_worker()),
                batch_size=None,
                sampler=self._tasks,
                collate_fn=_unchanged,
                worker_init_fn=partial(start_worker, os.getpid(), self._on_start),
                generator=torch.Generator().manual_seed(seed),  # or it draws from the caller's stream
                **self._options,
            )
        sampler = self._tasks
        sampler.current = mine = iter(tasks)
        try:
            for result in self._dataloader:
                if isinstance(result, BenchlibError):
                    raise result
                yield result
        except GeneratorExit:
            raise
        except BaseException as error:
            self.stop(error)
            lost = isinstance(error, RuntimeError) and "DataLoader worker (pid" in str(error)
            if (
                lost
                or isinstance(error, BrokenPipeError | ConnectionResetError)
                or "shared memory" in str(error)
                or "</torch_" in str(error)
            ):
                raise BenchlibError(
                    f"A worker failed: {str(error).strip().splitlines()[-1]} If memory or /dev/shm ran out, "
                    "use fewer workers or smaller batches, or enlarge /dev/shm (docker run --shm-size)."
                    + main_guard_advice(self._options.get("multiprocessing_context"))
                ) from error
            raise
        finally:
            if sampler.current is mine:
                sampler.current = iter(())

    def leave_to_parent(self) -> None:
        """Forgets the workers after a fork, since they are the parent's."""
        never_collect(self._dataloader)
        self._dataloader, self._tasks = None, _Tasks()

    def stop(self, error: BaseException | None = None) -> None:
        """Ends the workers.

        A DataLoader ends its workers once nothing refers to it, and the frames of its `error` do.
        """
        self._dataloader, self._tasks.current = None, iter(())
        while error is not None:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
