"""Which rows of regression data are in a split. The rules are those for images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data.columns import Columns
from benchlib.data.meaning.parts import parts_and_siblings
from benchlib.data.meaning.splits import (
    SplitRequest,
    held_out,
    sides_by_column,
    split_column,
)
from benchlib.data.samples import name_hashes
from benchlib.data.split_words import SIDES


def _sides(
    paths: Sequence[Path] | None, columns: Sequence[Columns], lengths: Sequence[int], strict: bool
) -> tuple[np.ndarray, bool]:
    """Returns each row's index into SIDES, and whether any file has a column that says it."""
    named = (
        [part.side for part in parts_and_siblings(paths, paths[0], True)[0]] if paths else [""] * len(columns)
    )
    sides, by_column = [], False
    for one, side, length in zip(columns, named, lengths, strict=True):
        if name := split_column(one):
            sides.append(sides_by_column(one, name, strict))
            by_column = True
        else:
            sides.append(np.full(length, SIDES.index(side), np.int8))
    return np.concatenate(sides), by_column


def rows_of_split(
    paths: Sequence[Path] | None,
    columns: Sequence[Columns],
    lengths: Sequence[int],
    split: str | None,
    val_fraction: float | None,
    is_test_file: bool,
) -> tuple[str, np.ndarray]:
    """Returns the split, and a boolean for each row of all files. `paths` is None for DataFrames.

    What the user gave as `test=` is all for testing, unless it has a column that says otherwise.
    """
    sides, by_column = _sides(paths, columns, lengths, strict=split != "all")
    if is_test_file and not by_column:
        return "test", np.ones(len(sides), bool)
    present, where = {SIDES[side] for side in np.unique(sides)}, columns[0].where
    request = SplitRequest("train" if val_fraction else split, where, is_chosen=paths is None)
    is_mixed_list = len(present) > 1 and not by_column
    if is_mixed_list and ("" in present or split is None) and split != "all":
        if present <= {"", "train"}:  # more training data, under any name
            return request.resolve({"train"}, by_own_name=True)[0], np.ones(len(sides), bool)
        raise BenchlibError(
            f"The files given with {where} are not all of one split. Give each split's files apart, or "
            "split='all'."
        )
    found, side = request.resolve(present - {""}, by_own_name=len(present) == 1 and not by_column)
    rows = np.ones(len(sides), bool) if side is None else sides == SIDES.index(side)
    if not val_fraction:
        return found, rows
    in_val = held_out(name_hashes(range(len(rows))), rows, val_fraction, where)
    return split or "train", rows & (in_val if split == "val" else ~in_val)
