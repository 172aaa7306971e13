"""Image files of unusual kinds give the right pixels on every backend, or an error that names them."""

import io

import numpy as np
import pytest
from PIL import Image

import benchlib
from benchlib.data import turbojpeg
from tests.support import CPU_BACKENDS, encoded, put, require, stored

PIXELS = np.asarray(
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 5, 3), np.uint8)).resize((48, 48))
)
PICTURE = Image.fromarray(PIXELS)


def without_huffman_tables(data):
    while 0 < (at := data.find(b"\xff\xc4")) < data.find(b"\xff\xda"):
        data = data[:at] + data[at + 2 + int.from_bytes(data[at + 2 : at + 4]) :]
    return data


def with_stray_bytes(data):
    return data.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1)


def assert_delivered(folder, backend, expected, within=0, **options):
    images, _ = stored(folder, backend, **options)
    errors = [
        np.abs(image.astype(int) - wanted).mean() for image, wanted in zip(images, expected, strict=True)
    ]
    assert max(errors) <= within, errors


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_jpeg_without_tables_never_gets_those_of_the_one_before(tmp_path, backend):
    files = [encoded(PICTURE, optimize=True), without_huffman_tables(encoded(PICTURE))] * 2
    for number, data in enumerate(files):
        put(tmp_path / f"class{number}" / "a.jpg", data)
    options = {"encoding": "jpeg"} if backend in ("hdf5", "ffcv") else {}  # which keeps the bytes
    expected = [np.asarray(Image.open(io.BytesIO(data))) for data in files]
    assert_delivered(tmp_path, backend, expected, within=3 if backend == "ffcv" else 0, **options)


def test_a_warning_about_one_header_leaves_the_fast_decoder_on(tmp_path):
    require(turbojpeg.library(), "needs libjpeg-turbo 3")
    for number in range(5):
        data = encoded(PICTURE)
        put(tmp_path / f"class{number}" / "a.jpg", data if number else with_stray_bytes(data))
    with benchlib.load(tmp_path, backend="native", shuffle=False, workers=1) as loader:
        list(loader)
        assert loader.decoded() == {"pillow": 1, "libjpeg-turbo": 4}
