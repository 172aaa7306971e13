"""Which column holds the labels, where the user has not said."""

import re
from collections.abc import Collection

import numpy as np

from benchlib.data.columns import Column, Columns

_LABEL_WORDS = {
    "label", "labels", "lbl", "lbls", "class", "classes", "cls", "target", "targets", "category",
    "categories", "species", "breed", "diagnosis",
}  # fmt: skip
_ENDINGS = {"id", "ids", "idx", "index", "name", "names", "num", "number", "str", "text"}  # as in class_id
_LIKE_A_LABEL = re.compile(r"label|lbl|class|target|categor|(?<![a-z])y(?![a-z])", re.IGNORECASE)
_ID_WORDS = {"id", "ids", "uid", "uids", "uuid", "idx", "index", "indices", "inx", "key", "keys"}


def words_of(name: str) -> list[str]:
    """Returns the words of a column's name in lower case, without the groups that an HDF5 path has."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.rpartition("/")[2])]


def is_called_label(name: str) -> bool:
    """Returns True for names such as `label`, `fine_label` and `ClassId`, and False for `label_source`."""
    words = words_of(name)
    if len(words) > 1 and words[-1] in _ENDINGS:
        words.pop()
    return bool(words) and words[-1] in _LABEL_WORDS


def is_like_a_label(name: str) -> bool:
    return is_called_label(name) or bool(_LIKE_A_LABEL.search(name.rpartition("/")[2]))


def group_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns True if two labellings put the same samples together, whatever they call the groups."""
    pairs = np.unique(np.column_stack([first, second]), axis=0)
    return len(pairs) == len(np.unique(first)) == len(np.unique(second))


def _say_the_same(first: Column, second: Column) -> bool:
    if any(column.holds_lists or column.values.ndim > 1 for column in (first, second)):
        return False
    return group_alike(first.values, second.values)


def named_label_column(columns: Columns, taken: Collection[str]) -> str | None:
    """Returns the column that is named like labels or has class names. Refuses where two of them differ."""
    free = [name for name in columns.names if name not in taken]
    candidates = [name for name in free if is_called_label(name) or name in columns.with_class_names]
    candidates = candidates or [name for name in free if is_like_a_label(name)]
    if not candidates:
        return None
    # A class's number and its name are one label. The stored number then stays, so `label` comes first.
    best = min(candidates, key=lambda name: (len(words_of(name)), "label" not in name.lower()))
    if not all(_say_the_same(columns[best], columns[name]) for name in candidates if name != best):
        columns.refuse("Several columns could be the target", "y", candidates)
    return best


def only_other_column(columns: Columns, taken: Collection[str]) -> str:
    """Returns the one column that is neither `taken` nor named like ids. Refuses if there is not just one."""
    free = [name for name in columns.names if name not in taken]
    candidates = [name for name in free if not _ID_WORDS.intersection(words_of(name))]
    if len(candidates) > 1:
        columns.refuse("Several columns could be the target", "y", candidates)
    if not candidates:
        columns.refuse("Without unlabelled=True there must be labels, and nothing looks like them", "y")
    return candidates[0]
