import os

import cloudpickle
import matplotlib
import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

import benchlib
import tests
from benchlib.bench.isolation import keep_host
from benchlib.loading.registry import BACKENDS
from tests.broken import BROKEN
from tests.support import write_coded_tree

keep_host()
cloudpickle.register_pickle_by_value(tests)  # or each job would import a test's module, and all its libraries
matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(request, tmp_path_factory):
    """A new cache, apart from what takes long to make and depends on no source. That lasts between runs."""
    cache, lasting = tmp_path_factory.mktemp("cache"), request.config.cache.mkdir("benchlib")
    for part in ("demo", "ffcv", "probes"):
        (lasting / part).mkdir(exist_ok=True)
        (cache / part).symlink_to(lasting / part)
    os.environ["BENCHLIB_CACHE"] = str(cache)


@pytest.fixture(autouse=True)
def _seeded():
    """A loader that is given no seed draws one from torch's generator."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    """23 coded pictures of three shapes in three classes, with no split folders."""
    return write_coded_tree(tmp_path_factory.mktemp("tree"))


@pytest.fixture(scope="session")
def even_tree(tmp_path_factory):
    """As `tree`, but all 48 x 40."""
    return write_coded_tree(tmp_path_factory.mktemp("even"), same_size=True)


@pytest.fixture(scope="session")
def varied_tree(tmp_path_factory):
    """130 smooth pictures in five classes, each with its own colours."""
    root, rng = tmp_path_factory.mktemp("varied"), np.random.default_rng(0)
    for sample in range(130):
        folder = root / f"class{sample // 26}"
        folder.mkdir(exist_ok=True)
        patches = (rng.integers(0, 150, 3) + rng.integers(0, 100, (4, 4, 3))).astype(np.uint8)
        picture = Image.fromarray(patches).resize((60, 44), Image.Resampling.BICUBIC)
        picture.save(folder / f"{sample:03}.jpg", quality=95)
    return root


@pytest.fixture
def broken(monkeypatch):
    monkeypatch.setitem(BACKENDS, "broken", BROKEN)
    return {"backend": "broken", "image_size": 32, "batch_size": 16, "workers": 0}


@pytest.fixture
def register():
    before = dict(BACKENDS)
    yield benchlib.register_backend
    BACKENDS.clear()
    BACKENDS.update(before)
