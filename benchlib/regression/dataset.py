"""`benchlib.RegressionDataset`."""

import math
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from benchlib.base.errors import BenchlibError, check_choice, check_positive
from benchlib.base.limits import free_memory
from benchlib.data.columns import Columns
from benchlib.data.formats.hdf5.columns import columns_in
from benchlib.data.formats.hdf5.file import Handle, reading
from benchlib.data.formats.hdf5.links import refuse_outside_files
from benchlib.data.formats.location import Source, as_path
from benchlib.data.options import SourceOptions
from benchlib.data.precision import Precision
from benchlib.data.tables import is_frame, is_table, read_table
from benchlib.loading.ranks import rank_and_world_size, ranks_on_this_machine
from benchlib.regression.columns import Hdf5Columns
from benchlib.regression.split_rows import rows_of_split
from benchlib.regression.table_columns import TableColumns, other_columns

Names = str | Sequence[str]


def memory_budget(memory_mb: float | None) -> float:
    """Returns the bytes that the data may take. By default, a machine's ranks share half of what is free."""
    if memory_mb is None:
        return min(32e9, free_memory() / 2 / ranks_on_this_machine())
    return 0.0 if memory_mb == 0 else 1e6 * check_positive("memory_mb", memory_mb)


def _columns_of(handle: Handle, count: int) -> Columns:
    with reading(handle.path), closing(handle):
        return columns_in(handle, count, "", (), {})


