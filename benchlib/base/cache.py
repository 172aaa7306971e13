"""Files that take a while to make, and are therefore made once and kept."""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from benchlib.base.errors import BenchlibError
from benchlib.base.progress import report
from benchlib.base.system import atomic, remove

# What the names of an entry's file, note, lock and unfinished files all start with.
_KEY = re.compile(r"\.?([0-9a-f]{20})(\.|$)")
_LEFT_FREE_BYTES = 1 << 30


@dataclass(frozen=True)
class Entry:
    path: Path
    note: dict[str, Any]  # what `derived` was told about it. Once finished, also its size and time
    reused: bool = True

    @property
    def finished(self) -> bool:
        return "convert_s" in self.note and not self.path.name.startswith(".")


def cache_dir(part: str) -> Path:
    """Returns that folder of the cache, and makes it if it is missing."""
    base = os.environ.get("BENCHLIB_CACHE")
    if not base:
        from platformdirs import user_cache_path

        base = str(user_cache_path("benchlib", appauthor=False))
    folder = Path(base).expanduser().absolute() / part
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BenchlibError(
            f"Cannot make the cache folder {folder}: {error.strerror}. "
            "Set BENCHLIB_CACHE to a folder that you can write to."
        ) from error
    return folder


def has_room(folder: Path) -> bool:
    """Returns whether a folder's disk has room for what is kept only to save time."""
    return shutil.disk_usage(folder).free > _LEFT_FREE_BYTES


@contextmanager
def locked(lock_file: Path) -> Iterator[None]:
    """Holds a lock file. Of processes that ask together, one works while the others wait."""
    lock = FileLock(lock_file, timeout=1)
    while not lock.is_locked:
        try:
            lock.acquire()
        except Timeout:
            report("Waiting for another process")
        except OSError as error:
            raise BenchlibError(
                f"Cannot write to {lock_file.parent}: {error.strerror}. Use a folder that you can write to."
            ) from error
    try:
        yield
    finally:
        lock.release()


def size_of(path: Path) -> int:
    return sum(
        file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file()
    )


def read_note(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.with_suffix(".json").read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def write_note(path: Path, note: Mapping[str, Any]) -> None:
    with atomic(path.with_suffix(".json")) as unfinished:
        unfinished.write_text(json.dumps(note))


def _state(path: Path) -> dict[str, int]:
    return {"disk_bytes": size_of(path), "modified_ns": path.stat().st_mtime_ns}


def derived(path: Path, build: Callable[[Path], object], **about: Any) -> Entry:
    """Returns the file or folder `path`. Unless it is there, `build` first writes it to the path it is given.

    Its name must follow from all that it depends on. With an `about`, which names its `source`, it is made
    again if it has been changed since, and can be listed and cleared.
    """

    def kept() -> Entry | None:
        note = read_note(path) if about else {}
        whole = path.exists() and (not about or _state(path).items() <= note.items())
        return Entry(path, note) if whole else None

    if entry := kept():
        return entry
    with locked(path.with_suffix(".lock")):
        if entry := kept():
            return entry
        remove(path)
        if about:  # already, so that what a killed process leaves can be listed and cleared
            write_note(path, about)
        began = time.perf_counter()
        with atomic(path) as unfinished:
            build(unfinished)
        note = {**about, "convert_s": time.perf_counter() - began, **_state(path)}
        if about:
            write_note(path, note)
    return Entry(path, note, reused=False)


def growing(folder: Path, **about: Any) -> Path:
    """Returns a folder that is filled bit by bit, and can be listed and cleared like what `derived` makes."""
    if not (folder.is_dir() and read_note(folder)):
        write_note(folder, about)
        folder.mkdir(exist_ok=True)
    return folder


def entries(folder: Path) -> list[Entry]:
    """Returns what a folder of the cache holds, also what was never finished."""
    paths = [path for path in sorted(folder.iterdir()) if path.suffix not in (".json", ".lock")]
    return [Entry(path, read_note(folder / key[1])) for path in paths if (key := _KEY.match(path.name))]


def discard(entry: Entry) -> int:
    """Returns the bytes freed. One that is being written stays."""
    stem = entry.path.with_name(entry.path.name.lstrip(".").partition(".")[0])
    # The lock file stays: deleting it would let two processes hold "the" lock at once.
    with suppress(Timeout), FileLock(stem.with_suffix(".lock"), timeout=0):
        freed = size_of(entry.path) + size_of(stem.with_suffix(".json"))
        remove(entry.path)
        remove(stem.with_suffix(".json"))
        return freed
    return 0
