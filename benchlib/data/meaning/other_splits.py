"""The labels of the splits that are not being loaded, which have a say in the classes."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from benchlib.base.errors import BenchlibError
from benchlib.data.listing import Listing
from benchlib.data.meaning.listed import Listed
from benchlib.data.meaning.parts import Part
from benchlib.data.options import SourceOptions
from benchlib.data.split_words import SPLIT_WORD, side_of

# Class numbers mean the same in every split. Larger splits than this are not read just to count them.
_MOST_BYTES_FOR_A_COUNT = 1 << 30

Lister = Callable[[Sequence[Path], SourceOptions], Listing]


@dataclass(frozen=True)
class SourceParts:
    """A source as its format sees it: parts that can be listed, and their siblings."""

    path: Path
    own: Sequence[Part]
    beside: Sequence[Part]
    list_samples: Lister
    list_labels: Lister  # may leave out the samples
    are_shards: bool = False  # whether the parts of one split make one listing
    is_named_split: bool = True  # False for a folder whose splits lie inside it

    def groups(self, parts: Sequence[Part]) -> list[list[Part]]:
        """Returns the parts of each listing."""
        if not self.are_shards:
            return [[part] for part in parts]
        return [[*group] for _, group in groupby(sorted(parts, key=lambda p: p.side), lambda p: p.side)]


def _word_of(part: Part) -> str | None:
    """Returns the part's split word as it is spelt there."""
    for name in (part.x or "", part.path.name, *(folder.name for folder in [*part.path.parents][:2])):
        for word in SPLIT_WORD.findall(name):
            if side_of(word) == part.side:
                return str(word)
    return None


def _for_split(names: Any, word: str | None) -> Any:
    """Makes val/labels of train/labels."""
    if isinstance(names, str) and word:
        return SPLIT_WORD.sub(lambda found: word + found[0][len(found[1]) :], names)
    return names


def _attempts(part: Part, own: Listed, own_y: Any) -> Iterator[SourceOptions]:
    """Yields ways to read another split.

    The other split's columns may be named as ours, named for that split, or left to be found.
    """
    options, word = replace(own.options, group=None, val_fraction=None, swmr=False), _word_of(part)
    y = options.y or own_y
    yield replace(options, x=part.x or _for_split(options.x, word), y=_for_split(y, word))
    yield replace(options, x=part.x or options.x, y=y)
    yield replace(options, x=part.x or options.x)


def _is_worth_reading(parts: Sequence[Part], own: Listed, names: tuple[str, ...] | None) -> bool:
    if names is None or own.options.target == "multilabel":
        return True
    column = own.columns[names[0]]
    if column.class_names or column.holds_lists or column.parsed[1].any():
        return True
    with suppress(OSError):
        return sum(part.path.stat().st_size for part in parts) <= _MOST_BYTES_FOR_A_COUNT
    return False


def other_splits(source: SourceParts, parts: Sequence[Part], own: Listed) -> Iterator[Listed]:
    """Lists those parts. One that cannot be listed has no say, and is refused when it is loaded itself."""
    names = own.target_names()
    if own.options.classes or own.options.target == "float" or not _is_worth_reading(parts, own, names):
        return
    has_class_names = names is not None and bool(own.columns[names[0]].class_names)
    for group in source.groups(parts):
        paths = [part.path for part in (group[:1] if has_class_names else group)]  # each shard has them all
        for options in dict.fromkeys(_attempts(group[0], own, names and names[0])):
            try:
                with warnings.catch_warnings(action="ignore"):
                    other = Listed(source.list_labels(paths, options), options, group[0].side)
                    other.target_names()
            except (BenchlibError, OSError):
                continue
            yield other
            break
