import os
import shutil
import tempfile

import numpy as np
import pytest

import benchlib
from benchlib.base.errors import Unavailable
from benchlib.bench import cold
from benchlib.bench.jobs import time_repeat
from benchlib.data.formats.source import open_source
from benchlib.loading.planning import make_plan
from tests.support import put, require_backend, require_disk


def cached_share(path):
    with open(path, "rb") as file:
        cached, pages = cold._cached_pages(file.fileno())
    return cached / pages


@pytest.mark.parametrize("user", [os.geteuid(), 54321])
def test_only_the_datasets_files_are_evicted(varied_tree, tmp_path, monkeypatch, user):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    require_disk(tmp_path)
    source, other = (shutil.copytree(varied_tree, tmp_path / name) for name in ("source", "other"))
    assert cached_share(source / "class0" / "000.jpg") == 1
    cold.evict(open_source(source))
    monkeypatch.undo()
    assert sum(cached_share(file) for file in source.glob("*/*")) <= (0 if user == os.geteuid() else 3)
    assert {cached_share(file) for file in other.glob("*/*")} == {1}


def test_a_page_that_the_probe_fetched_is_not_called_cached(tmp_path):
    require_disk(tmp_path)
    with open(put(tmp_path / "page", bytes(100)), "rb") as file:
        os.fsync(file.fileno())
        for _ in range(100):
            os.pread(file.fileno(), 1, 0)  # waits for the last probe's fetch
            assert cold._is_cached(file.fileno(), 0)
            while cached_share(file.name):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert not cold._is_cached(file.fileno(), 0)


@pytest.mark.parametrize("user", [os.geteuid(), 54321])
def test_files_that_stay_are_no_cold_run(varied_tree, monkeypatch, user):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        samples = open_source(shutil.copytree(varied_tree, f"{folder}/tree"))
        with pytest.raises(Unavailable, match="cache='warm'"):
            cold.evict(samples)


@pytest.mark.parametrize("backend", ["pytorch", "ffcv", "native"])
def test_every_timed_epoch_comes_from_the_disk(varied_tree, tmp_path, backend):
    require_backend(backend)
    require_disk(tmp_path)
    source = shutil.copytree(varied_tree, tmp_path / "tree")
    source = benchlib.convert(source, tmp_path / "a.beton") if backend == "ffcv" else source
    plan = make_plan(source, backend, {"image_size": 16, "batch_size": 26, "workers": 1})
    timing = time_repeat(plan.open, 0.03, 0, False, cold=True)
    assert timing.storage_bytes / timing.images > 0.9 * plan.source().disk_bytes / 130


def test_a_part_of_some_shards_is_evicted(varied_tree, tmp_path):
    require_disk(tmp_path)
    benchlib.convert(varied_tree, tmp_path / "a.tar", shards=2)
    cold.evict(open_source(tmp_path / "*.tar").take(np.arange(100)))
    assert [cached_share(shard) for shard in tmp_path.glob("*.tar")] == [0, 0]
