"""Conversions that a backend needs, made once and kept."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from benchlib import progress
from benchlib.data.samples import Samples, digest
from benchlib.errors import BenchlibError
from benchlib.formats.beton import Beton
from benchlib.formats.convert import write
from benchlib.formats.export import export, exported
from benchlib.formats.hdf5_read import Hdf5Images
from benchlib.formats.storage import Storage
from benchlib.formats.version import FORMAT_VERSION
from benchlib.system import atomic, cache_dir, remove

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


def _build(source: Samples, path: Path, format: str, storage: Storage) -> Conversion:
    remove(path)
    start = time.perf_counter()
    if format == "files":
        export(source, path)
    else:
        write(source, path, format, storage)
    convert_s = time.perf_counter() - start
    samples = _open(source, path, format)
    note = {
        "source": str(source.path),
        "format": format,
        "options": storage.record(format),
        "samples": len(samples),
        "disk_bytes": samples.disk_bytes,
        "modified_ns": path.stat().st_mtime_ns,
        "convert_s": convert_s,
    }
    with atomic(path.with_suffix(".json")) as unfinished:
        unfinished.write_text(json.dumps(note))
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
