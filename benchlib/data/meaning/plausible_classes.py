"""Refuses to take cells for classes where they more likely are something else. `target="class"` overrules."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from benchlib.base.errors import BenchlibError, excerpt
from benchlib.data.class_names import plain_spelling
from benchlib.data.meaning.label_column import is_like_a_label, words_of

_FILE_NAME = re.compile(r"\.(jpe?g|png|tiff?|bmp|gif|webp|np[yz]|txt|json|xml|h5|mat|nii|gz)$", re.IGNORECASE)
_QUANTITY = re.compile(r"[$€£¥]|[-+]?\d++[.,:/ -]?\d*+ ?[^\d\s]{0,4}$|\d{4}-\d\d-\d\d")
_MEASURES = {
    "age", "year", "years", "price", "cost", "count", "weight", "height", "width", "length", "size", "mass",
    "temperature", "distance", "duration", "angle", "score",
}  # fmt: skip
_CLASS_WORDS = {"cls", "class", "classes", "category"}
_CAPTION_WORDS = 4
_MANY_ROWS = 10
_SMALL_NUMBER = 16  # below it, whole numbers pass for classes however few of them occur
_MANY_CLASSES = 1000


def _most(names: Sequence[str], holds: Callable[[str], object]) -> bool:
    return 2 * sum(bool(holds(name)) for name in names) > len(names)


def _doubt_about_names(names: Sequence[str], rows: int, column: str) -> str | None:
    some, hardly_repeat = names[:1000], 2 * len(names) > rows > 2
    if _most(some, _FILE_NAME.search):
        return f"the names of files, such as {excerpt(names[0])}"
    if _most(some, lambda name: name.startswith(("{", "["))):
        return f"lists or JSON, such as {excerpt(names[0])}"
    if hardly_repeat and _most(some, lambda name: len(name.split()) >= _CAPTION_WORDS):
        return f"captions, such as {excerpt(names[0])}"
    if hardly_repeat and _most(some, _QUANTITY.match):
        return f"measurements, such as {excerpt(names[0])}"
    if len(names) > 0.9 * rows and rows >= _MANY_ROWS and not is_like_a_label(column):
        return "ids, since hardly any comes twice"
    spellings: dict[str, str] = {}
    for name in names:
        other = spellings.setdefault(name.casefold().rstrip(".,;:!"), name)
        if other != name:
            return f"several spellings of one class, such as {excerpt(other)} and {excerpt(name)}"
    return None


def check_names_are_classes(names: Sequence[str], rows: int, column: str, where: str) -> None:
    """Raises if a column's cells look like no classes. `names` are the distinct cells of that many rows."""
    if doubt := _doubt_about_names(list(dict.fromkeys(map(plain_spelling, names))), rows, column):
        raise BenchlibError(
            f"The cells of {column} in {where} look like {doubt}. Mend them, or choose another column with "
            "y=. If each one is a class, give target='class'."
        )


def check_numbers_are_classes(numbers: np.ndarray, column: str, where: str) -> None:
    """Class numbers start near 0, and do not leave most numbers unused."""
    distinct, words = np.unique(numbers[numbers >= 0]), set(words_of(column))
    if not len(distinct):
        return
    low, high = int(distinct[0]), int(distinct[-1])
    is_measure = bool(words & _MEASURES) and not is_like_a_label(column)
    starts_late = high >= _SMALL_NUMBER and low > 1 + min(high / 8, 5 * high / len(distinct))
    is_sparse = high > _MANY_CLASSES and len(distinct) < high / 10
    if is_measure or is_sparse or (starts_late and not words & _CLASS_WORDS):
        raise BenchlibError(
            f"{column} in {where} has {len(distinct):,} different whole numbers from {low:,} to {high:,}, "
            "which look like measurements or ids. Give target='float' for measurements, target='class' for "
            "class numbers, or classes=[...] to number them from 0."
        )
