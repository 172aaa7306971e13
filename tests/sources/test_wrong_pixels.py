"""Files that a decoder would turn into wrong pixels without a word."""

import io
import sys

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from PIL import Image

import benchlib
from benchlib import BenchlibError
from benchlib.data.decoding import turbojpeg
from benchlib.data.decoding.decode import decode
from tests.backends.test_decoding import scene
from tests.sources.test_odd_images import PICTURE, PIXELS, assert_delivered, tiff
from tests.support import CPU_BACKENDS, PEERS, encoded, put, real_data, stored

JPEG_KINDS = {
    "baseline": ("RGB", {}),
    "progressive": ("RGB", {"progressive": True}),
    "restarts": ("RGB", {"restart_marker_rows": 1}),
    "gray": ("L", {}),
    "cmyk": ("CMYK", {}),
}


def without(data, start, stop):
    return data[: int(len(data) * start)] + data[int(len(data) * stop) : -2] + data[-2:]


@pytest.mark.parametrize("kind", JPEG_KINDS)
@pytest.mark.parametrize("hole", [(0.5, 1), (0.25, 0.75), (0.3, 1)])
def test_a_jpeg_that_lacks_data_is_refused_and_a_gray_one_is_not(kind, hole):
    mode, options = JPEG_KINDS[kind]
    picture = scene(200, 240).convert(mode)
    with pytest.raises(BenchlibError, match=r"cut\.jpg"):
        decode(without(encoded(picture, quality=90, **options), *hole), "cut.jpg")
    picture.paste((128,) * len(mode), (0, 90, 240, 200))
    assert decode(encoded(picture, **options) + b"trailer", "whole.jpg").size == (240, 200)


def test_no_real_photo_is_taken_for_cut_and_each_half_of_one_is():
    for file in sorted(real_data("imagenet-300").glob("*/*"))[::3]:
        decode(data := file.read_bytes(), file.name)
        with pytest.raises(BenchlibError):
            decode(without(data, 0.5, 1), file.name)


@pytest.mark.parametrize("backend", [*CPU_BACKENDS, *PEERS, "without turbo", "convert"])
def test_no_backend_fills_a_cut_jpeg_with_gray(tmp_path, backend, monkeypatch):
    data = encoded(scene(200, 240), quality=90)
    put(tmp_path / "photos" / "a" / "whole.jpg", data)
    put(tmp_path / "photos" / "b" / "cut.jpg", without(data, 0.5, 1))
    if backend == "without turbo":
        monkeypatch.setattr(turbojpeg, "library", lambda: None)
    if backend == "convert":
        with pytest.raises(BenchlibError, match=r"cut\.jpg.*missing"):
            benchlib.convert(tmp_path / "photos", tmp_path / "a.h5", workers=0)
        return
    backend = "native" if backend == "without turbo" else backend
    with pytest.raises(BenchlibError, match=r"cut\.jpg.*missing"):
        stored(tmp_path / "photos", backend)
    with pytest.warns(UserWarning, match=r"cut\.jpg"):
        assert stored(tmp_path / "photos", backend, on_error="skip")[1] == [0]


def deep_files(pixels, bits):
    levels = np.rint(pixels * ((2**bits - 1) / 255)).astype(np.uint16)
    header = b"P%d 48 48 65535\n" % (5 if pixels.ndim == 2 else 6)
    return {
        "png": bytes(imagecodecs.png_encode(levels)),
        "tif": tiff(levels),
        "ppm": header + levels.astype(">u2").tobytes(),
    }


@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0]], ids=["colour", "gray"])
@pytest.mark.parametrize("bits", [8, 12, 14])
def test_16_bit_files_that_use_fewer_need_bits(pixels, bits):
    for data in deep_files(pixels, bits).values():
        with pytest.raises(BenchlibError, match=r"nearly black.*bits=12"):
            decode(data, "a")
        assert np.array_equal(decode(data, "a", bits=bits, channels=1 if pixels.ndim == 2 else 3), pixels)
        with pytest.raises(BenchlibError, match="too large for bits=7"):
            decode(data, "a", bits=7)
    for data in deep_files(pixels, 16).values():
        assert np.array_equal(decode(data, "a", channels=1 if pixels.ndim == 2 else 3), pixels)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_one_12_bit_file_among_many_is_refused_until_bits_is_given(tmp_path, backend):
    for number in range(30):
        data = deep_files(PIXELS, 12)["png"] if number == 7 else encoded(PICTURE, "PNG")
        put(tmp_path / str(number // 15) / f"{number:02}.png", data)
    with pytest.raises(BenchlibError, match=r"07\.png.*bits=12"):
        stored(tmp_path, backend, on_error="skip")
    assert_delivered(tmp_path, backend, [PIXELS] * 30, bits=12, batch_size=10)


@pytest.mark.parametrize("name", ["a.h5", "b.h5", "a.beton", "a.tar", "a.parquet", "a.litdata"])
def test_a_copy_of_12_bit_files_needs_no_bits(tmp_path, name):
    for kind, data in deep_files(PIXELS, 12).items():
        put(tmp_path / "cells" / kind / f"a.{kind}", data)
    options = {"size": None, "workers": 0, **({"encoding": "jpeg"} if name == "b.h5" else {})}
    with pytest.raises(BenchlibError, match="bits=12"):
        benchlib.convert(tmp_path / "cells", tmp_path / name, **options)
    copy = benchlib.convert(tmp_path / "cells", tmp_path / name, bits=12, **options)
    assert_delivered(copy, "auto", [PIXELS] * 3)
    if name == "a.h5":
        with pytest.raises(BenchlibError, match="bits= is for 16-bit image files"):
            benchlib.load(copy, bits=12)


@pytest.fixture
def with_heic(tmp_path):
    pillow_heif.from_pillow(PICTURE).save(file := io.BytesIO(), quality=-1, chroma=444)
    put(tmp_path / "a" / "1.png", encoded(PICTURE, "PNG"))
    put(tmp_path / "b" / "2.HEIC", file.getvalue())
    put(tmp_path / "b" / "3.png", encoded(PICTURE, "PNG"))
    return tmp_path


@pytest.mark.parametrize("backend", [*CPU_BACKENDS, "webdataset"])
def test_heic_photos_are_read(with_heic, backend):
    assert_delivered(with_heic, backend, [PIXELS] * 3, within=1)


def test_without_pillow_heif_heic_photos_are_refused_or_listed_as_skipped(with_heic, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(BenchlibError, match=r"2\.HEIC.*pip install pillow-heif"):
        benchlib.load(with_heic)
    with pytest.warns(UserWarning, match="HEIC"), benchlib.load(with_heic, on_error="skip") as loader:
        assert loader.skipped == [str(with_heic / "b" / "2.HEIC")]


@pytest.mark.parametrize("name", ["photo", "photo.jpg_large", "photo.dat"])
def test_an_image_whose_name_does_not_say_so_is_not_passed_over(tmp_path, name):
    for file in ("a/1.jpg", "b/2.jpg", "b/2.jpg.bak", f"b/{name}"):
        put(tmp_path / file, encoded(Image.new("RGB", (8, 8))))
    with pytest.raises(BenchlibError, match=rf"{name} is an image"):
        benchlib.load(tmp_path)
