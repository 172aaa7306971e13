"""Which existing files an output may replace, and how a set of shards is replaced so that one survives."""

import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from benchlib.base.errors import BenchlibError
from benchlib.base.system import remove, scratch
from benchlib.data.formats.record import Record

_EARLIER = ".earlier"  # ends the name of the hidden folder that holds a set while it is being replaced
_LOCK = "lock"


def provenance(source: str) -> dict[str, Any]:
    """Returns what an output notes so that it is known again: a digest of its source, and its own time.

    That time is just past, and an even second, which every file system stores exactly.
    """
    return {"source": source, "written": int(time.time()) // 2 * 2 - 2}


def _files_of(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]


def mark_untouched(path: Path, record: Record) -> None:
    """Dates a finished output to the time in its record. Any later change moves that date."""
    for file in _files_of(path):
        with suppress(OSError):  # it will then need overwrite=True
            os.utime(file, (time.time(), record["written"]))


def check_may_replace(path: Path, source: str, overwrite: bool, record_of: Callable[[Path], Record]) -> None:
    """Refuses to replace `path`, unless it is an untouched output of the same `source`."""
    if overwrite or not os.path.lexists(path):
        return
    record: Record = {}
    with suppress(BenchlibError, OSError, ValueError):
        record = record_of(path)
    if "written" not in record:
        reason = "nothing shows that it is an earlier output of this source"
    elif record.get("source") != source:
        reason = "it was made from another source or split"
    elif any(int(file.stat().st_mtime) != record["written"] for file in _files_of(path)):
        reason = "it has been changed or copied since it was written"
    else:
        return
    raise BenchlibError(f"{path} exists, and {reason}. To replace it, pass overwrite=True.")


def shard_paths(dest: Path, count: int) -> list[Path]:
    return [dest.with_stem(f"{dest.stem}-{number:06}") for number in range(count)]


def existing_shards(dest: Path) -> list[Path]:
    """Returns the numbered files that an earlier `convert` to `dest` would have written."""
    pattern = re.compile(rf"{re.escape(dest.stem)}-\d{{6}}{re.escape(dest.suffix)}")
    return sorted(file for file in dest.parent.glob("*") if pattern.fullmatch(file.name))


def _link_or_copy(file: Path, dest: Path) -> None:
    try:
        os.link(file, dest)
    except OSError:  # a file system without hard links
        shutil.copy2(file, dest)


def replace_shards(dest: Path, finished: Sequence[Path]) -> None:
    """Puts a set of finished shards in the place of the earlier set.

    Many renames are not one step. So the earlier set also stays in a hidden folder until the last is done,
    and `restore_earlier_shards` brings it back if this process is killed meanwhile.
    """
    kept, paths = dest.with_name(f".{dest.name}{_EARLIER}"), shard_paths(dest, len(finished))
    with scratch(dest) as folder:
        folder.mkdir()
        earlier = existing_shards(dest)
        for file in earlier:
            _link_or_copy(file, folder / file.name)
        with FileLock(folder / _LOCK):
            folder.replace(kept)
            try:
                for file, path in zip(finished, paths, strict=True):
                    file.replace(path)
                for file in set(earlier) - set(paths):
                    file.unlink()
            except BaseException:
                _restore(kept)
                raise
            kept.replace(folder)


def _restore(kept: Path) -> None:
    """Puts the earlier shards back. Any step may be repeated, in case this is cut short too."""
    dest = kept.with_name(kept.name.removeprefix(".").removesuffix(_EARLIER))
    earlier = {file.name for file in kept.iterdir()} - {_LOCK}
    for file in existing_shards(dest):
        file.unlink()
    for name in earlier:
        _link_or_copy(kept / name, kept.with_name(name))
    with scratch(dest) as folder:
        kept.replace(folder)


def restore_earlier_shards(folder: Path) -> int:
    """Undoes any replacement of shards in `folder` whose process was killed halfway. Returns how many."""
    count = 0
    with suppress(OSError):  # in a folder that cannot be written to, the mixed set is refused instead
        for kept in folder.glob(f".*{_EARLIER}"):
            with FileLock(kept / _LOCK):  # a living writer is waited for
                if any(file.name != _LOCK for file in kept.iterdir()):
                    _restore(kept)
                else:  # there was no earlier set, or the lock itself has made the folder anew
                    remove(kept)
            count += 1
    return count


def check_whole_sets(source: Path, shards: Sequence[Path], records: Sequence[Record]) -> None:
    """Refuses shards of which some are missing, or are from another conversion under the same name.

    The user may still name a few shards, with a list or a range.
    """
    sets: dict[str, dict[int, Path]] = {}
    counts: dict[str, int] = {}
    for shard, record in zip(shards, records, strict=True):
        if place := record.get("shard"):
            sets.setdefault(place["set"], {})[place["number"]] = shard
            counts[place["set"]] = place["count"]
    names, are_named = (
        {str(shard) for shard in shards},
        not (source in shards[0].parents or re.search(r"[*?[]", str(source))),
    )
    for key, members in sets.items():
        example = next(iter(members.values()))
        stem = re.sub(r"-\d{6}$", "", example.stem)
        for number in sorted(set(range(counts[key])) - members.keys()):
            missing = example.parent / f"{stem}-{number:06}{example.suffix}"
            if str(missing) in names:
                raise BenchlibError(
                    f"{missing} is from another conversion than {example}, so the two may repeat or lack "
                    "samples. Convert the source again."
                )
            if not are_named and not missing.exists():
                raise BenchlibError(
                    f"{example} is one of {counts[key]:,} shards, but {missing.name} is not beside it. Fetch "
                    "or convert them again, or name the shards that you mean with a list or a range."
                )
