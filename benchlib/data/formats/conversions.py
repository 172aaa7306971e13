"""Copies of a source that a backend needs, made once and kept."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from benchlib.base.cache import Entry, cache_dir, derived, discard, entries, size_of
from benchlib.base.digest import digest
from benchlib.data.formats.file_source import open_whole
from benchlib.data.formats.format import Format
from benchlib.data.formats.location import Source, as_path
from benchlib.data.formats.record import NEWEST_VERSION
from benchlib.data.formats.shards import shards_for
from benchlib.data.formats.storage import Storage
from benchlib.data.formats.writing import write, write_shards
from benchlib.data.named.catalogue import DATASETS
from benchlib.data.remote.connect import connected
from benchlib.data.samples import Samples
from benchlib.data.targets import Targets

if TYPE_CHECKING:
    import pandas as pd

_MADE_FROM_SOURCES = (
    "converted",
    "standins",
    "bad-files",
    "probes",
    "indexes",
    "remote",
)  # folders of the cache


@dataclass(frozen=True)
class Conversion:
    samples: Samples
    convert_s: float  # as measured when the file was written
    reused: bool


def _write_copy(source: Samples, format: Format, storage: Storage, path: Path) -> None:
    if not format.list_shards:
        return write(source, path, format, storage)
    path.mkdir()
    paths = [path / f"{number:06}{format.suffixes[0]}" for number in range(shards_for(source))]
    write_shards(source, paths, format, storage)


def converted(source: Samples, format: Format, storage: Storage, folder: str = "converted") -> Conversion:
    if source.targets.annotations:  # a copy for a backend holds each caption's row, which its loader looks up
        source = source.with_targets(Targets.of_classes(source.labels, []), source.y)
    key = digest(NEWEST_VERSION, source.stamp, format.name, asdict(storage))
    entry = derived(
        cache_dir(folder) / f"{key}{(*format.suffixes, f'.{format.name}')[0]}",
        partial(_write_copy, source, format, storage),
        source=str(source.path),
        format=format.name,
        options=asdict(storage),
        samples=len(source),
    )
    samples = format.open_copy(entry.path, source) if format.open_copy else open_whole(format, entry.path)
    samples.skipped, samples.split = source.skipped, source.split
    return Conversion(samples, entry.note["convert_s"], entry.reused)


def list_cache() -> "pd.DataFrame":
    """Returns a table of the conversions in the cache, whose folder $BENCHLIB_CACHE can choose."""
    import pandas as pd

    rows = [
        {**entry.note, "path": str(entry.path), "finished": entry.finished, "disk_bytes": size_of(entry.path)}
        for entry in entries(cache_dir("converted"))
    ]
    columns = ["source", "format", "options", "samples", "disk_bytes", "convert_s", "path", "finished"]
    return pd.DataFrame(rows, columns=columns)


def _made_from(source: Source, among: list[Entry]) -> list[Entry]:
    """Returns the entries that were made from a source, and those made from them in turn."""
    path = cache_dir("demo") if source == "demo" else as_path("source", connected(source, {})[0])
    roots, found = [Path(str(path)).resolve()], []  # a URL too, since the notes are compared in that form
    if isinstance(source, str) and source.lower() in DATASETS and not roots[0].exists():
        roots = [cache_dir("datasets").resolve() / DATASETS[source.lower()].name]
    for root in roots:  # grows as it goes
        made = [
            entry
            for entry in among
            if Path(entry.note.get("source", "")).resolve().is_relative_to(root) and entry.note
        ]
        found += made
        roots += [entry.path.resolve() for entry in made if entry.path.resolve() not in roots]
    return found


def clear_cache(source: Source | None = None) -> int:
    """Deletes what the cache has made from `source`, or from any, and returns the bytes freed.

    A copy that is being written stays. Close the loaders that read from the cache first.
    """
    kept = [entry for folder in _MADE_FROM_SOURCES for entry in entries(cache_dir(folder))]
    return sum(map(discard, kept if source is None else _made_from(source, kept)))
