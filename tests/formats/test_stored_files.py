"""Files that earlier releases wrote still open, whole. Add a folder per format version; change none."""

import pytest

import benchlib
from tests.support import CLASSES, COUNT, ROOT, SMALL, epoch_of

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize(
    "name", ["v1/nhwc.h5", "v1/nchw-gzip.h5", "v1/jpeg.h5", "v1/raw.beton", "v1/jpeg.beton"]
)
def test_converted_files(name):
    with benchlib.load(STORED / name, backend="hdf5", split="val", recipe=SMALL, workers=0) as loader:
        assert loader.classes == CLASSES
        assert epoch_of(loader) == list(range(COUNT))


def test_results():
    table = benchlib.read_results(STORED / "v1" / "results.json")
    assert table[["case", "status", "repeats"]].values.tolist() == [
        ["hdf5", "ok", 2],
        ["dali-gpu", "skipped", 0],
    ]
    assert table["images_per_s"][0] == pytest.approx(775.70, rel=1e-4)
