"""Files that earlier releases wrote still open, whole. Add a folder per format version; change none."""

import pytest

import benchlib
from tests.support import CLASSES, COUNT, ROOT, SMALL, epoch_of, samples_in

STORED = ROOT / "tests" / "stored"
HELD_OUT = [0, 4, 9, 16]  # by the names of the files that version 3 was converted from


@pytest.mark.parametrize(
    "name", ["v1/nhwc.h5", "v1/nchw-gzip.h5", "v1/jpeg.h5", "v1/raw.beton", "v1/jpeg.beton"]
)
def test_converted_files(name):
    with benchlib.load(STORED / name, backend="hdf5", split="all", recipe=SMALL, workers=0) as loader:
        assert loader.classes == CLASSES
        assert epoch_of(loader) == list(range(COUNT))


@pytest.mark.parametrize("name", ["v2/classes.tar", "v2/classes.parquet", "v2/classes.litdata"])
def test_shards(name):
    with benchlib.load(STORED / name, shuffle=False, recipe=SMALL, workers=0) as loader:
        assert (loader.classes, epoch_of(loader)) == (CLASSES, list(range(COUNT)))


@pytest.mark.parametrize("suffix", ["h5", "beton", "tar", "parquet"])
@pytest.mark.parametrize(
    ("name", "classes", "labels"),
    [("float", [], [0.5, 1.5, 2.5]), ("multilabel", ["old", "wet"], [[0, 1], [1, 1], [1, 0]])],
)
def test_other_targets(name, classes, labels, suffix):
    with benchlib.load(STORED / "v2" / f"{name}.{suffix}", shuffle=False, recipe=SMALL, workers=0) as loader:
        ((images, got),) = loader
        assert (loader.classes, samples_in(images), got.tolist()) == (classes, [0, 1, 2], labels)


def test_bands():
    ((images, labels),) = benchlib.load(STORED / "v2" / "bands.h5", shuffle=False)
    assert (images.shape, labels.tolist()) == ((3, 5, 2, 2), [0, 1, 1])
    assert images.permute(0, 2, 3, 1).flatten().tolist() == [value / 4 for value in range(60)]


def test_results():
    table = benchlib.read_results(STORED / "v1" / "results.json")
    assert table[["case", "status", "repeats"]].values.tolist() == [
        ["hdf5", "ok", 2],
        ["dali-gpu", "skipped", 0],
    ]
    assert table["images_per_s"][0] == pytest.approx(775.70, rel=1e-4)


@pytest.mark.parametrize("name", ["a.h5", "a.beton", "a-*.tar", "a-*.parquet", "a.litdata"])
def test_version_3_keeps_its_split_its_bits_and_the_sides_of_its_samples(name):
    options = {"recipe": SMALL, "workers": 0, "shuffle": False}
    with benchlib.load(STORED / "v3" / name, split="all", **options) as loader:
        assert (loader.classes, epoch_of(loader)) == (CLASSES, list(range(COUNT)))
    with benchlib.load(STORED / "v3" / name, split="val", val_fraction=0.25, **options) as loader:
        assert epoch_of(loader) == HELD_OUT
