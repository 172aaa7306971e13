"""The cores and the memory that this process may use, within its container's or its job's limits."""

import math
import os
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from benchlib.base.errors import BenchlibError

_PROCESS = Path("/proc/self")
# By cgroup version: the limit, what is in use, and the part of that which the system would give up.
_MEMORY_FILES = (
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
    ("memory.max", "memory.current", "(?:in)?active_file"),
)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's control group and of those above it, in either version."""
    groups = [line.split(":", 2)[1:] for line in _read(_PROCESS / "cgroup").splitlines()]
    for line in _read(_PROCESS / "mountinfo").splitlines():
        (_, _, _, root, mount, *_), (kind, *_, options) = (part.split(" ") for part in line.split(" - ", 1))
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            wanted = "" if kind == "cgroup2" else controller
            for group in (Path(path) for names, path in groups if wanted in names.split(",")):
                below = group.relative_to(root) if group.is_relative_to(root) else Path()
                yield from (mount / part for part in (below, *below.parents))


def _allowed_cores(process: int = 0) -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    return set(os.sched_getaffinity(process))


def _within_quota(cores: int) -> int:
    for folder in _cgroups("cpu"):
        text = "".join(_read(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        if quota := re.fullmatch(r"(\d+)\s(\d+)\s*", text):  # without one, it starts with "max" or -1
            cores = min(cores, math.ceil(int(quota[1]) / int(quota[2])))
    return cores


def usable_cores() -> int:
    return _within_quota(len(_allowed_cores()))


def cores_of_job() -> int:
    """Returns the cores of this process and of its launcher, which may have pinned it to a few."""
    try:
        return _within_quota(len(_allowed_cores() | _allowed_cores(os.getppid())))
    except OSError:
        return usable_cores()


def free_memory() -> int:
    """Returns the bytes of memory that this process may still take. The page cache counts as free."""
    import psutil

    free = psutil.virtual_memory().available
    for folder, (limit, used, cached) in product(_cgroups("memory"), _MEMORY_FILES):
        if (most := _read(folder / limit).strip()).isdigit():
            spare = sum(
                map(int, re.findall(rf"^{cached} (\d+)", _read(folder / "memory.stat"), re.MULTILINE))
            )
            free = min(free, max(0, int(most) - int(_read(folder / used) or 0) + spare))
    return int(free)


def check_free_memory(size: int, what: object, remedy: str) -> None:
    """Refuses to hold `size` bytes for `what` if less memory than that is free."""
    if size > (free := free_memory()):
        raise BenchlibError(
            f"{what} needs {size / 1e6:,.0f} MB of memory, and {free / 1e6:,.0f} MB are free. {remedy}"
        )
