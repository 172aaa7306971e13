"""The files and folders that make up a source or lie beside it, and the split that each one's name says."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchlib.base.errors import BenchlibError
from benchlib.data.remote.path import is_remote
from benchlib.data.split_words import (
    SPLIT_WORD,
    SPLIT_WORDS,
    says_only_a_split,
    side_of,
    sides_in,
    sides_of,
    without_split_words,
)

_LEVELS = 3  # a path's last names that may say its split, as in val/images/labels.csv
_MOST_WORDS = 3  # in a lone folder's name that says a split. A longer one describes what it is for
_WORD = re.compile(r"[^\W\d_]+")
_SERIAL = re.compile(r"[0-9a-f]{8,}|\d+")  # a shard's number, or the hash that Hugging Face adds


@dataclass(frozen=True)
class Part:
    """A file or a folder that a format can list."""

    path: Path
    side: str = ""
    x: str | None = None  # one of several sets of images in the file


def _names_in(folder: Path, name: str) -> list[str]:
    """Returns the names beside `name`. Where a server lists none, it is asked for each split word."""
    with suppress(OSError, BenchlibError):
        names = [path.name for path in folder.iterdir()] if is_remote(folder) else os.listdir(folder)
        if name in names or not is_remote(folder):
            return names
    found = []
    for guess in {SPLIT_WORD.sub(word, name) for word in SPLIT_WORDS}:
        with suppress(OSError, BenchlibError):
            if (folder / guess).exists():
                found.append(guess)
    return found


def _pattern(name: str, is_numbered: bool) -> str:
    """Returns what the names of all splits share. Numbers before the split word are the dataset's own."""
    start, mark, rest = without_split_words(name).partition("/")
    if not mark:
        return _SERIAL.sub("#", start) if is_numbered else start
    return f"{start}/{_SERIAL.sub('#', rest)}".lower()


def _names_like(name: str, folder: Path, is_file: bool) -> list[str]:
    """Returns the names in `folder` that differ from `name` only in their split, or are further shards."""
    pattern, ending = _pattern(name, is_file), os.path.splitext(name)[1] if is_file else ""
    names = [other for other in _names_in(folder, name) if other.endswith(ending)]
    alike = sorted(other for other in names if _pattern(other, is_file) == pattern)
    if is_file and any(re.search(r"(?<!\d)0", os.path.splitext(other)[0]) for other in alike):
        return alike  # shards count from 0
    # train_10.csv goes with val_10.csv and not with val_100.csv, but train2014 goes with val2017.
    exact = [other for other in alike if without_split_words(other) == without_split_words(name)]
    if any(sides_in(other) != sides_in(name) for other in exact):
        return exact
    return [other for other in alike if other == name or sides_in(other) != sides_in(name)]


def siblings_of(path: Path, is_file: bool) -> list[Path]:
    """Returns the paths of the other splits and shards: val.h5 for train.h5, and d/val for d/train."""
    levels = [place for place in [path, *path.parents][:_LEVELS] if place != place.parent]
    while levels and not sides_in(levels[-1].name):
        levels.pop()
    if not levels:
        return []
    found = [levels[-1].parent]
    for place in reversed(levels):
        is_last = is_file and place == path
        found = [folder / name for folder in found for name in _names_like(place.name, folder, is_last)]
    return [other for other in found if other != path]


def _below_common_folder(paths: Sequence[Path]) -> list[tuple[str, str]]:
    """Returns each path's folder from where the paths part, and its name."""
    folders = [str(path.parent).split("/") for path in paths]
    shared = len(os.path.commonprefix(folders))
    return [("/".join(folder[shared:]), path.name) for folder, path in zip(folders, paths, strict=True)]


def with_sides(paths: Sequence[Path]) -> list[Part]:
    """Returns the paths with the split that their folders say, or else their names."""
    folders, names = zip(*_below_common_folder(paths), strict=True)
    by_folder, by_name = sides_of(folders), sides_of(names)
    return [Part(path, one or other) for path, one, other in zip(paths, by_folder, by_name, strict=True)]


def parts_and_siblings(paths: Sequence[Path], source: Path, are_files: bool) -> tuple[list[Part], list[Part]]:
    """Returns the parts of a source, and those beside it that hold its other splits."""
    own = with_sides(paths)
    beside: dict[Any, None] = {}
    for example in {_pattern(path.name, are_files): path for path in paths}.values():
        beside |= dict.fromkeys(siblings_of(example, are_files))
    others = sorted(beside.keys() - set(paths))
    every = with_sides([*paths, *others])
    if len({part.side for part in own}) == 1 and len({part.side for part in every[: len(own)]}) == 1:
        own = every[: len(own)]  # the siblings show which word, of a folder or of the name, says the split
    if not (are_files or others) and len(_WORD.findall(source.name)) > _MOST_WORDS:
        return [Part(source)], []
    if not any(part.side for part in own):
        folder = paths[0].parent
        # A folder called test or dev is as often somebody's place to work.
        in_val = says_only_a_split(folder.name) and side_of(folder.name) == "val"
        side = side_of(source.name) if len(_WORD.findall(source.stem)) <= _MOST_WORDS else ""
        side = side or ("val" if in_val else "")
        own = [Part(part.path, side) for part in own]
    return own, every[len(own) :]
