"""A folder as a source: its split folders, and the metadata table that may describe each."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchlib.base.errors import BenchlibError, counted, listed
from benchlib.data.folder import (
    contents_of,
    has_images,
    list_class_folders,
    list_folder,
    subfolders,
)
from benchlib.data.image_table import ROBOFLOW_TABLE, list_table, list_table_labels
from benchlib.data.listing import Listing
from benchlib.data.meaning.folder_layout import split_folders
from benchlib.data.meaning.listed import FOLDER, Listed
from benchlib.data.meaning.other_splits import SourceParts
from benchlib.data.meaning.parts import Part, parts_and_siblings
from benchlib.data.options import SourceOptions
from benchlib.data.tables import SUFFIXES

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet", ROBOFLOW_TABLE)
_NO_TARGET: dict[str, Any] = dict.fromkeys(("y", "target", "classes", "masks"))


def _metadata_in(folder: Path) -> Path | None:
    """Returns Hugging Face's or Roboflow's table, or the only table among images in no class folders."""
    contents = contents_of(folder)
    found = [name for name in _METADATA if name in contents.others]
    tables = [name for name in contents.tables if name.lower().endswith(SUFFIXES)]
    if not found and contents.images and not contents.folders and len(tables) == 1:
        found = tables
    return folder / found[0] if found else None


def _described(table: Path, options: SourceOptions, with_samples: bool) -> Listing | None:
    """Lists a folder by its metadata table. Returns None where the folders alone say as much."""
    is_asked = any(value is not None for value in (options.x, options.target, options.group, options.masks))
    is_asked = is_asked or options.y not in (None, FOLDER)
    try:
        listing = (
            list_table(table, table.parent, options) if with_samples else list_table_labels(table, options)
        )
    except BenchlibError:
        if is_asked or not (options.unlabelled or len(subfolders(table.parent)) > 1):
            raise
        return None  # it is about something other than the images
    one = Listed(listing, options)
    if is_asked or not (options.unlabelled or options.y or one.has_class_folders()):
        return listing
    if options.unlabelled:
        return listing if one.split_column or options.columns else None
    if options.y is None:
        one.check_labels_repeat_folders()
    return replace(listing, y=FOLDER) if one.split_column or options.columns else None


def _list(source: Path, with_samples: bool, paths: Sequence[Path], options: SourceOptions) -> Listing:
    folder = paths[0]
    if options.annotated_kind and not any(name in contents_of(folder).others for name in _METADATA):
        for name in ("x", "y", "group", "columns"):
            if getattr(options, name) is not None:
                raise BenchlibError(f"{name}= chooses a column, and {folder} has no table. Leave it out.")
        with warnings.catch_warnings():
            if options.annotated_kind == "text":  # those files are its captions
                warnings.filterwarnings("ignore", r"Taking the images .* files? \([\d,]+ with \.txt\)\.$")
            return list_folder(folder, replace(options, unlabelled=True, **_NO_TARGET), source)
    if (table := _metadata_in(folder)) and (listing := _described(table, options, with_samples)):
        return listing
    for name in ("x", "y", "target", "group", "columns"):
        if getattr(options, name) not in (None, FOLDER):
            raise BenchlibError(
                f"{name}= chooses data inside a file or a table, but {folder} is a folder without a "
                "metadata.csv. Leave it out, or give the table as the source."
            )
    return list_folder(folder, options, source) if with_samples else list_class_folders(folder)


def folder_parts(root: Path, options: SourceOptions) -> SourceParts:
    """Returns the split folders of `root`, so that loading one scans no other. If none, it is one part."""
    contents, listers = contents_of(root), (partial(_list, root, True), partial(_list, root, False))
    sides = split_folders(
        contents.folders,
        lambda name: bool(subfolders(root / name)),
        lambda name: has_images(root / name),
        options.classes or (),
    )
    if not sides or set(_METADATA).intersection(contents.others):
        return SourceParts(root, *parts_and_siblings([root], root, are_files=False), *listers)
    if contents.images:
        warnings.warn(
            f"Leaving out {counted(len(contents.images), 'image')} beside the split folders of {root}: "
            f"{listed(contents.images, 3)}",
            stacklevel=2,
        )
    parts = [Part(root / name, side) for name, side in sorted(sides.items())]
    parts = [part for part in parts if has_images(part.path) or _metadata_in(part.path)] or parts
    return SourceParts(root, parts, (), *listers, is_named_split=False)
