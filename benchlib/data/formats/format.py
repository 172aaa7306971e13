"""What a format declares. docs/architecture.md has an example."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchlib.data.formats.record import Record
from benchlib.data.formats.storage import Storage
from benchlib.data.listing import Listing
from benchlib.data.options import SourceOptions
from benchlib.data.samples import Samples
from benchlib.data.stream_rows import ReadRows


@dataclass(frozen=True)
class Format:
    name: str
    # Lists one file. None for a format that has `list_shards` instead.
    list_file: Callable[[Path, SourceOptions], Listing] | None
    # Writes to a path, with its `options`, that many workers and benchlib's record. None if it is only read.
    write: Callable[[Samples, Path, Any, int, Record], None] | None
    options: type[Storage] = Storage
    suffixes: tuple[str, ...] = ()  # of its files. Without any, it is a folder
    recognises: Callable[[Path], bool] | None = None  # a file of another suffix
    # Opens a copy that stores no labels, given the samples that it was made from.
    open_copy: Callable[[Path, Samples], Samples] | None = None
    # Lists several shards as one. It gets what the user called them, and their files.
    list_shards: Callable[[Path, Sequence[Path], SourceOptions], Listing] | None = None
    # Returns the values of `x` for a file that holds a set of images for each of several splits.
    image_sets: Callable[[Path], list[str]] | None = None
    stream: ReadRows | None = None  # for shards that can be read without an index

    def listing(self, source: Path, files: Sequence[Path], options: SourceOptions) -> Listing:
        """Lists some shards of `source`, or one of its files."""
        if self.list_shards:
            return self.list_shards(source, files, options)
        assert self.list_file is not None
        return self.list_file(files[0], options)
