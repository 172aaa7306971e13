"""Image files whose names and targets are in a table."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import numpy as np

from benchlib.errors import BenchlibError
from benchlib.sources.folder import has_image_extension, subfolders, warn_if_all_are_training_images
from benchlib.sources.image_files import ImageFiles
from benchlib.sources.left_out import without_rows
from benchlib.sources.options import SPLIT_FOLDERS, SPLIT_NAMES, SourceOptions
from benchlib.sources.remote.path import RemotePath, is_remote
from benchlib.sources.table_targets import target_columns, targets_in
from benchlib.sources.tables import Table, is_frame, read_table
from benchlib.sources.targets import Targets

_SPLIT_WORD = re.compile(
    rf"(?<![a-z])({'|'.join(sorted(SPLIT_NAMES, reverse=True))})(?![a-z])", re.IGNORECASE
)
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_PROBED_ROWS, _PROBED_FOLDERS = 20, 100


class _Listing:
    """One folder's files. Listing them is much quicker than asking for each."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._names = folder, set[str]()
        with suppress(OSError, ValueError):
            self._names = {e.name for e in folder.iterdir()} if is_remote(folder) else set(os.listdir(folder))
        # In most large sets all files share it, and then an id needs no table of stems.
        ending = os.path.splitext(next(iter(self._names), ""))[1]
        shared = has_image_extension(ending) and all(map(str.endswith, self._names, repeat(ending)))
        self._ending = ending if shared else "/"

    def quickly(self, ids: Iterable[str]) -> list[str | None]:
        names, ending = self._names, self._ending
        return [name if (name := id + ending) in names else None for id in ids]

    @cached_property
    def _by_stem(self) -> dict[str, str]:
        """Empty where two images share it."""
        images = {
            ending
            for ending in {name.rpartition(".")[2] for name in self._names}
            if has_image_extension(f".{ending}")
        }
        found: dict[str, str] = {}
        for name in self._names:
            stem, _, ending = name.rpartition(".")
            if ending in images:
                found[stem] = "" if stem in found else name
        return found

    @cached_property
    def _by_number(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for stem, name in self._by_stem.items():
            if stem.isdigit():
                found[stem.lstrip("0")] = "" if stem.lstrip("0") in found else name
        return found

    def find(self, id: str, loosely: bool) -> str | None:
        """`loosely` allows for leading zeros that a spreadsheet has dropped."""
        if "." not in id and id + self._ending in self._names:
            return id + self._ending
        if id in self._names and ("." in id or id not in self._by_stem):
            return id if "." in id or (self._folder / id).is_file() else None
        found = self._by_stem.get(id)
        found = self._by_number.get(id.lstrip("0")) if found is None and loosely and id.isdigit() else found
        if found == "":
            raise BenchlibError(f"Several images in {self._folder} fit the id {id}. Give their whole names.")
        return found


class _Finder:
    def __init__(self, root: Path) -> None:
        self.root, self._listings = root, dict[str, _Listing]()

    def find(self, id: str, loosely: bool = True) -> str | None:
        folder, slash, name = id.rpartition("/")
        if (listing := self._listings.get(folder + slash)) is None:
            listing = self._listings[folder + slash] = _Listing(self.root / (folder + slash))
        return (found := listing.find(name, loosely)) and folder + slash + found

    def find_all(self, ids: list[str]) -> list[str | None]:
        """Most often each id is the stem of a file in the root, and that is looked up first."""
        if isinstance(self.root, RemotePath) and "/" in ids[0]:
            self.root.list_all()
        self.find(ids[0])
        found = (
            self._listings[""].quickly(ids) if "" in self._listings and "." not in ids[0] else repeat(None)
        )
        return [name or self.find(id) for name, id in zip(found, ids, strict=False)]


def _ids(table: Table, column: str) -> list[str]:
    return table.text(column).str.replace("\\", "/", regex=False).tolist()


def _places(table: Table, columns: Sequence[str], roots: Sequence[Path]) -> list[tuple[_Finder, str]]:
    """The folders and columns with which the first rows lead to the most files."""
    first = Table(table.frame[:: -(-len(table) // _PROBED_ROWS)], table.where)
    ids, finders = {column: set(_ids(first, column)) for column in columns}, [*map(_Finder, roots)]
    for loosely in (False, True):
        hits = {(f, c): sum(bool(f.find(id, loosely)) for id in ids[c]) for f in finders for c in columns}
        if most := max(hits.values(), default=0):
            return [place for place, count in hits.items() if count == most]
    return []


def _find_images(table: Table, options: SourceOptions, home: Path, is_root: bool) -> tuple[_Finder, str]:
    """Unless `home` is given as the root, the images may also be up to two folders below it."""
    named = {table.column("y", y) for y in np.atleast_1d(options.y or ()).tolist()}
    columns = (
        [table.column("x", options.x)]
        if options.x is not None
        else [c for c in table.columns if c not in named]
    )
    places, folders = _places(table, columns, [home]), [home]
    for _ in range(0 if is_root else 2):
        if not places:
            folders = list(islice((f / name for f in folders for name in subfolders(f)), _PROBED_FOLDERS))
            places = _places(table, columns, folders)
    if not places:
        example = f" such as {_ids(table, columns[0])[0]!r}" * (len(columns) == 1)
        table.unclear(f"root= must be the folder of the images. No files{example} in {home} are named", "x")
    word = _SPLIT_WORD.search(Path(table.where).name)
    places = [
        p for p in places if word and word[0].lower() in str(p[0].root.relative_to(home)).lower()
    ] or places
    if len(roots := dict.fromkeys(str(finder.root) for finder, _ in places)) > 1:
        raise BenchlibError(
            f"The images of {table.where} could be in {' or '.join(roots)}. Choose with root=."
        )
    if len(places) > 1:
        places = [
            p for p in places if re.search("image|img|file|path", p[1], re.I) and "mask" not in p[1].lower()
        ]
    return places[0] if len(places) == 1 else table.unclear("Several columns could name the images", "x")


def _split_column(table: Table) -> str | None:
    named = (name for name in table.columns if name.lower() in ("split", "set", "subset", "partition"))
    return next((name for name in named if table.text(name).str.lower().isin(SPLIT_NAMES).any()), None)


def _rows_of_split(table: Table, column: str, split: str) -> np.ndarray:
    sides = table.text(column).str.lower()
    if not (known := sides.isin(SPLIT_NAMES).to_numpy(bool)).all():
        first = int(known.argmin())
        raise BenchlibError(
            f"The {column} in {table.row(first)} is {sides.iloc[first]!r}. Give train, val or test."
        )
    for name in SPLIT_FOLDERS[split]:
        if (rows := (sides == name).to_numpy(bool)).any():
            return rows
    raise BenchlibError(f"{table.where} has no rows for split={split!r}, only: {', '.join(sides.unique())}.")


def _other_splits(path: Path) -> list[Table]:
    """train.csv beside val.csv, or train/metadata.csv beside val/metadata.csv."""
    varies = path.parent if path.name in _METADATA else path
    if not _SPLIT_WORD.search(varies.name):
        return []
    pattern = _SPLIT_WORD.sub("/", varies.name)
    others = [p for p in varies.parent.iterdir() if p != varies and _SPLIT_WORD.sub("/", p.name) == pattern]
    tables = []
    for other in sorted(others):
        with suppress(BenchlibError):  # it will say so when it is loaded itself
            tables.append(read_table(other / path.name if varies != path else other))
    return tables


def metadata_in(root: Path, options: SourceOptions) -> Path | None:
    """Hugging Face's convention. Class folders keep their labels, unless a column is asked for."""
    splits = {name.lower(): root / name for name in subfolders(root)}
    folder = next((splits[name] for name in SPLIT_FOLDERS[options.split] if name in splits), root)
    found = next((f / name for f in (folder, root) for name in _METADATA if (f / name).is_file()), None)
    asked = any(value is not None for value in (options.x, options.y, options.target, options.group))
    if found is None or not (asked or not (options.unlabelled or len(subfolders(folder)) > 1)):
        return None
    return found


def open_image_table(source: Any, root: Path | None, options: SourceOptions) -> ImageFiles:
    """`source` is a file or a DataFrame."""
    table, path = read_table(source), None if is_frame(source) else source
    if any(has_image_extension(name) for name in table.columns):
        raise BenchlibError(f"{table.where} has no header. Start it with a line that names the columns.")
    finder, x = _find_images(table, options, root or (path.parent if path else Path.cwd()), root is not None)
    split, group = _split_column(table), options.group and table.column("group", options.group)
    targets, empty = Targets.unlabelled(len(table)), np.zeros(len(table), bool)
    if not options.unlabelled:
        y = target_columns(table, options.y, {x, split or x, group or x})
        targets, empty = targets_in(table, y, options.target, related=_other_splits(path) if path else ())
    ids = _ids(table, x)
    names = finder.find_all(ids)
    wanted = np.ones(len(table), bool)
    if split:
        wanted = _rows_of_split(table, split, options.split)
    elif path and path.name in _METADATA and path.parent.name.lower() not in SPLIT_NAMES:
        folders = np.array([id.partition("/")[0].lower() for id in ids])
        if np.isin(folders, list(SPLIT_NAMES)).all():
            wanted = _rows_of_split(
                Table(table.frame.assign(split=folders), table.where), "split", options.split
            )
        else:
            warn_if_all_are_training_images(path.parent, options.split)
    elif path:
        warn_if_all_are_training_images(path.parent if path.name in _METADATA else path, options.split)

    def problem(row: int) -> str:
        return f"{table.row(row)} " + (
            "has no target" if names[row] else f"names {ids[row]!r}, which is not in {finder.root}"
        )

    files = ImageFiles.named(finder.root, [name or "" for name in names], targets, exif=options.exif)
    files.groups = table.text(group).to_numpy(object) if group else None
    files.y = "" if options.unlabelled else str(y)
    files.x = x
    bad = wanted & (empty | np.array([name is None for name in names]))
    return without_rows(files, bad, problem, options.on_error, wanted)
