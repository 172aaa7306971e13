"""Image files whose names and targets are in a table."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any

import numpy as np

from benchlib.base.errors import BenchlibError, excerpt
from benchlib.data.annotations.cells import MASK_FILES, Annotations, FileCells
from benchlib.data.class_names import plain_spelling
from benchlib.data.columns import Column, Columns
from benchlib.data.folder import has_image_extension, subfolders
from benchlib.data.image_files import ImageFiles
from benchlib.data.listing import Folders, Listing
from benchlib.data.options import SourceOptions
from benchlib.data.remote.client import Refused
from benchlib.data.remote.path import RemotePath, is_remote
from benchlib.data.split_words import says_only_a_split, side_of, sides_in
from benchlib.data.tables import Table, is_frame, read_table
from benchlib.data.targets import Targets

ROBOFLOW_TABLE = "_classes.csv"
_PROBED_ROWS, _PROBED_FOLDERS = 20, 100
_USUAL_ENDINGS = (".jpg", ".png", ".jpeg", ".JPEG", ".webp")


class _FolderNames:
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
        """The name of the image with each stem. It is empty where two images share one."""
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

    @cached_property
    def _by_spelling(self) -> dict[str, str]:
        stems = {plain_spelling(stem): name for stem, name in self._by_stem.items()}
        return stems | {plain_spelling(name): name for name in self._names}

    def spelling_of(self, name: str) -> str:
        """Returns that name of a subfolder as it is spelt on disk."""
        return name if name in self._names else self._by_spelling.get(plain_spelling(name), name)

    def find(self, id: str, loosely: bool) -> str | None:
        """Returns the file's name for an id.

        `loosely` allows for a number as a spreadsheet writes it, and for another Unicode form.
        """
        if "." not in id and id + self._ending in self._names:
            return id + self._ending
        if id in self._names and ("." in id or id not in self._by_stem):
            return id if "." in id or (self._folder / id).is_file() else None
        found = self._by_stem.get(id)
        if found is None and loosely:
            number = id.removesuffix(".0")
            found = (
                self._by_number.get(number.lstrip("0"))
                if number.isdigit()
                else self._by_spelling.get(plain_spelling(id))
            )
        if found == "":
            raise BenchlibError(f"Several images in {self._folder} fit the id {id}. Give their whole names.")
        return found


class _Finder:
    def __init__(self, root: Path) -> None:
        self.root, self._listings = root, dict[str, _FolderNames]()
        self._spellings: dict[str, str] = {}

    def _names_in(self, folder: str) -> _FolderNames:
        if folder not in self._listings:
            self._listings[folder] = _FolderNames(self.root / folder)
        return self._listings[folder]

    def _on_disk(self, folder: str) -> str:
        """Returns a folder's path as it is spelt on disk, which may be in another Unicode form."""
        spelt = ""
        for name in folder.split("/")[:-1]:
            spelt += (
                name if name.isascii() and " " not in name else self._names_in(spelt).spelling_of(name)
            ) + "/"
        return spelt

    def find(self, id: str, loosely: bool = True) -> str | None:
        folder, slash, name = id.rpartition("/")
        folder += slash
        if folder not in self._spellings:
            self._spellings[folder] = self._on_disk(folder)
        folder = self._spellings[folder]
        return (found := self._names_in(folder).find(name, loosely)) and folder + found

    def find_all(self, ids: list[str]) -> list[str | None]:
        """Returns the file for each id.

        Most often each id is the stem of a file in the root, and that is looked up first.
        """
        if isinstance(self.root, RemotePath) and "/" in ids[0]:
            self.root.list_all()
        self.find(ids[0])
        found = (
            self._listings[""].quickly(ids) if "" in self._listings and "." not in ids[0] else repeat(None)
        )
        return [name or self.find(id) for name, id in zip(found, ids, strict=False)]


class _Prober:
    """Finds files below a URL whose folders cannot be listed, by asking the server for each name."""

    def __init__(self, root: RemotePath) -> None:
        self.root: Any = root
        self._endings = list(_USUAL_ENDINGS)

    def find_all(self, ids: list[str]) -> list[str | None]:
        found: dict[str, str] = {}
        for ending in ["", *self._endings]:
            wanted = {
                id: id + ending for id in ids if id and id not in found and has_image_extension(id + ending)
            }
            wanted = {id: name for id, name in wanted.items() if not (ending and has_image_extension(id))}
            self.root.bucket.look_up_all(
                [(self.root / name).key for name in wanted.values()], may_be_refused=True
            )
            if here := {id: name for id, name in wanted.items() if (self.root / name).is_file()}:
                found |= here
                self._endings.sort(key=lambda other: other != ending)
        return [*map(found.get, ids)]

    def find(self, id: str, loosely: bool = True) -> str | None:
        return self.find_all([id])[0]


Finder = _Finder | _Prober


def _finder_in(root: Path) -> Finder:
    if isinstance(root, RemotePath):
        with suppress(Refused):
            if any(root.iterdir()):
                return _Finder(root)
        return _Prober(root)
    return _Finder(root)


def _ids(table: Table, column: str) -> list[str]:
    return table.text(column).str.replace("\\", "/", regex=False).tolist()


