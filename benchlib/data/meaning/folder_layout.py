"""Which folders of a tree are splits, which are classes, and which only wrap the others."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from benchlib.data.class_names import share_a_name
from benchlib.data.listing import Folder, Folders
from benchlib.data.split_words import (
    says_only_a_split,
    side_of,
    sides_of,
    without_split_words,
)

_FEW_OTHERS = 2  # beside more folders than this, a lone `train` is one of the classes


def split_folders(
    names: Sequence[str],
    has_subfolders: Callable[[str], bool],
    has_images: Callable[[str], bool],
    classes: Collection[str] = (),
) -> dict[str, str]:
    """Returns the side of each of one folder's subfolders, with "" for one that holds images of no split.

    The result is empty where they are classes, of which one may be `train` or `test_tube`. A name among
    the user's `classes` is never a split.
    """
    named = {name: side for name, side in zip(names, sides_of(names), strict=True) if side}
    named = {name: side for name, side in named.items() if name not in classes}
    if not named:
        return {}
    plain = [name for name in named if says_only_a_split(name)]
    patterns = [without_split_words(name) for name in named]
    paired = [name for name in named if patterns.count(without_split_words(name)) > 1]
    paired = plain if len({named[name] for name in plain}) > 1 else paired
    if len(names) - len(named) > _FEW_OTHERS and not (paired or plain):  # which spares a look into each
        return {}
    others = [name for name in names if name not in named and has_images(name)]
    if not others:
        are_splits = bool(paired or plain) or all(map(has_subfolders, named))
    elif len({named[name] for name in paired}) > 1:
        are_splits = len(others) <= len(named) or all(map(has_subfolders, paired))
    else:
        are_splits = len(others) <= _FEW_OTHERS and any(map(has_subfolders, plain))
    return named | dict.fromkeys(others, "") if are_splits else {}


@dataclass(frozen=True)
class Layout:
    """What each of `Folders.paths` means."""

    sides: list[str] | None  # None unless the folders tell several splits, or a split and strays, apart
    only_side: str  # that a folder around all samples names
    paths: list[Folder]  # without the folders that name splits
    holds_samples: list[bool]


def _without_level(path: Folder, level: int, used: Collection[Folder]) -> Folder:
    """Returns a path without one of its folders.

    Also drops a repeat of that folder, which archives leave as in `seg_train/seg_train/cat`.
    """
    repeats = len(path) > level + 1 and path[level] == path[level + 1] and path[: level + 2] not in used
    return path[:level] + path[level + 1 + repeats :]


def _splits_at(level: int, used: list[Folder], is_first: bool, classes: Collection[str]) -> dict[str, str]:
    names = list(dict.fromkeys(path[level] for path in used if len(path) > level))
    if not is_first:  # below the classes, as in cat/train, nothing but splits will do
        sides = {name: side_of(name) for name in names if says_only_a_split(name) and name not in classes}
        return sides if len(sides) == len(names) and len(set(sides.values())) > 1 else {}
    nested = {path[level] for path in used if len(path) > level + 1}
    return split_folders(names, nested.__contains__, lambda name: True, classes)


def read_layout(folders: Folders, known_side: str, classes: Collection[str] = ()) -> Layout:
    """Finds the splits among `folders`. `known_side` is what the name of their file or folder says."""
    holds = folders.holds_samples
    used = [path for path, holds_some in zip(folders.paths, holds, strict=True) if holds_some and path]
    shared = 0  # the levels at which all samples lie in one folder
    while used and all(len(path) > shared and path[shared] == used[0][shared] for path in used):
        shared += 1
    for level in range(shared, max(map(len, used), default=0)):
        if found := _splits_at(level, used, level == shared, classes):
            sides = [found.get(path[level], "") if len(path) > level else "" for path in folders.paths]
            with_samples = set(used)
            below = [
                _without_level(path, level, with_samples)
                if side or holds_some
                else ()  # no class lies in annotations/
                for path, side, holds_some in zip(folders.paths, sides, holds, strict=True)
            ]
            return Layout(sides, "", below, holds)

    paths, only_side = folders.paths, ""
    for level in reversed(range(max(0, shared - 2), shared)):
        name, is_last = used[0][level], all(len(path) == level + 1 for path in used)
        side = side_of(name) if folders.is_tree or says_only_a_split(name) else ""
        is_a_class = name in classes or (
            is_last and (known_side not in ("", side) or not says_only_a_split(name))
        )
        if side and not is_a_class:
            only_side = only_side or side
            paths = [path[:level] + path[level + 1 :] for path in paths]
    return Layout(None, only_side, paths, holds)


def class_level(trees: Sequence[Sequence[Folder]]) -> int:
    """Returns how many folders only wrap the classes. Each tree has a split's folders that hold images.

    The first tree is the training split's. Another one has a say only where it shares a name with that.
    """
    level = 0
    while True:
        names = [{path[level] for path in tree if len(path) > level} for tree in trees]
        related = set().union(*(some for some in names if share_a_name([*some], [*names[0]])))
        if len(related) > 1:
            return level
        if not related or any(len(path) == level + 1 for path in trees[0]):
            return 0
        level += 1
