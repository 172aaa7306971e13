"""`benchlib.load_regression`."""

import inspect
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from benchlib.base.errors import BenchlibError, check_bool, check_int, check_names
from benchlib.data.formats.location import Source, as_path
from benchlib.loading.epochs import Batches, EpochLoader
from benchlib.loading.ranks import cores_per_rank
from benchlib.loading.settings import device_name, resolve_device
from benchlib.loading.workers.pool import PREFETCH_FACTOR, Pool
from benchlib.regression.by_chunk import batches_by_chunk
from benchlib.regression.dataset import Names, RegressionDataset, memory_budget
from benchlib.regression.sampler import RegressionSampler

_WINDOW_BYTES, _LEAST_CHUNKS = 1e9, 8  # that rows from disk are shuffled within
_BALANCING = ("weighting", "strength", "smoothing", "max_repeats", "draws")


class RegressionLoader(EpochLoader):
    """Iterates over float32 `(x, y)` batches, one epoch per `iter()`. `benchlib.load_regression` makes one.

    Public: iteration, `len`, `with`, `set_epoch`, `close`, and the attributes `dataset` and `sampler`.
    """

    def __init__(
        self,
        dataset: RegressionDataset,
        sampler: RegressionSampler,
        *,
        batch_size: int,
        workers: int,
        device: str | None,
        drop_last: bool,
        weighted: bool,
    ) -> None:
        super().__init__(batch_size, drop_last)
        self.dataset, self.sampler, sampler.is_in_a_dataloader = dataset, sampler, False
        self._device_name, self.device = device, resolve_device(device)
        self._weights = sampler.weights if weighted else None
        # Gathering a batch in memory takes less time than handing it over from another process would.
        self._workers = 0 if dataset.in_memory else workers
        self._pool = Pool(self._workers, None, pin_memory=False)
        self.batches_ahead, self.batches_per_cycle = PREFETCH_FACTOR * self._workers, max(1, self._workers)
        self._starts = dataset.chunk_starts()
        if self._starts is not None:
            # A window is held twice while it is put together.
            row_bytes = dataset.batch(np.zeros((1, 2), np.int64))[0][0, 0].nbytes
            rows = min(_WINDOW_BYTES, dataset.budget / 4) / row_bytes
            chunk_rows = len(dataset) / len(self._starts)
            self._window = batch_size * math.ceil(max(rows, _LEAST_CHUNKS * chunk_rows) / batch_size)
            self.batches_per_cycle = min(self._window // batch_size, max(1, len(self)))

    def _count(self) -> int:
        return len(self.sampler)

    def _by_chunk(self, epoch: int) -> tuple[np.ndarray, np.ndarray] | None:
        return None if self._starts is None else self.sampler.by_chunk(epoch, self._starts, self._window)

    def _order(self, epoch: int) -> np.ndarray:
        return planned[0][planned[1]] if (planned := self._by_chunk(epoch)) else self.sampler.indices(epoch)

    def _read(self, runs: Iterable[np.ndarray]) -> Iterator[Any]:
        if not self._workers:
            return map(self.dataset.batch, runs)
        return self._pool.results(self._worker, (("batch", indices) for indices in runs))

    def _worker(self) -> RegressionDataset:
        self.dataset.close()  # the processes that are about to start must not inherit an open file
        return self.dataset

    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        if self._starts is not None and (planned := self._by_chunk(epoch)):
            sequence, delivery = planned[0], planned[1][: len(batches) * self.batch_size]
            made = batches_by_chunk(
                sequence, delivery, self._starts, self._window, self.batch_size, self._read
            )
        else:
            made = self._read(batches)
        for indices, batch in zip(batches, made, strict=True):
            if not self.dataset.in_memory:
                self.dataset.warn_if_not_finite(batch[0])
            yield batch if self._weights is None else (*batch, self._weights[indices])

    def _as_tensors(self, batch: tuple[np.ndarray, ...]) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_numpy, batch))

    def _release(self) -> None:
        self._pool.stop()
        self.dataset.close()

    def _restart_after_fork(self) -> None:
        self._pool.leave_to_parent()

    def join_ranks(self) -> None:
        if self.sampler.join_ranks():
            self.device = resolve_device(self._device_name)


def _are_the_same(first: Any, second: Any) -> bool:
    are_paths = isinstance(first, str | os.PathLike) and isinstance(second, str | os.PathLike)
    return as_path("path", first).samefile(as_path("test", second)) if are_paths else first is second


