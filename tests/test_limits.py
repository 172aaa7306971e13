"""Control groups as the kernel lays them out, written into a folder."""

import os

import pytest

from benchlib.base import limits
from benchlib.loading.ranks import cores_per_rank
from tests.support import put

MOUNTS = {
    1: (
        "4:cpu,cpuacct:/jobs/7\n3:memory:/jobs/7\n0::/\n",
        "30 1 0:2 / {} rw - cgroup cgroup rw,cpu,cpuacct,memory",
    ),
    2: ("0::/jobs/7\n", "30 1 0:2 / {} rw shared:4 - cgroup2 cgroup2 rw"),
    "docker": (
        "4:cpu:/docker/a\n3:memory:/docker/a\n",
        "30 1 0:2 /docker/a {} ro - cgroup cgroup rw,cpu,memory",
    ),
}
V1 = {
    "cpu.cfs_quota_us": "250000",
    "cpu.cfs_period_us": "100000",
    "memory.limit_in_bytes": "9000",
    "memory.usage_in_bytes": "5000",
    "memory.stat": "inactive_file 1\ntotal_inactive_file 700\ntotal_active_file 300",
}
V2 = {
    "cpu.max": "250000 100000",
    "memory.max": "9000",
    "memory.current": "5000",
    "memory.stat": "inactive_file 1000",
}
UNLIMITED = {"cpu.max": "max 100000", "memory.max": "max"}


@pytest.mark.parametrize(
    ("kind", "folders"),
    [
        (1, {"jobs/7": V1}),
        (1, {"jobs": V1, "jobs/7": {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}}),
        (2, {"jobs/7": V2}),
        (2, {"jobs": V2, "jobs/7": UNLIMITED, "others": {"cpu.max": "1 1"}}),
        ("docker", {"": V1}),
    ],
)
def test_the_tightest_limit_of_this_group_and_those_above_it_counts(tmp_path, monkeypatch, kind, folders):
    groups, mount = MOUNTS[kind]
    put(tmp_path / "cgroup", groups.encode())
    put(
        tmp_path / "mountinfo",
        f"1 0 8:1 / / rw - ext4 /dev/sda rw\n{mount.format(tmp_path / 'fs')}\n".encode(),
    )
    monkeypatch.setattr(limits, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert limits.usable_cores() == 64
    for folder, files in folders.items():
        for name, text in files.items():
            put(tmp_path / "fs" / folder / name, f"{text}\n".encode())
    assert (limits.usable_cores(), limits.free_memory()) == (3, 5000)


@pytest.mark.parametrize(
    ("variables", "own", "launchers", "expected"),
    [
        ({}, 64, 64, 64),
        ({"RANK": 3, "WORLD_SIZE": 16, "LOCAL_RANK": 3, "LOCAL_WORLD_SIZE": 8}, 64, 64, 8),
        ({"RANK": 3, "WORLD_SIZE": 8, "LOCAL_RANK": 3, "LOCAL_WORLD_SIZE": 8}, 8, 64, 8),
        ({"RANK": 1, "WORLD_SIZE": 2, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}, 16, 16, 8),
        ({"WORLD_SIZE": 8, "LOCAL_RANK": 3, "NODE_RANK": 0}, 64, 64, 8),
    ],
    ids=["alone", "torchrun", "pinned", "a confined job", "Lightning"],
)
def test_ranks_share_the_cores_once(monkeypatch, tmp_path, variables, own, launchers, expected):
    monkeypatch.setattr(limits, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launchers if pid else own))
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert cores_per_rank() == expected
