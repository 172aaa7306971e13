"""Folders as the classes of one or more splits."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from benchlib.base.errors import BenchlibError, listed
from benchlib.data.class_names import share_a_name
from benchlib.data.columns import Column, Columns
from benchlib.data.meaning.labels import TargetCells
from benchlib.data.meaning.listed import FOLDER, Listed

_CONTAINER = re.compile(
    r"(?<![a-z])(images?|imgs?|photos?|pictures?|jpe?gs?|pngs?|data|masks?|labels?|annotations?)(?![a-z])",
    re.IGNORECASE,
)


def _without_unrelated_splits(one: Listed, column: Column) -> Column:
    """Returns the column without the class names of unrelated splits.

    A split in the same listing that shares no folder with training, such as test/unknown, has no say.
    """
    if one.inner_sides is None or one.layout is None or column.texts is None:
        return column
    sides = one.inner_sides
    names = {
        side: [column.texts[n] for n in np.unique(column.values[sides == side])] for side in np.unique(sides)
    }
    training = names[min(side for side in names if side)]
    unrelated = {name for some in names.values() if not share_a_name(some, training) for name in some}
    return replace(column, texts=["" if text in unrelated else text for text in column.texts])


def folder_cells(one: Listed, level: int, is_own: bool, keeps_all: bool) -> TargetCells:
    """Returns the folders of a listing as its target. Without `keeps_all`, unrelated splits get no label."""
    column = one.folder_column(level)
    column = column if keeps_all else _without_unrelated_splits(one, column)
    return TargetCells(Columns.of(one.columns.where, column), (FOLDER,), is_own=is_own, are_folders=True)


def check_class_folders(classes: Sequence[str], columns: Columns) -> None:
    """Folders such as images/ and masks/, or images/ beside a table of labels, are no classes."""
    containers = [name for name in classes if _CONTAINER.search(name)]
    remedy = "Put the images in one folder per class, or pass unlabelled=True if they have none."
    all_wrap = len(containers) == len(classes) > 1
    if all_wrap or (columns.advice and 2 * len(containers) >= len(classes)):
        raise BenchlibError(
            f"The folders of {columns.where} are {listed(classes, 5)}, which look like no classes."
            f"{columns.advice} {remedy} If they are the classes, name them with classes=."
        )
    if len(classes) == 1:
        warnings.warn(
            f"{columns.where} has only one class, {classes[0]!r}.{columns.advice} {remedy}", stacklevel=2
        )
