"""From a table's columns to targets."""

import re
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

import numpy as np

from benchlib.sources.label_column import ID_NAME, LABEL_NAME
from benchlib.sources.tables import Table
from benchlib.sources.targets import Targets, numbered_classes, targets_of

Columns = str | Sequence[str]
_KINDS_OF_CLASS = ("species", "breed", "diagnosis")


def target_columns(table: Table, y: Columns | None, taken: Collection[str]) -> Columns:
    """Without `y`, the one that is named like labels, or the only one beside those `taken`."""
    if isinstance(y, list | tuple):
        return [table.column("y", name) for name in y] or table.unclear(
            "y is an empty list for the target", "y"
        )
    if y is not None:
        return table.column("y", y)
    others = [name for name in table.columns if name not in taken]
    named = [name for name in others if LABEL_NAME.search(name) or name.lower() in _KINDS_OF_CLASS]
    exact = [name for name in named if name.lower() in ("label", "labels", "cls", "target")]
    for candidates in (exact, named, [name for name in others if not ID_NAME.search(name)]):
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            table.unclear("Several columns could be the target", "y")
    return table.unclear("Without unlabelled=True, a column must be the target, and none looks like it", "y")


def _lists_in(table: Table, name: str) -> list[Any] | None:
    """None unless its cells are lists. An empty cell gives None."""
    column = table.frame[name]
    if column.dtype != object:
        return None
    cells = [cell if isinstance(cell, list | tuple | np.ndarray) else None for cell in column]
    return cells if any(cell is not None for cell in cells) else None


def _tags_in(table: Table, name: str) -> list[Any]:
    if lists := _lists_in(table, name):
        return [cell if cell is None else [*map(str, cell)] for cell in lists]
    text = table.text(name)
    separator = next((sign for sign in "|;," if text.str.contains(sign, regex=False).any()), None)
    return [
        [*filter(None, (tag.strip(" '\"") for tag in cell.strip("[]").split(separator)))] if cell else None
        for cell in text
    ]


def _of_tags(
    table: Table, name: str, names: Sequence[str], related: Sequence[Table]
) -> tuple[Targets, np.ndarray]:
    rows = _tags_in(table, name)
    others = [_tags_in(other, other.column("y", name)) for other in related]
    tags = {tag for row in chain(rows, *others) for tag in row or ()}
    numbered = bool(tags) and all(re.fullmatch(r"\d+", tag) for tag in tags)
    classes = numbered_classes(np.array([*map(int, tags)]), table.where) if numbered else sorted(tags)
    classes = list(names) if numbered and len(names) >= len(classes) else classes
    if not classes:
        table.unclear(f"The column {name} has no labels", "y")
    places = {tag: int(tag) for tag in tags} if numbered else {tag: n for n, tag in enumerate(classes)}
    values = np.zeros((len(rows), len(classes)), np.float32)
    for number, row in enumerate(rows):
        values[number, [places[tag] for tag in row or ()]] = 1
    return Targets(values, classes), np.array([row is None for row in rows])


def _of_names(table: Table, name: str, related: Sequence[Table]) -> tuple[Targets, np.ndarray]:
    codes, cells = table.text(name).factorize()
    others = [other.text(other.column("y", name)).unique() for other in related]
    classes = sorted(set(chain(cells, *others)) - {""})
    places = {name: number for number, name in enumerate(classes)}
    numbers = np.array([places.get(cell, -1) for cell in cells])[codes]
    return Targets.of_classes(numbers.clip(0), classes), numbers < 0


def targets_in(
    table: Table, y: Columns, kind: str | None, names: Sequence[str] = (), related: Sequence[Table] = ()
) -> tuple[Targets, np.ndarray]:
    """Also says which rows have none. `names` are those of numbered classes.

    The `related` tables hold the other splits, with which names are numbered together.
    """
    what = f"the column {y} of {table.where}"
    if not isinstance(y, str):
        values = np.column_stack([table.numbers(name) for name in y])
        return targets_of(values, kind, what, y, several_columns=True)
    related = [other for other in related if other.has(y)]
    if lists := _lists_in(table, y):
        known = [np.asarray(cell) for cell in lists if cell is not None]
        alike = len({cell.shape for cell in known}) == 1 and all(cell.dtype.kind in "biuf" for cell in known)
        values = np.array(known, np.float64) if alike else np.zeros(0)
        # Whole numbers that are not all 0 and 1 are the numbers of labels.
        whole = alike and known[0].dtype.kind in "iu"
        numbers_of_labels = whole and (names or values.max(initial=0) > 1 or values[0].size < 2)
        if alike and (kind in ("float", "class") or not numbers_of_labels):
            absent = np.full(known[0].shape, np.nan)
            rows = np.array([absent if cell is None else cell for cell in lists], np.float64)
            return targets_of(rows, kind, what, names, several_columns=kind == "float")
        if kind in ("float", "class"):
            table.unclear(f"The lists in the column {y} are no {kind} target", "y")
    if lists or kind == "multilabel":
        return _of_tags(table, y, names, related)
    numbers, is_text = table.parsed(y)
    mostly_text = is_text.sum() >= np.isfinite(numbers).sum() and is_text.any()
    truths = kind != "float" and table.text(y).head(100).str.lower().isin(("true", "false")).all()
    if (kind is None and mostly_text) or (kind == "class" and is_text.any()) or truths:
        return _of_names(table, y, related)
    remedy = ", or give target='class' if these are names" * (kind is None)
    return targets_of(table.numbers(y, remedy) if is_text.any() else numbers, kind, what, names)
