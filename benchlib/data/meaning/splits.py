"""Which split each sample is in, and which samples a request for a split gets."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from benchlib.base.errors import BenchlibError, excerpt, listed
from benchlib.data.columns import Columns
from benchlib.data.split_words import SIDES, SPLIT_OF_SIDE, side_of

_SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_LONGEST_SPLIT_CELL = 20


def _side_of_cell(cell: str) -> str:
    return side_of(cell) if len(cell) <= _LONGEST_SPLIT_CELL else ""


def split_column(columns: Columns, taken: Collection[str] = ()) -> str | None:
    """Returns the column that says train, val or test: one called `split`, or any that says nothing else."""
    by_name, by_cells = [], []
    for name, first in columns.first_texts.items():
        is_named = name.rpartition("/")[2].lower() in _SPLIT_COLUMNS
        if name in taken or not (is_named or _side_of_cell(first)):
            continue
        texts = columns[name].texts or []
        if is_named and any(map(_side_of_cell, texts)):
            by_name.append(name)
        elif len(texts) <= len(SIDES) and all(map(_side_of_cell, texts)) and len({*map(side_of, texts)}) > 1:
            by_cells.append(name)
    found = [name for name in by_name if name.lower().endswith("split")] or by_name or by_cells
    if len(found) > 1:
        raise BenchlibError(f"The columns {listed(found)} of {columns.where} each name splits. Keep one.")
    return found[0] if found else None


def sides_by_column(columns: Columns, name: str, refuse_strays: bool) -> np.ndarray:
    """Returns each row's side, as an index into SIDES."""
    column = columns[name]
    sides = np.array([SIDES.index(_side_of_cell(text)) for text in column.texts or ()], np.int8)[
        column.values
    ]
    if refuse_strays and not sides.all():
        first = int(sides.argmin())
        raise BenchlibError(
            f"The {name} in {columns.row(first)} is {excerpt(column.text_of_each()[first])}. Give train, val "
            "or test, or load every row with split='all'."
        )
    return sides


@dataclass(frozen=True)
class SplitRequest:
    """What the user asked of a source."""

    split: str | None
    where: str
    is_chosen: bool = False  # whether the user chose the samples, with a DataFrame, a subset or a sampler

    def _without_splits(self) -> str:
        if self.split in ("val", "test") and not self.is_chosen:
            raise BenchlibError(
                f"{self.where} has no splits, so split={self.split!r} would give the training samples again. "
                "To hold some out, give val_fraction to the training and the validation loader. To evaluate "
                "on every sample, give split='all'."
            )
        return self.split or "train"

    def resolve(self, sides: Collection[str], by_own_name: bool) -> tuple[str, str | None]:
        """Returns the split, and the side whose samples it gets. That is None for all samples.

        `sides` are those that the source has. With `by_own_name`, it is the source's name that says its one.
        """
        if self.split == "all":
            return "all", None
        if not sides:
            return self._without_splits(), None
        splits = sorted({SPLIT_OF_SIDE[side] for side in sides})
        split = self.split or (splits[0] if len(splits) == 1 else "train")
        matching = sorted(side for side in sides if SPLIT_OF_SIDE[side] == split)
        if len(matching) == 1:
            return split, matching[0]
        if matching:
            raise BenchlibError(
                f"{self.where} has both {' and '.join(matching)}, and either could be split='val'. Give the "
                "one that you mean as the source, or rename the other to test."
            )
        if by_own_name and (split == "train" or self.is_chosen):
            return split, None
        carving = (
            ", or hold some of train out with val_fraction" if split == "val" and "train" in splits else ""
        )
        raise BenchlibError(
            f"{self.where} has no split={split!r}, only: {', '.join(splits)}. Choose one of those or "
            f"split='all'{carving}."
        )


def held_out(hashes: np.ndarray, in_use: np.ndarray, val_fraction: float, where: object) -> np.ndarray:
    """Returns a boolean for each sample, which is true where `val_fraction` puts it into val."""
    in_val = hashes < val_fraction * 2**32
    if in_val[in_use].all() or not in_val[in_use].any():
        empty = "train" if in_val[in_use].all() else "val"
        raise BenchlibError(
            f"val_fraction={val_fraction} would leave {empty} empty for {where}. Change it, or the group."
        )
    return in_val
