"""What a format declares. docs/architecture.md has an example."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchlib.formats.storage import Storage
from benchlib.sources.options import SourceOptions
from benchlib.sources.samples import Samples


@dataclass(frozen=True)
class Format:
    name: str
    open: Callable[[Path, SourceOptions], Samples]
    # To a path, with its `options` and that many workers. None for a format that is only read.
    write: Callable[[Samples, Path, Any, int], None] | None
    options: type[Storage] = Storage
    suffixes: tuple[str, ...] = ()  # of its files. Without any, it is a folder
    recognises: Callable[[Path], bool] | None = None  # a file of another suffix
    # If a copy lacks something that its source has.
    open_copy: Callable[[Path, Samples], Samples] | None = None
    # If it has shards: from their name and their files. Other formats' files are opened in turn, and joined.
    open_shards: Callable[[Path, Sequence[Path], SourceOptions], Samples] | None = None
