"""Against FFCV's own writer and loader."""

import numpy as np
import pytest
import torch
from PIL import Image

import benchlib
from benchlib import BenchlibError
from benchlib.data.formats import beton
from benchlib.data.formats.source import open_source
from tests.support import COUNT, SMALL, coded_picture, epoch_of, label_of, require_backend

pytestmark = [
    pytest.mark.xdist_group("ffcv-own"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),  # Numba's, for plain FFCV
]


@pytest.fixture(autouse=True)
def _ffcv():
    require_backend("ffcv")
    import benchlib.backends.ffcv.loader  # noqa: F401


def test_a_beton_that_ffcv_wrote_opens_whatever_its_fields(tmp_path):
    from ffcv import DatasetWriter, fields

    path = tmp_path / "theirs.beton"
    kinds = {
        "note": fields.BytesField(),
        "target": fields.IntField(),
        "weight": fields.FloatField(),
        "photo": fields.RGBImageField(write_mode="smart", smart_threshold=6000, jpeg_quality=98),
    }
    rows = [
        (np.arange(3, dtype=np.uint8), label_of(i), 0.5, coded_picture(i, 40 + i, 40)) for i in range(COUNT)
    ]
    DatasetWriter(str(path), kinds, num_workers=1).from_indexed_dataset(rows)

    for backend in ("ffcv", "native", "pytorch"):
        with benchlib.load(path, backend=backend, recipe=SMALL, batch_size=5, workers=1) as loader:
            assert (loader.classes, loader.reads[:10]) == (["0", "1", "2"], "62-px JPEG")
            assert sorted(epoch_of(loader)) == list(range(COUNT))

    path.rename(tmp_path / "MNIST_train_ffcv.beton")
    with benchlib.load("mnist", root=tmp_path) as loader:
        assert (loader.classes[9], next(iter(loader))[0].shape) == ("9 - nine", (COUNT, 1, 32, 32))


@pytest.mark.parametrize(("encoding", "os_cache"), [("raw", False), ("jpeg", True)])
def test_plain_ffcv_reads_our_betons_across_pages(even_tree, tmp_path, monkeypatch, encoding, os_cache):
    from ffcv import Loader

    monkeypatch.setattr(beton, "_PAGE_BYTES", 1024)  # less than a sample, so it has to grow
    path = benchlib.convert(even_tree, tmp_path / "ours.beton", size=None, encoding=encoding)
    loader = Loader(str(path), batch_size=COUNT, num_workers=1, os_cache=os_cache)
    ((images, labels),) = loader
    originals = [np.asarray(Image.open(file)) for file in sorted(even_tree.glob("*/*"), key=lambda f: f.name)]
    assert list(loader.reader.handlers) == ["image", "label"]
    assert labels.flatten().tolist() == [label_of(sample) for sample in range(COUNT)]
    assert np.abs(images.numpy().astype(int) - originals).mean() <= (2 if encoding == "jpeg" else 0)


def test_quasi_random_order_is_whole_and_replays(tree, tmp_path, monkeypatch):
    monkeypatch.setattr(beton, "_PAGE_BYTES", 1 << 15)
    path = benchlib.convert(tree, tmp_path / "paged.beton")
    with benchlib.load(
        path, backend="ffcv", order="quasi-random", recipe=SMALL, batch_size=2, workers=1
    ) as loader:
        first, second = epoch_of(loader), epoch_of(loader)
        loader.set_epoch(0)
        assert epoch_of(loader) == first != second
    assert sorted(first) == sorted(second) == list(range(COUNT)) != first


def test_sequential_order_keeps_the_augmentation(tree):
    with benchlib.load(tree, backend="ffcv", order="sequential", recipe=SMALL, workers=999) as loader:
        assert epoch_of(loader) == list(range(COUNT))
        assert not torch.equal(next(iter(loader))[0], next(iter(loader))[0])
    with pytest.raises(BenchlibError, match="contradicts"):
        benchlib.load(tree, backend="ffcv", order="sequential", shuffle=True)


@pytest.mark.parametrize("backend", ["ffcv", "native"])
def test_a_damaged_jpeg_in_a_beton_is_named(tree, tmp_path, backend):
    path = benchlib.convert(tree, tmp_path / "a.beton", encoding="jpeg")
    with path.open("r+b") as file:
        file.seek(int(open_source(path).images["offset"][5]))
        file.write(bytes(100))
    with pytest.raises(BenchlibError, match="sample 5"):
        list(benchlib.load(path, backend=backend, recipe=SMALL, workers=1))
