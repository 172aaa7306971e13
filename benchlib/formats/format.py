"""What a format declares. docs/architecture.md has an example."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchlib.errors import check_bool, check_choice
from benchlib.formats.storage import Storage
from benchlib.sources.folder import SPLIT_FOLDERS
from benchlib.sources.samples import Samples


@dataclass(frozen=True)
class SourceOptions:
    """The arguments of `load` that say how a source is read."""

    split: str = "train"
    exif: bool = True
    on_error: str = "raise"
    x: str | None = None
    y: str | None = None
    unlabelled: bool = False
    swmr: bool = False
    prefer_beton: bool = False  # a named dataset's ready-made one, even if its own files are there

    def __post_init__(self) -> None:
        check_choice("split", self.split, SPLIT_FOLDERS)
        check_choice("on_error", self.on_error, ("raise", "skip"))
        check_bool("exif", self.exif)
        check_bool("unlabelled", self.unlabelled)


@dataclass(frozen=True)
class Format:
    name: str
    open: Callable[[Path, SourceOptions], Samples]
    write: Callable[[Samples, Path, Any, int], None]  # to a path, with its `options` and that many workers
    options: type[Storage] = Storage
    suffixes: tuple[str, ...] = ()  # of its files. Without any, it is a folder
    recognises: Callable[[Path], bool] | None = None  # a file of another suffix
    open_copy: Callable[[Path, Samples], Samples] | None = (
        None  # if a copy lacks something that its source has
    )
