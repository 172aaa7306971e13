"""`benchlib.load_regression`."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from benchlib.base.errors import BenchlibError, check_bool, check_int
from benchlib.base.signatures import parsed, takes_options_of
from benchlib.data.formats.location import Source, as_path
from benchlib.loading.current_engine import CurrentEngine
from benchlib.loading.loader import Loader
from benchlib.loading.seeds import Seeds
from benchlib.loading.selection import Selection
from benchlib.loading.settings import device_name, resolve_device
from benchlib.regression.dataset import Names, RegressionDataset, memory_budget
from benchlib.regression.draws import DrawArguments
from benchlib.regression.engine import REGRESSION

_ONLY_FOR_BALANCING = ("weighting", "strength", "smoothing", "max_repeats")


def _are_the_same(first: Any, second: Any) -> bool:
    are_paths = isinstance(first, str | os.PathLike) and isinstance(second, str | os.PathLike)
    return as_path("path", first).samefile(as_path("test", second)) if are_paths else first is second


def _check_balancing(drawing: DrawArguments, given: Sequence[str], weighted: bool, has_targets: bool) -> None:
    check_bool("weighted", weighted)
    is_histogram = drawing.sampling == "histogram"
    if weighted and is_histogram:
        raise BenchlibError(
            "weighted=True with sampling='histogram' would balance twice. Choose one of the two."
        )
    if not (weighted or is_histogram) and (idle := [name for name in given if name in _ONLY_FOR_BALANCING]):
        raise BenchlibError(
            f"{', '.join(idle)} would have no effect. Add sampling='histogram' or weighted=True."
        )
    if not has_targets and (weighted or is_histogram or drawing.pairs):
        raise BenchlibError(
            "sampling='histogram', weighted and pairs need a target. Give y, or leave them out."
        )


def _samples_in(subset: Any, dataset: RegressionDataset) -> np.ndarray:
    """Returns the dataset's samples that lie in a subset of the stored rows."""
    rows = Selection(subset).rows_of_subset(dataset.stored_rows)
    return rows if dataset.rows is None else np.flatnonzero(np.isin(dataset.rows, rows))


@takes_options_of(DrawArguments)
def load_regression(
    path: Source | Sequence[Source],
    *,
    x: Names | None = None,
    y: Names | None,
    test: Source | Sequence[Source] | None = None,
    split: str | None = None,
    val_fraction: float | None = None,
    subset: Any = None,
    batch_size: int = 64,
    seed: int | None = None,
    workers: int | None = None,
    device: str | torch.device | None = None,
    drop_last: bool = False,
    shard: bool | tuple[int, int] | None = None,
    weighted: bool = False,
    with_index: bool = False,
    memory_mb: float | None = None,
    on_error: str = "raise",
    dtype: str | torch.dtype | None = None,
    allow_outside: bool = False,
    **options: Any,
) -> Any:
    """Opens HDF5 or a table as a loader of float32 `(x, y)` batches, of the same class as `load`'s.

    Args:
        path: An HDF5 file or a table, a list of them, or a DataFrame.
        x: The dataset or column with the inputs, or a list to stack. For a table, by default all but `y`.
        y: The one with the targets, or a list. None for data without any, whose batches are (x,).
        test: Test files. It then returns (train_loader, test_loader), and never balances the second.
        split: train, val, test or all, as in `load`. Only train is shuffled and balanced.
        val_fraction: The share of the training rows to carve out as split="val".
        subset: The rows of `path` to load, as indices or as a boolean for each.
        batch_size: Rows in a batch.
        seed: Decides the order, together with the epoch. By default torch's generator draws it.
        workers: Processes that read from disk. Data in memory needs none.
        device: Where batches arrive: cpu or cuda.
        drop_last: Leaves out the last batch if it is short.
        shard: (rank, count) for this loader's share, in place of the process group's. False gives it all.
        weighted: Adds a weight for the loss to each training batch, and leaves the draws as they are.
        with_index: Adds the numbers of its rows to the end of each batch.
        memory_mb: The data is held in memory if it fits into this.
        on_error: raise, or skip to leave out rows whose target is NaN or infinite.
        dtype: float32 or float64. By default float32, and values that it would spoil are refused.
        allow_outside: Lets an HDF5 file take its data from files outside its own folder.
    """
    drawing = parsed(DrawArguments, options, load_regression)
    _check_balancing(drawing, list(options), weighted, y is not None)
    check_bool("drop_last", drop_last)
    check_int("batch_size", batch_size, 1)
    check_int("workers", workers or 0, 0)
    resolve_device(device_name(device))  # raises before the data is read
    budget = memory_budget(memory_mb)

    def loader(dataset: RegressionDataset, subset: Any = None) -> Loader:
        if not drawing.pairs:
            dataset.check_targets()
        training = dataset.split == "train"
        arguments = {
            "split": dataset.split,
            "shuffle": training and drawing.sampling != "sequential",
            "subset": None if subset is None else _samples_in(subset, dataset),
            "batch_size": batch_size,
            # Gathering a batch in memory takes less time than handing it over from another process would.
            "workers": 0 if dataset.in_memory else workers,
            "persistent_workers": True,
            "device": device,
            "drop_last": drop_last and training,
            "shard": shard,
            "with_index": with_index,
            "drawing": drawing,
            "weighted": weighted and training,
        }
        seeds = Seeds.of(0 if seed is None and not training else seed)  # evaluation is always the same
        return Loader(CurrentEngine(dataset, REGRESSION, arguments, seeds))

    reading: dict[str, Any] = {"y": y, "on_error": on_error, "dtype": dtype, "allow_outside": allow_outside}
    split = split or ("train" if test is not None else None)
    first = RegressionDataset(
        path, x=x, memory_mb=budget / 1e6, split=split, val_fraction=val_fraction, **reading
    )
    if test is None:
        return loader(first, subset)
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
    return loader(first, subset), loader(second)
