"""Other ways to load what a user's DataLoader loads: the same with other settings, or `native`."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, default_collate

from benchlib.advice.pasting import Paster
from benchlib.base.errors import BenchlibError, Unavailable, check_int
from benchlib.data.datasets import image_folder_in, is_stream
from benchlib.data.formats.location import Source, is_plain_source, runs_as_dataset
from benchlib.loading.load import load
from benchlib.loading.plan import Plan
from benchlib.loading.planning import make_plan
from benchlib.loading.ranks import cores_per_rank
from benchlib.results.summary import workers_text

_DEFAULTS = {name: p.default for name, p in inspect.signature(DataLoader).parameters.items()}
DATALOADER_OPTIONS = {*_DEFAULTS, "workers"} - {"dataset"}
_NEED_WORKERS = ("prefetch_factor", "persistent_workers", "multiprocessing_context", "timeout", "in_order")


def _is_batch(item: Any) -> bool:
    parts = item.values() if isinstance(item, Mapping) else item if isinstance(item, tuple | list) else [item]
    rows = [
        isinstance(p, Sized) and not isinstance(p, str) and getattr(p, "ndim", 1) and len(p) for p in parts
    ]
    return len(set(rows)) == 1 and all(rows)


def has_samples(source: Any, options: Mapping[str, Any]) -> bool:
    """Returns True for a Dataset that must still be put into batches. An iterable one may give batches."""
    if not runs_as_dataset(source, options):
        return False
    return "batch_size" in options or not isinstance(source, Iterable) or not _is_batch(next(iter(source), 0))


def _dataloader_over(dataset: Any, options: Mapping[str, Any]) -> DataLoader:
    """Returns the DataLoader that most people start with: shuffled, with a worker for each core."""
    given = {"num_workers" if name == "workers" else name: value for name, value in options.items()}
    usual = {"num_workers": 0 if is_stream(dataset) else cores_per_rank()}
    if "batch_sampler" not in given:
        usual |= {"batch_size": 64, "shuffle": not is_stream(dataset) and "sampler" not in given}
    check_int("workers", (usual | given)["num_workers"], 0)
    try:
        return DataLoader(dataset, **usual | given)
    except ValueError as error:
        raise BenchlibError(f"No DataLoader takes these options: {error}") from error


def own_dataloader(source: Any, options: Mapping[str, Any]) -> DataLoader | None:
    """Returns the user's DataLoader, to improve on.

    None for a source, or an ImageFolder with `load`'s options.
    """
    others = options.keys() - DATALOADER_OPTIONS
    if not has_samples(source, options):
        if not is_plain_source(source) and options:
            raise BenchlibError(
                f"{min(options)}= is for a source, and a loader is measured as it is. Leave it out."
            )
        return source if type(source) is DataLoader else None
    if others and image_folder_in(source) is None:
        raise BenchlibError(
            f"{min(others)}= has no effect on a {type(source).__name__} that runs as it is. Leave it out."
        )
    return None if others else _dataloader_over(source, options)


def _order_of(loader: DataLoader) -> dict[str, Any]:
    sampler, dataset = loader.sampler, cast(Sized, loader.dataset)
    if is_stream(dataset):
        return {}
    if loader.batch_size is None and loader.batch_sampler is not None:
        return {"batch_sampler": loader.batch_sampler}
    if getattr(sampler, "data_source", None) is dataset:
        if type(sampler) is SequentialSampler:
            return {"shuffle": False}
        usual = {"replacement": False, "num_samples": len(dataset), "generator": loader.generator}
        if type(sampler) is RandomSampler and all(getattr(sampler, k) == v for k, v in usual.items()):
            return {"shuffle": True}
    return {"sampler": sampler}


def _arguments_of(loader: DataLoader) -> dict[str, Any]:
    order = _order_of(loader)
    kept = {*_DEFAULTS} - {"dataset", "shuffle", "sampler", "batch_sampler", "batch_size"}
    if loader.collate_fn in (default_collate, torch.utils.data.default_convert):
        kept.remove("collate_fn")
    given = {name: getattr(loader, name) for name in _DEFAULTS if name in kept}
    if context := given["multiprocessing_context"]:
        given["multiprocessing_context"] = context.get_start_method()
    given["prefetch_factor"] = None if given["prefetch_factor"] == 2 else given["prefetch_factor"]
    batch_size = {} if "batch_sampler" in order else {"batch_size": loader.batch_size}
    return batch_size | order | {name: value for name, value in given.items() if value != _DEFAULTS[name]}


def _limit_threads(threads: int, then: Callable[[int], None] | None, worker: int) -> None:
    """Limits the threads of BLAS and OpenCV in a worker.

    Torch keeps to one thread in a worker already, and more can hang after a fork.
    """
    threadpool_limits(threads, "blas")
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(threads)
    if then:
        then(worker)


@dataclass(frozen=True)
class Tuned:
    """The user's DataLoader with some settings changed. `threads` are NumPy's and OpenCV's, per worker."""

    own: DataLoader
    changes: Mapping[str, Any] = field(default_factory=dict)
    backend = "DataLoader"

    @property
    def workers(self) -> int:
        return self.changes.get("num_workers", self.own.num_workers)

    def __str__(self) -> str:
        changes = ", ".join(f"{name}={value}" for name, value in self.changes.items())
        return f"your DataLoader{f' with {changes}' * bool(changes)}"

    def _arguments(self) -> dict[str, Any]:
        arguments = _arguments_of(self.own) | {k: v for k, v in self.changes.items() if k != "threads"}
        return {k: v for k, v in arguments.items() if self.workers or k not in _NEED_WORKERS}

    def open(self, **more: Any) -> DataLoader:
        arguments = self._arguments()
        if threads := self.changes.get("threads"):
            arguments["worker_init_fn"] = partial(_limit_threads, threads, self.own.worker_init_fn)
        return DataLoader(self.own.dataset, **arguments | more)

    def code(self, paster: Paster) -> str:
        lines, arguments, ready = ["from torch.utils.data import DataLoader"], self._arguments(), {}
        if threads := self.changes.get("threads"):
            first, ready = arguments.pop("worker_init_fn", None), {"worker_init_fn": "limit_threads"}
            then = f", then={paster.written('worker_init_fn', first)}" if first else ""
            lines += ["import threadpoolctl", *["import cv2"] * ("cv2" in sys.modules), ""]
            lines += [
                f"def limit_threads(worker{then}):",
                f"    threadpoolctl.threadpool_limits({threads}, 'blas')",
            ]
            lines += [f"    cv2.setNumThreads({threads})"] * ("cv2" in sys.modules)
            lines += ["    then(worker)"] * bool(first)
        return "\n".join([*lines, "", paster.call("DataLoader", self.own.dataset, arguments, **ready)])

    def cautions(self) -> list[str]:
        said = {
            "persistent_workers": "Persistent workers do not see changes that you make to the Dataset later.",
            "in_order": "With in_order=False, a seed no longer gives the same order of batches.",
        }
        return [text for name, text in said.items() if name in self.changes]

    def alternatives(self, setting: str) -> Iterator["Tuned"]:
        """Yields the remedies that differ from this in one setting, and still give the same samples."""
        cores, own, stream = cores_per_rank(), self.own, is_stream(self.own.dataset)
        values: dict[str, list[Any]] = {
            # Each worker of a stream gives all of it, unless the stream itself sees to that.
            "num_workers": [] if stream else [cores, 2 * cores, cores // 2, 4 * cores, 0],
            "persistent_workers": [True] * (not hasattr(own.dataset, "set_epoch")),
            "threads": [1, max(1, cores // max(1, self.workers))],
            "prefetch_factor": [4, 8],
            "in_order": [False] * bool(_order_of(own).get("shuffle") or stream),
        }
        for value in dict.fromkeys(values[setting] if self.workers or setting == "num_workers" else ()):
            if value != getattr(own, setting, None):
                yield replace(self, changes={**self.changes, setting: value})


SETTINGS = ("num_workers", "persistent_workers", "threads", "prefetch_factor", "in_order")


@dataclass(frozen=True)
class Native:
    """`benchlib.load` over the same Dataset."""

    own: DataLoader
    workers: int
    arguments: Mapping[str, Any]
    backend = "native"

    @classmethod
    def like(cls, own: DataLoader, workers: int) -> "Native":
        """Raises `Unavailable`, with the reason."""
        arguments = {name: value for name, value in _arguments_of(own).items() if name != "num_workers"}
        folder = image_folder_in(own.dataset)
        if folder is not None and folder.transform is None and "collate_fn" not in arguments:
            raise Unavailable("It needs a Dataset with a transform.")
        if is_stream(own.dataset):  # each worker of which gives all of it, unless it sees to that
            workers = own.num_workers
        if not workers and folder is None:
            raise Unavailable("It compiles a Dataset only in workers.")
        return cls(own, workers, {**arguments, "workers": workers})

    def __str__(self) -> str:
        return f"benchlib's native loader with {workers_text(self.workers)}"

    def plan(self) -> Plan:
        return make_plan(cast(Source, self.own.dataset), self.backend, self.arguments)

    def open(self, **more: Any) -> Any:
        return load(self.own.dataset, **{"backend": self.backend, **self.arguments, **more})

    def code(self, paster: Paster) -> str:
        call = paster.call("benchlib.load", self.own.dataset, {"backend": self.backend, **self.arguments})
        return f"import benchlib\n\n{call}"

    def cautions(self) -> list[str]:
        return []


Remedy = Tuned | Native
