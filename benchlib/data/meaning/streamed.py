"""Decides the target of streamed shards from their first samples, and reads it from each later one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from benchlib.base.errors import BenchlibError, excerpt, listed
from benchlib.data.annotations.cells import captions_cell
from benchlib.data.class_names import class_numbers
from benchlib.data.listing import Folders, Listing
from benchlib.data.meaning.annotated import caption_column
from benchlib.data.meaning.listed import Listed
from benchlib.data.options import SourceOptions
from benchlib.data.stream_rows import NeedsIndex, Row
from benchlib.data.tables import Table


def _number_in(cell: Any) -> float:
    try:
        return float(cell)
    except (TypeError, ValueError):
        return math.nan


@dataclass(frozen=True)
class StreamedTarget:
    """The column that streamed samples take their target from, and what its cells mean."""

    kind: str  # class, float or text
    column: str | None  # None where all samples have the label 0
    classes: Sequence[str] = ()  # empty where the labels are numbers, of which nobody knows the highest
    stored_names: Sequence[str] = ()  # that the shards have for their numbers
    _numbers: dict[str, int] = field(default_factory=dict, compare=False, repr=False)

    def _refuse(self, row: Row, problem: str) -> NoReturn:
        raise BenchlibError(
            f"The {self.column} of {row.name} is {excerpt(row.cells[str(self.column)])}, which {problem}."
        )

    def _class_number(self, row: Row, text: str) -> int:
        number = _number_in(text)
        is_whole = number.is_integer()
        if is_whole and self.stored_names and number >= 0:
            if number >= len(self.stored_names):
                self._refuse(row, f"is beyond its {len(self.stored_names)} classes. Write it again")
            if self.classes == self.stored_names:
                return int(number)
            text = self.stored_names[int(number)]
        elif is_whole and (
            self.stored_names or not any(name.lstrip("-").isdecimal() for name in self.classes)
        ):
            if self.classes and number >= len(self.classes):
                self._refuse(row, f"is beyond the {len(self.classes)} in classes=. Add its name there")
            return int(number)
        elif not self.classes:
            self._refuse(row, "is no class number. Give classes=, or target='float'")
        if (found := int(class_numbers([text], self.classes)[0])) < 0:
            self._refuse(row, f"is not among classes=: {listed(self.classes)}. Add it there")
        return found

    def of(self, row: Row) -> Any:
        """Returns a sample's label, or the cell of its captions."""
        if self.column is None:
            return 0
        if (cell := row.cells.get(self.column)) is None or cell == "":
            raise BenchlibError(
                f"{row.name} has no {self.column}. Mend it, or give stream=False with on_error='skip'."
            )
        if self.kind == "text":
            captions = captions_cell(map(str, cell if isinstance(cell, list) else [cell]))
            return captions or self._refuse(row, "is no caption. Mend it")
        if self.kind == "float":
            number = _number_in(cell)
            return (
                number
                if abs(number) <= float(np.finfo(np.float32).max)
                else self._refuse(row, "is no float32. Mend it")
            )
        if row.shard.class_names.get(self.column, []) != self.stored_names:
            raise BenchlibError(
                f"{row.shard.path} names its classes otherwise than the others. Load them apart."
            )
        if (text := str(cell).strip()) not in self._numbers:
            self._numbers[text] = self._class_number(row, text)
        return self._numbers[text]


def _listed(rows: Sequence[Row], options: SourceOptions) -> Listed:
    import pandas as pd

    frame, shard = pd.DataFrame([row.cells for row in rows], index=range(len(rows))), rows[0].shard
    columns = Table(frame, str(shard.path)).columns(class_names=shard.class_names)
    y = "cls" if options.y is None and "cls" in frame else options.y
    folders = Folders.of((row.key.rpartition("/")[0] for row in rows), is_tree=True)
    return Listed(Listing(None, replace(columns, row_name=lambda n: rows[n].name), y, folders), options)


def streamed_target(rows: Sequence[Row], options: SourceOptions) -> StreamedTarget:
    """Returns the target that the first rows of some shards show. Raises `NeedsIndex` if they cannot tell."""
    one, record = _listed(rows, options), rows[0].shard.record
    if one.inner_sides is not None or (one.layout and one.layout.only_side):
        raise NeedsIndex("their samples say their own splits")
    if options.unlabelled:
        return StreamedTarget("class", None, ["unlabelled"])
    kind = options.target or record.get("target")
    if kind == "text":
        return StreamedTarget(kind, "captions" if record and options.y is None else caption_column(one))
    names = one.target_names() if kind in (None, "class", "float") else None
    if names is None or not isinstance(options.y, str | None) or one.columns[names[0]].holds_lists:
        raise NeedsIndex("their target is no class, single number or caption that each sample holds")
    column = one.columns[names[0]]
    numbers, is_text = column.parsed
    if kind == "float" or (
        kind is None and not options.classes and not is_text.any() and (numbers % 1).any()
    ):
        if options.classes:
            raise BenchlibError("A float target has no classes. Leave out classes.")
        return StreamedTarget("float", column.name)
    if is_text.any() and not options.classes:
        raise NeedsIndex(f"the names in {column.name} need classes= to be numbered")
    stored = list(column.class_names)
    return StreamedTarget("class", column.name, list(options.classes or stored), stored)
