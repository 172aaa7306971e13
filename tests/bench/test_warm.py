"""With cache="warm", no timed batch waits for the disk, whatever the page cache held before."""

import numpy as np
import pytest
from PIL import Image

import benchlib
from benchlib.bench import cold, warm
from benchlib.bench.jobs import time_blocks, time_repeat
from benchlib.bench.stopwatch import Stopwatch
from benchlib.loading.planning import make_plan
from benchlib.results.summary import conclusion
from tests.support import put, require_disk

SMALL = {"image_size": 16, "batch_size": 2, "workers": 0}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """More pictures than a short timing reads."""
    root, rng = tmp_path_factory.mktemp("noise"), np.random.default_rng(0)
    require_disk(root)
    for number in range(400):
        (folder := root / f"class{number % 2}").mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (128, 128, 3), np.uint8)).save(folder / f"{number}.jpg")
    return root


def disk_share(timed, plan):
    return timed.storage_bytes / timed.images / (plan.source().disk_bytes / 400)


@pytest.mark.parametrize("fits", [True, False])
def test_a_repeat_is_timed_from_memory_if_the_data_fits(photos, monkeypatch, fits):
    plan = make_plan(photos, "pytorch", SMALL)
    if not fits:
        monkeypatch.setattr(warm, "free_memory", lambda: plan.source().disk_bytes)
    cold.evict(plan.source())
    share = disk_share(time_repeat(plan.open, 0.005, 0, False), plan)
    assert share < 0.02 if fits else share > 0.5


def test_files_that_leave_the_page_cache_between_two_blocks_come_back(photos, tmp_path):
    plan = make_plan(photos, "pytorch", SMALL)
    blocks = time_blocks(plan.open, 0.005, 0, False, Stopwatch(str(put(tmp_path / "watch", bytes(8)))))
    for _ in range(3):
        cold.evict(plan.source())
        assert disk_share(next(blocks), plan) < 0.02


def test_the_summary_names_warm_cases_that_read_the_disk(photos, tmp_path):
    how = {"cache": ["warm", "cold"], "repeats": 1, "seconds": 0.01, "results_dir": tmp_path}
    table = benchlib.run(photos, backend="pytorch", variant="fast", **SMALL, **how)
    shares = table.set_index("cache")["disk_share"]
    assert shares["warm"] < 0.02
    assert shares["cold"] > 0.5
    assert "waited for the disk" not in " ".join(conclusion(table))
    assert "2 of 2 cases waited for the disk" in " ".join(
        conclusion(table.assign(cache="warm", disk_share=1))
    )