def _places(table: Table, columns: Sequence[str], roots: Sequence[Path]) -> list[tuple[Finder, str]]:
    """Returns the folders and columns with which the first rows lead to the most files."""
    first = Table(table.frame[:: -(-len(table) // _PROBED_ROWS)], table.where)
    ids, finders = {column: set(_ids(first, column)) for column in columns}, [*map(_finder_in, roots)]
    for finder in finders:
        if isinstance(finder, _Prober):  # so that its requests go out together
            finder.find_all([id for some in ids.values() for id in some])
    for loosely in (False, True):
        hits = {(f, c): sum(bool(f.find(id, loosely)) for id in ids[c]) for f in finders for c in columns}
        if most := max(hits.values(), default=0):
            return [place for place, count in hits.items() if count == most]
    return []


def _find_images(table: Table, options: SourceOptions, home: Path, is_root: bool) -> tuple[Finder, str]:
    """Finds the folder and the column of a table's images.

    Unless `home` is given as the root, the images may also be up to two folders below it.
    """
    every = table.columns()
    named = {every.name_of("y", y) for y in np.atleast_1d(options.y or ()).tolist() if every.has(y)}
    named |= {every.name_of("masks", options.masks)} if options.masks and every.has(options.masks) else set()
    columns = [name for name in table.names if name not in named]
    if options.x is not None:
        columns = [every.name_of("x", options.x)]
    places, folders = _places(table, columns, [home]), [home]
    for _ in range(0 if is_root else 2):
        if not places:
            folders = list(islice((f / name for f in folders for name in subfolders(f)), _PROBED_FOLDERS))
            places = _places(table, columns, folders)
    if not places:
        example = f" such as {excerpt(_ids(table, columns[0])[0])}" if len(columns) == 1 else ""
        every.refuse(f"root= must be the folder of the images. No files{example} in {home} are named", "x")
    if side := side_of(Path(table.where).name):
        places = [p for p in places if side in sides_in(str(p[0].root.relative_to(home)))] or places
    if len(roots := dict.fromkeys(str(finder.root) for finder, _ in places)) > 1:
        raise BenchlibError(
            f"The images of {table.where} could be in {' or '.join(roots)}. Choose with root=."
        )
    if len(places) > 1:
        places = [p for p in places if _names_images(p[1])]
    return places[0] if len(places) == 1 else every.refuse("Several columns could name the images", "x")


def _names_images(column: str) -> bool:
    return bool(re.search("image|img|file|path", column, re.IGNORECASE)) and "mask" not in column.lower()


def _folders_of(paths: Sequence[str]) -> Folders | None:
    if not any("/" in path for path in paths):
        return None
    return Folders.of((path.rpartition("/")[0] for path in paths), is_tree=False)


def _columns_of(table: Table, x: str) -> Columns:
    """Returns a table's columns.

    Roboflow's table has a column of 0 and 1 for each class. Together they are its one target.
    """
    columns = table.columns(without=[x])
    if Path(table.where).name != ROBOFLOW_TABLE:
        return columns

    def indicators() -> Column:
        values = np.column_stack([columns.numbers(name) for name in columns.names])
        return Column("classes", values, class_names=columns.names)

    return replace(columns, readers={**columns.readers, "classes": indicators}, with_class_names=["classes"])


def _listing(table: Table, x: str, paths: Sequence[str], options: SourceOptions) -> Listing:
    @cache
    def image_numbers() -> np.ndarray:
        return table.column(x).as_text().values

    y = "classes" if options.y is None and Path(table.where).name == ROBOFLOW_TABLE else options.y
    return Listing(None, _columns_of(table, x), y, _folders_of(paths), image_numbers=image_numbers)


def list_table_labels(path: Path, options: SourceOptions) -> Listing:
    """Lists the columns of another split's table, whose images need not be here."""
    table = read_table(path)
    guess = next(filter(_names_images, table.names), table.names[0])
    x = table.columns().name_of("x", options.x or guess)
    return _listing(table, x, _ids(table, x), options)


def _masks_in(table: Table, home: Path, options: SourceOptions, column: str) -> Annotations | None:
    if not table.columns().has(column):
        return None
    finder, column = _find_images(table, replace(options, x=column), home, is_root=False)
    ids = _ids(table, column)
    found = finder.find_all(ids)
    names = [name or id for name, id in zip(found, ids, strict=True)]
    files = ImageFiles.named(finder.root, names, Targets.unlabelled(len(names)))
    return Annotations(MASK_FILES, FileCells(files), is_missing=np.array([name is None for name in found]))


def list_table(source: Any, root: Path | None, options: SourceOptions) -> Listing:
    """Lists the images that a file or a DataFrame names."""
    table = read_table(source)
    if any(has_image_extension(name) for name in table.names):
        raise BenchlibError(f"{table.where} has no header. Start it with a line that names the columns.")
    home = root or (Path.cwd() if is_frame(source) else source.parent)
    finder, x = _find_images(table, options, home, root is not None)
    ids = _ids(table, x)
    found = finder.find_all(ids)
    names = [name or id for name, id in zip(found, ids, strict=True)]
    files = ImageFiles.named(
        finder.root, names, Targets.unlabelled(len(names)), exif=options.exif, bits=options.bits
    )
    files.x = x
    in_split = not is_frame(source) and says_only_a_split(finder.root.name) and finder.root != source.parent
    return replace(
        _listing(table, x, names, options),
        samples=files,
        lacks_image=np.array([name is None for name in found]),
        describe_lack=lambda row: (
            f"{table.row(row)} names {excerpt(ids[row])}, which is not in {finder.root}"
        ),
        side=side_of(finder.root.name) if in_split else "",
        masks_in=partial(_masks_in, table, home, options),
    )