class RegressionDataset(Dataset):
    """A map-style dataset of float32 `(x, y)` from HDF5 or a table: one file, several, or a DataFrame.

    `x` and `y` each name a dataset or column, or list several to stack. For a table, `x` defaults to all
    others. With `y=None` a sample is `(x,)`. An index `(i, j)` gives a pair: both inputs, and the first
    target minus the second. Inputs are held in memory if they fit `memory_mb`, and are read from disk
    otherwise. `targets` is always in memory, as float64. With `on_error="skip"`, rows whose target is NaN or
    infinite are left out, and `skipped` holds their numbers. The other arguments are as in `load_regression`.
    """

    def __init__(
        self,
        path: Source | Sequence[Source],
        *,
        x: Names | None = None,
        y: Names | None,
        memory_mb: float | None = None,
        on_error: str = "raise",
        split: str | None = None,
        val_fraction: float | None = None,
        dtype: str | torch.dtype | None = None,
        allow_outside: bool = False,
        _is_test_file: bool = False,
    ) -> None:
        SourceOptions(split=split, on_error=on_error, val_fraction=val_fraction, allow_outside=allow_outside)
        chosen = None if dtype is None else str(dtype).removeprefix("torch.")
        check_choice("dtype", chosen, (None, "float32", "float64"))
        precision = self._precision = Precision(chosen)
        exact = Precision("float64")
        budget = memory_budget(memory_mb)
        given = path if isinstance(path, list | tuple) and path else [path]
        sources: list[Any] = [one if is_frame(one) else as_path("path", one) for one in given]
        paths = [Path("the DataFrame") if is_frame(one) else one for one in sources]
        self._x: Any
        targets: Any
        if all(map(is_table, sources)):
            tables, self._handles, budget = [*map(read_table, sources)], [], math.inf
            x = other_columns(tables[0], y or []) if x is None else x
            self._x = TableColumns("x", x, tables, precision)
            targets = self._x if y is None else TableColumns("y", y, tables, exact)
            columns = [table.columns() for table in tables]
        else:
            self._handles = [Handle(one) for one in paths]
            if not allow_outside:
                for handle in self._handles:
                    with reading(handle.path), closing(handle):
                        refuse_outside_files(handle.file, handle.path)
            self._x = Hdf5Columns("x", x or [], self._handles, precision)
            targets = self._x if y is None else Hdf5Columns("y", y, self._handles, exact)
            columns = [*map(_columns_of, self._handles, self._x.lengths)]
        self.x, self.has_targets, self.stored_rows = x, y is not None, sum(self._x.lengths)
        for one, inputs, outputs in zip(paths, self._x.lengths, targets.lengths, strict=True):
            if inputs != outputs:
                raise BenchlibError(f"In {one}, x={x!r} has {inputs:,} rows but y={y!r} has {outputs:,}.")
        where = str(paths[0]) + f" and {len(paths) - 1} more" * (len(paths) > 1)
        self.targets = (
            np.empty((self.stored_rows, 0)) if y is None else targets.read_all(np.dtype(np.float64))
        )
        files = None if any(map(is_frame, sources)) else paths
        self.split, wanted = rows_of_split(
            files, columns, targets.lengths, split, val_fraction, _is_test_file
        )
        self.rows: np.ndarray | None = None  # each sample's row, where some are left out
        self.skipped = self._keep(wanted, where, on_error, targets.name)
        self._targets_name, self._targets_are_checked = f"y={y!r} in {where}", y is None
        if self.has_targets:
            precision.check_range(self.targets, self._targets_name)

        # The size as held, which for compressed data is far from the size of the file.
        size = sum(self._x.lengths) * math.prod(self._x.row_shape) * self._x.compact_dtype.itemsize
        self.nbytes = size + self.targets.nbytes
        self.in_memory = self.nbytes <= budget
        self._held = self._x.read_all(self._x.compact_dtype) if self.in_memory else None
        self._where, self._warned, self.budget = where, False, budget
        if self._held is None:
            self._x.cache_chunks(budget / 8)
        else:
            self.warn_if_not_finite(self._held)
        if rank_and_world_size()[0] == 0:
            how = (
                "in memory"
                if self.in_memory
                else f"read from disk (the memory budget is {budget / 1e6:,.1f} MB)"
            )
            name = paths[0].name + " and others" * (len(paths) > 1)
            left_out = f"; {len(self.skipped):,} with bad targets are left out" * bool(len(self.skipped))
            print(
                f"benchlib: {len(self):,} rows of {name}, {self.nbytes / 1e6:,.1f} MB, are {how}{left_out}",
                file=sys.stderr,
            )

    def _keep(self, wanted: np.ndarray, where: str, on_error: str, name: Callable[[int], str]) -> np.ndarray:
        """Keeps the wanted rows whose targets are finite, and returns the other wanted ones."""
        usable = np.isfinite(self.targets)
        usable = usable.all(axis=1) if usable.ndim > 1 else usable
        bad, usable = np.flatnonzero(wanted & ~usable), wanted & usable
        if len(bad) and on_error == "raise":
            raise BenchlibError(
                f"{len(bad):,} of {len(usable):,} targets in {where} are NaN or infinite or marked as "
                f"missing, the first in {name(bad[0])}. Mend them, or leave those rows out with "
                "on_error='skip'."
            )
        if not usable.any():
            raise BenchlibError(f"{where} has no row with a finite target. Check y.")
        if not usable.all():
            self.rows, self.targets = np.flatnonzero(usable), self.targets[usable]
        return bad

    def chunk_starts(self) -> np.ndarray | None:
        """Returns the first sample of each compressed chunk on disk.

        None where single rows are cheap to read.
        """
        starts = None if self.in_memory else self._x.chunk_starts()
        return starts if starts is None or self.rows is None else np.unique(self.rows.searchsorted(starts))

    def warn_if_not_finite(self, inputs: np.ndarray) -> None:
        """Warns once of inputs that are not finite. Some models take NaN as missing, so it is no error."""
        if not self._warned and inputs.size and not np.isfinite([inputs.min(), inputs.max()]).all():
            self._warned = True
            warnings.warn(
                f"Some inputs in {self._where} are NaN, infinite or marked as missing. They are delivered "
                "as NaN or infinite, which spoils most models' loss. Fill them in.",
                stacklevel=3,
            )

    def check_targets(self) -> None:
        """Refuses targets that `dtype` makes equal. Pairs need no such check: they subtract in float64."""
        if not self._targets_are_checked:
            self._precision.check_distinct(self.targets, self._targets_name)
            self._targets_are_checked = True

    def __len__(self) -> int:
        return len(self.targets)

    def inputs(self, indices: np.ndarray) -> np.ndarray:
        """Returns the inputs for indices shaped (N,), or (N, 2) for pairs."""
        rows = indices if self.rows is None else self.rows[indices]
        if self._held is not None:
            return self._held.take(rows, axis=0).astype(self._precision.dtype, copy=False)
        self.targets.take(indices, axis=0)  # which checks the indices
        return self._x.read(rows.reshape(-1) % self.stored_rows).reshape(*rows.shape, *self._x.row_shape)

    def with_targets(self, inputs: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the batch of those inputs: with their targets, if the data has any."""
        if not self.in_memory:
            self.warn_if_not_finite(inputs)
        if not self.has_targets:
            return (inputs,)
        targets = self.targets.take(indices, axis=0)
        if indices.ndim == 2:  # in float64: close targets of a large size would cancel to noise in float32
            targets = targets[:, 0] - targets[:, 1]
        else:
            self.check_targets()
        return inputs, targets.astype(self._precision.dtype)

    def __getitems__(self, indices: Sequence[Any]) -> list[tuple[torch.Tensor, ...]]:
        """Returns the samples of a batch from one read. A DataLoader calls this."""
        batch = self.with_targets(self.inputs(chosen := np.asarray(indices)), chosen)
        return list(zip(*map(torch.from_numpy, batch), strict=True))

    def __getitem__(self, index: int | tuple[int, int]) -> tuple[torch.Tensor, ...]:
        return self.__getitems__([index])[0]

    def close(self) -> None:
        """Closes the files. They open again on the next read."""
        for handle in self._handles:
            handle.close()
