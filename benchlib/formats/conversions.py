"""Conversions that a backend needs, made once and kept."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from benchlib import progress
from benchlib.errors import BenchlibError
from benchlib.formats.beton import Beton
from benchlib.formats.convert import write
from benchlib.formats.files import export, exported
from benchlib.formats.hdf5.read import Hdf5Images
from benchlib.formats.source import Source, as_path
from benchlib.formats.storage import Storage
from benchlib.formats.version import FORMAT_VERSION
from benchlib.sources.catalogue import DATASETS
from benchlib.sources.samples import Samples, digest
from benchlib.system import atomic, cache_dir, remove

if TYPE_CHECKING:
    import pandas as pd

_SUFFIXES = {"hdf5": ".h5", "beton": ".beton", "files": ".files"}


@dataclass(frozen=True)
class Conversion:
    samples: Samples
    convert_s: float  # as measured when the file was written
    reused: bool


def _open(source: Samples, path: Path, format: str) -> Samples:
    if format == "files":
        return exported(source, path)
    return Beton(path) if format == "beton" else Hdf5Images(path)


def _reuse(source: Samples, path: Path, format: str) -> Conversion | None:
    try:
        note = json.loads(path.with_suffix(".json").read_text())
        samples = _open(source, path, format)
        intact = (note["disk_bytes"], note["modified_ns"]) == (samples.disk_bytes, path.stat().st_mtime_ns)
        return Conversion(samples, note["convert_s"], reused=True) if intact else None
    except (OSError, ValueError, KeyError, TypeError, BenchlibError):
        return None


def _write_note(path: Path, note: dict[str, Any]) -> None:
    with atomic(path.with_suffix(".json")) as unfinished:
        unfinished.write_text(json.dumps(note))


def _build(source: Samples, path: Path, format: str, storage: Storage) -> Conversion:
    remove(path)
    note: dict[str, Any] = {"source": str(source.path), "format": format, "options": storage.record(format)}
    _write_note(path, note)  # already, so that what a killed conversion leaves can be listed and cleared
    start = time.perf_counter()
    if format == "files":
        export(source, path)
    else:
        write(source, path, format, storage)
    convert_s = time.perf_counter() - start
    samples = _open(source, path, format)
    note |= {
        "samples": len(samples),
        "disk_bytes": samples.disk_bytes,
        "modified_ns": path.stat().st_mtime_ns,
        "convert_s": convert_s,
    }
    _write_note(path, note)
    return Conversion(samples, convert_s, reused=False)


def converted(source: Samples, format: str, storage: Storage) -> Conversion:
    """The source in `format`. Of processes that ask together, one builds it while the others wait."""
    key = digest(FORMAT_VERSION, source.stamp, format, storage.record(format))
    path = cache_dir("converted") / f"{key}{_SUFFIXES[format]}"
    lock = FileLock(path.with_suffix(".lock"), timeout=1)
    while not (conversion := _reuse(source, path, format)):
        try:
            with lock:
                conversion = _reuse(source, path, format) or _build(source, path, format, storage)
                break
        except Timeout:
            progress.report("Waiting for another process to convert")
    conversion.samples.skipped = source.skipped
    return conversion


def _notes() -> Iterator[tuple[Path, dict[str, Any]]]:
    for file in sorted(cache_dir("converted").glob("*.json")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            note = json.loads(file.read_text())
            yield file.with_suffix(_SUFFIXES[note["format"]]), note


def list_cache() -> "pd.DataFrame":
    """One row per cached conversion. The cache is in $BENCHLIB_CACHE, or else ~/.cache/benchlib."""
    import pandas as pd

    notes, rows = {path.stem: note for path, note in _notes()}, []
    for path in sorted(cache_dir("converted").iterdir()):
        if path.suffix not in (".json", ".lock"):
            note = notes.get(path.name.lstrip(".").partition(".")[0], {})
            finished = "convert_s" in note and not path.name.startswith(".")
            rows.append(
                {**note, "path": str(path), "finished": finished}
                | ({} if finished else {"disk_bytes": _size(path)})
            )
    columns = ["source", "format", "options", "samples", "disk_bytes", "convert_s", "path", "finished"]
    return pd.DataFrame(rows, columns=columns)


def _size(path: Path) -> int:
    return sum(
        file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file()
    )


def _keys_from(source: Source) -> set[str]:
    """The conversions of a source, and those that were made from them in turn."""
    roots = [cache_dir("demo") if source == "demo" else as_path("source", source).resolve()]
    if isinstance(source, str) and source.lower() in DATASETS and not roots[0].exists():
        roots = [cache_dir("datasets").resolve() / DATASETS[source.lower()].name]
    notes = list(_notes())
    for root in roots:  # grows as it goes
        roots += [path.resolve() for path, note in notes if Path(note["source"]).is_relative_to(root)]
    return {path.stem for path in roots[1:]}


def clear_cache(source: Source | None = None) -> int:
    """Deletes the cached conversions of `source`, or all of them, and returns the bytes freed.

    One that is being written stays. Close the loaders that read from the cache first.
    """
    folder, freed = cache_dir("converted"), 0
    every = {match[1] for path in folder.iterdir() if (match := re.match(r"\.?([0-9a-f]{20})\.", path.name))}
    for key in every if source is None else _keys_from(source):
        # The lock file stays: deleting it would let two processes hold "the" lock at once.
        with suppress(Timeout), FileLock(folder / f"{key}.lock", timeout=0):
            for path in (*folder.glob(f"{key}.*"), *folder.glob(f".{key}.*")):
                if path.suffix != ".lock":
                    freed += _size(path)
                    remove(path)
    return freed
