"""Which names are the same class, and which number each class gets."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from benchlib.base.errors import BenchlibError, excerpt

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u2060\ufeff"))


def plain_spelling(name: str) -> str:
    """Returns `name` in one Unicode form and with plain spaces, so that names which look alike are equal."""
    return " ".join(unicodedata.normalize("NFC", name).translate(_INVISIBLE).split())


def share_a_name(names: Sequence[str], others: Sequence[str]) -> bool:
    return not set(map(plain_spelling, names)).isdisjoint(map(plain_spelling, others))


def all_classes(found: Sequence[Sequence[str]], stored: Sequence[Sequence[str]]) -> list[str]:
    """Returns the classes of all splits in their order. Each argument starts with the training split.

    `found` has names that were found in cells or folders, and `stored` has lists that files store.
    Classes are sorted, unless a stored list has an order of its own. Any others then follow that list.
    """
    longest = max(stored, key=len, default=[])
    if not found and all(list(names) == list(longest[: len(names)]) for names in stored):
        return list(longest)
    spellings: dict[str, str] = {}
    for names in (*stored, *found):
        for name in names:
            spellings.setdefault(plain_spelling(name), name)
    ordered = next((names for names in stored if list(names) != sorted(names)), [])
    first = [spellings.pop(key) for key in dict.fromkeys(map(plain_spelling, ordered))]
    return first + sorted(spellings.values())


def class_numbers(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Returns the number of each name among `classes`, or -1 where it is none of them."""
    if list(names) == list(classes[: len(names)]):  # also where a name comes twice, as ImageNet's crane
        return np.arange(len(names))
    numbers = {plain_spelling(name): number for number, name in enumerate(classes)}
    return np.array([numbers.get(plain_spelling(name), -1) for name in names], np.int64)


def checked_classes(given: object) -> tuple[str, ...]:
    """Returns the argument `classes` as names."""
    if isinstance(given, str | bytes | set | frozenset) or not hasattr(given, "__iter__"):
        raise BenchlibError(f"classes={excerpt(given)} is not valid. Give a list of names, in their order.")
    if isinstance(given, dict):  # torchvision's class_to_idx
        if sorted(given.values()) != list(range(len(given))):
            raise BenchlibError("classes is not valid. Give a list of names, in their order.")
        given = sorted(given, key=given.__getitem__)
    names = tuple(str(name) for name in given)
    if not names:
        raise BenchlibError("classes is empty. Give the names of the classes, or leave it out.")
    return names
