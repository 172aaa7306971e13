"""Inputs and continuous targets from tables, by the names of their columns."""

from collections.abc import Sequence

import numpy as np

from benchlib.data.columns import Columns
from benchlib.data.meaning.splits import split_column
from benchlib.data.precision import Precision
from benchlib.data.tables import Table


class TableColumns:
    """One column, or a list of them side by side, over all tables. They are always held in memory."""

    def __init__(
        self, argument: str, given: str | Sequence[str], tables: Sequence[Table], precision: Precision
    ) -> None:
        self._precision, self.compact_dtype = precision, precision.dtype
        self._tables, self._stacked = [table.columns() for table in tables], isinstance(given, list | tuple)
        names = list(given) if self._stacked else [given]
        if not names:
            self._tables[0].refuse(f"No column is left for {argument}", argument)
        self._names = [[table.name_of(argument, name) for name in names] for table in self._tables]
        self.row_shape, self.lengths = (len(names),) * self._stacked, [*map(len, tables)]

    def _numbers(self, table: Columns, name: str) -> np.ndarray:
        numbers, what = table.numbers(name, ", or name other columns"), f"The column {name} of {table.where}"
        self._precision.check_range(numbers, what)
        self._precision.check_distinct(numbers, what)
        return numbers

    def read_all(self, dtype: np.dtype) -> np.ndarray:
        parts = [
            np.column_stack([self._numbers(table, name) for name in names])
            for table, names in zip(self._tables, self._names, strict=True)
        ]
        return np.concatenate(parts).reshape(-1, *self.row_shape).astype(dtype)

    def name(self, row: int) -> str:
        number = int(np.searchsorted(np.cumsum(self.lengths), row, "right"))
        return self._tables[number].row(row - sum(self.lengths[:number]))


def other_columns(table: Table, y: str | Sequence[str]) -> list[str]:
    """Returns the columns of the inputs: all but the targets and one that names the splits."""
    columns = table.columns()
    targets = [columns.name_of("y", name) for name in (y if isinstance(y, list | tuple) else [y])]
    return [name for name in columns.names if name not in (*targets, split_column(columns))]
