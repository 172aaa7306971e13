"""The words that name a split, in the names of files and folders, and in cells."""

import re
from collections.abc import Sequence

SPLITS = ("train", "val", "test")
# The words of one side are spellings of the same thing. A source may have both a dev and an eval side.
_SIDE_OF_WORD = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "dev",
    "eval": "eval",
    "evaluation": "eval",
    "test": "test",
    "testing": "test",
}
SPLIT_OF_SIDE = {"train": "train", "val": "val", "dev": "val", "eval": "val", "test": "test"}
SIDES = ("", *SPLIT_OF_SIDE)  # the first is that of a sample which is in no split
SPLIT_WORDS = tuple(_SIDE_OF_WORD)

_CAMEL_HUMP = r"(?<=[a-z])(?=[A-Z])"
SPLIT_WORD = re.compile(
    rf"(?:(?<![^\W\d_])|{_CAMEL_HUMP})"
    rf"(?i:({'|'.join(sorted(SPLIT_WORDS, reverse=True))})(?:set|data)?)"
    rf"(?:(?![^\W\d_])|{_CAMEL_HUMP})"
)
_FILLING = re.compile(r"images?|imgs?|data|set|split|[\W\d_]", re.IGNORECASE)


def sides_in(name: str) -> tuple[str, ...]:
    """Returns the side of each whole word in `name` that names a split."""
    lower = name.lower()
    if not ("train" in lower or "val" in lower or "test" in lower or "dev" in lower):  # much quicker
        return ()
    return tuple(_SIDE_OF_WORD[word.lower()] for word in SPLIT_WORD.findall(name))


def side_of(name: str) -> str:
    """Returns the side that `name` says, or "" if it says none or several."""
    sides = set(sides_in(name))
    return sides.pop() if len(sides) == 1 else ""


def says_only_a_split(name: str) -> bool:
    """Returns True for names such as `val`, `train2017` and `test_images`, and False for `bullet_train`."""
    return bool(side_of(name)) and not _FILLING.sub("", SPLIT_WORD.sub("", name))


def sides_of(names: Sequence[str]) -> list[str]:
    """Returns the side of each of a set's names. A word that all share, as in `road-val-*`, says nothing."""
    words = [sides_in(name) for name in names]
    for end in (0, -1):
        while words and all(len(sides) > 1 and sides[end] == words[0][end] for sides in words):
            if len(set(words)) == 1:
                break
            words = [sides[1:] if end == 0 else sides[:-1] for sides in words]
    return [sides[0] if len(set(sides)) == 1 else "" for sides in words]


def without_split_words(name: str) -> str:
    """Returns `name` with a slash for each split word, which makes the names of all splits equal."""
    return SPLIT_WORD.sub("/", name)