def load_regression(
    path: Source | Sequence[Source],
    *,
    x: Names | None = None,
    y: Names,
    test: Source | Sequence[Source] | None = None,
    split: str | None = None,
    val_fraction: float | None = None,
    sampling: str = "shuffle",
    bins: int | None = None,
    pairs: int | None = None,
    batch_size: int = 64,
    seed: int | None = None,
    workers: int | None = None,
    device: str | torch.device | None = None,
    drop_last: bool = False,
    weighted: bool = False,
    memory_mb: float | None = None,
    on_error: str = "raise",
    dtype: str | torch.dtype | None = None,
    allow_outside: bool = False,
    **balancing: Any,
) -> Any:
    """Opens HDF5 or a table as a loader of float32 `(x, y)` batches.

    Args:
        path: An HDF5 file or a table, a list of them, or a DataFrame.
        x: The dataset or column with the inputs, or a list to stack. For a table, by default all but `y`.
        y: The one with the targets, or a list.
        test: Test files. It then returns (train_loader, test_loader), and never balances the second.
        split: train, val, test or all, as in `load`. Only train is shuffled and balanced.
        val_fraction: The share of the training rows to carve out as split="val".
        sampling: shuffle, sequential, or histogram to draw rare targets more often.
        batch_size: Rows in a batch.
        workers: Processes that read from disk. Data in memory needs none.
        device: Where batches arrive: cpu or cuda.
        drop_last: Leaves out the last batch if it is short.
        weighted: Adds a weight for the loss to each training batch, and leaves the draws as they are.
        memory_mb: The data is held in memory if it fits into this.
        on_error: raise, or skip to leave out rows whose target is NaN or infinite.
        dtype: float32 or float64. By default float32, and values that it would spoil are refused.
        allow_outside: Lets an HDF5 file take its data from files outside its own folder.
        bins: How many equal bins the target is cut into. By default 64, or 256 for pairs.
        weighting: inverse, complement, lds or denseweight. docs/regression.md defines them.
        strength: 0 leaves the natural distribution, and 1 applies the full weighting.
        smoothing: The Gaussian's sigma in bins, for lds and denseweight.
        max_repeats: No row comes more often than this in an epoch.
        draws: Rows in an epoch. By default as many as there are.
        pairs: Makes an epoch that many pairs of rows, with the difference of their targets.
        seed: Decides the order, together with the epoch. By default torch's generator draws it.
    """
    check_names(
        "option", balancing, [*list(inspect.signature(load_regression).parameters)[1:-1], *_BALANCING]
    )
    check_bool("drop_last", drop_last)
    check_bool("weighted", weighted)
    if weighted and sampling == "histogram":
        raise BenchlibError(
            "weighted=True with sampling='histogram' would balance twice. Choose one of the two."
        )
    if not weighted and sampling != "histogram" and balancing.keys() - {"draws"}:
        RegressionSampler([0.0], sampling=sampling)  # names a misspelt `sampling` first
        raise BenchlibError(
            f"{', '.join(balancing)} would have no effect. Add sampling='histogram' or weighted=True."
        )
    options: dict[str, Any] = {"sampling": sampling, "bins": bins, "pairs": pairs, "seed": seed, **balancing}
    common: dict[str, Any] = {
        "batch_size": check_int("batch_size", batch_size, 1),
        "workers": cores_per_rank() if workers is None else check_int("workers", workers, 0),
        "device": device_name(device),
    }
    resolve_device(common["device"])  # raises before the data is read
    budget = memory_budget(memory_mb)

    def loader(dataset: RegressionDataset) -> RegressionLoader:
        if pairs is None:
            dataset.check_targets()
        training = dataset.split == "train"
        sampler = RegressionSampler(dataset.targets, split="train" if training else "test", **options)
        return RegressionLoader(
            dataset, sampler, drop_last=drop_last and training, weighted=weighted and training, **common
        )

    reading: dict[str, Any] = {"y": y, "on_error": on_error, "dtype": dtype, "allow_outside": allow_outside}
    split = split or ("train" if test is not None else None)
    first = RegressionDataset(
        path, x=x, memory_mb=budget / 1e6, split=split, val_fraction=val_fraction, **reading
    )
    if test is None:
        return loader(first)
    left = max(0.0, budget - first.nbytes * first.in_memory)
    # With the training table's columns, in their order.
    second = RegressionDataset(
        test, x=first.x, memory_mb=left / 1e6, split="test", _is_test_file=True, **reading
    )
    if _are_the_same(path, test) and second.rows is None:
        raise BenchlibError(
            "test= is the training data itself, and no column says which rows are for testing. Split it with "
            "split_hdf5, or give val_fraction to a training and a validation loader."
        )
    return loader(first), loader(second)
