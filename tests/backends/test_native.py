"""What the `native` backend does beyond the contract."""

import json
import os
import shutil
import subprocess
import sys
from itertools import islice

import h5py
import hdf5plugin
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import benchlib
from benchlib import BenchlibError
from benchlib.data.decoding import turbojpeg
from benchlib.data.formats.hdf5 import write as hdf5_write
from tests.support import (
    CLASSES,
    COUNT,
    ROOT,
    SMALL,
    all_images,
    coded_picture,
    epoch_of,
    put,
    real_data,
    require,
)

PIXELS = np.random.default_rng(0).integers(0, 4, (200, 6, 5, 3), np.uint8)


def load(source, **options):
    return benchlib.load(
        source, **{"backend": "native", "recipe": SMALL, "batch_size": 4, "seed": 0, **options}
    )


def write(path, pixels=PIXELS, userblock_size=0, **storage):
    with h5py.File(path, "w", userblock_size=userblock_size) as file:
        file.create_dataset("images", data=pixels, **storage)
        file["labels"] = np.arange(len(pixels))
    return path


def assert_whole(loader, pixels=PIXELS):
    seen = []
    for images, labels in loader:
        assert np.array_equal(images.permute(0, 2, 3, 1), pixels[labels.numpy()])
        seen += labels.tolist()
    assert sorted(seen) == list(range(len(pixels)))


def test_batches_do_not_depend_on_workers_or_batch_size(varied_tree):
    first, *others = (
        all_images(load(varied_tree, recipe="imagenet", workers=workers, batch_size=size))
        for workers, size in ((0, 7), (1, 64), (2, 64), (5, 130))
    )
    assert all(torch.equal(first, other) for other in others)


def test_memory_is_used_again_only_once_every_view_of_it_is_gone(tree):
    with load(tree, workers=1) as loader:
        part = next(iter(loader))[0].numpy()[1:, 0]
        before = part.copy()
        addresses = {images.data_ptr() for _ in range(10) for images, _ in loader}
    assert np.array_equal(part, before)
    assert len(addresses) < 10  # of 60 batches


@pytest.mark.parametrize(
    "storage",
    [
        {},
        {"userblock_size": 512},
        {"chunks": (7, 6, 5, 3)},
        {"chunks": (7, 3, 5, 1)},
        {"chunks": (3, 6, 5, 3), "compression": "gzip", "shuffle": True},
        {"chunks": (30, 6, 5, 3), "compression": "gzip", "fletcher32": True},
        {"chunks": (30, 6, 5, 3), "compression": "lzf"},
        {
            "chunks": (1, 6, 5, 3),
            "compression": "lzf",
            "pixels": PIXELS * 63 ^ PIXELS[::-1] * 17 ^ np.arange(90, dtype="u1").reshape(6, 5, 3),
        },
        {"chunks": (30, 6, 5, 3), **hdf5plugin.LZ4()},
        {"chunks": (30, 6, 5, 3), **hdf5plugin.Zstd()},
        {"chunks": (100, 6, 5, 3), **hdf5plugin.Blosc()},
    ],
)
@pytest.mark.parametrize("order", [None, "random"])
def test_any_hdf5_storage_gives_the_stored_pixels(tmp_path, storage, order):
    with load(write(tmp_path / "a.h5", **storage), recipe="none", dtype="uint8", order=order) as loader:
        assert_whole(loader, storage.get("pixels", PIXELS))


def test_chunks_that_were_never_written_can_be_skipped(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        images = file.create_dataset("images", PIXELS.shape, np.uint8, chunks=(5, 6, 5, 3), fillvalue=9)
        images[:50], file["labels"] = PIXELS[:50], np.arange(200)
    with pytest.warns(UserWarning, match="never written"):
        assert_whole(load(tmp_path / "a.h5", recipe="none", dtype="uint8", on_error="skip"), PIXELS[:50])


def test_jpegs_that_lie_across_hdf5_chunks(varied_tree, tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5_write, "_JPEG_CHUNK_BYTES", 500)
    path = benchlib.convert(varied_tree, tmp_path / "a.h5", encoding="jpeg", size=None)
    assert torch.equal(all_images(load(path)), all_images(load(varied_tree)))


@pytest.mark.filterwarnings("ignore:Batches from")
@settings(max_examples=30)
@given(st.integers(8, 70), st.integers(1, 20), st.integers(0, 150), st.integers(0, 3), st.data())
def test_a_small_ring_serves_every_sample_and_resumes_anywhere(
    tmp_path_factory, chunk, size, spare, workers, data
):
    path = write(tmp_path_factory.mktemp("ring") / "a.h5", chunks=(chunk, 6, 5, 3), compression="lzf")
    options = {"recipe": "none", "dtype": "uint8", "batch_size": size, "workers": workers}
    options["buffer_mb"] = (2 * size + chunk + spare + 1) * 90 / 1e6
    with load(path, **options) as loader, load(path, **options) as resumed:
        assert_whole(loader)
        epoch = iter(loader)
        list(islice(epoch, data.draw(st.integers(0, len(loader) - 1))))
        resumed.load_state_dict(loader.state_dict())
        assert torch.equal(all_images(resumed), all_images(epoch))


def noisy(images, labels):
    return images + torch.rand(1), labels


@pytest.mark.parametrize("done", [0, 2, 6])
def test_a_state_resumes_in_mid_epoch_with_other_workers(tree, done):
    whole, stopped, resumed = (load(tree, workers=workers, batch_transform=noisy) for workers in (1, 2, 0))
    expected = [images for _ in range(3) for images, _ in whole][6 + done :]
    stopped.set_epoch(1)
    list(islice(stopped, done))
    state = json.loads(json.dumps(stopped.state_dict()))
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    got = []
    for epoch in (1, 2):
        resumed.set_epoch(epoch)  # as training loops do
        got += [images for images, _ in resumed]
    assert torch.equal(torch.cat(got), torch.cat(expected))
    resumed.load_state_dict(state)
    assert torch.equal(next(iter(resumed))[0], expected[0])


def test_a_state_of_another_loader_is_refused(tree):
    with pytest.raises(BenchlibError, match="drop_last=False, not True"):
        load(tree, drop_last=True).load_state_dict(load(tree).state_dict())


def test_the_batch_hook_draws_anew_for_each_batch_and_leaves_the_callers_stream(tree):
    before = torch.get_rng_state()
    added = all_images(load(tree, batch_transform=noisy)) - all_images(load(tree))
    assert len(added[::4, 0, 0, 0].round(decimals=4).unique()) == 6
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(ZeroDivisionError):
        list(load(tree, batch_transform=lambda images, labels: 1 / 0))


def test_each_image_is_counted_under_its_decoder(tree, tmp_path):
    require(turbojpeg.library(), "libjpeg-turbo 3 is not installed")
    source = shutil.copytree(tree, tmp_path / "tree")
    kinds = [
        ("PNG", {}),
        ("BMP", {}),
        ("WEBP", {"lossless": True}),
        ("JPEG", {"progressive": True, "quality": 98}),
    ]
    for sample, (kind, options) in enumerate(kinds):
        coded_picture(sample).save(source / CLASSES[0] / f"{sample:02}.jpg", kind, **options)
    with load(source) as loader:
        assert sorted(epoch_of(loader)) == list(range(COUNT))
        assert loader.decoded() == {"benchlib": COUNT - 4} | dict.fromkeys(
            ["libdeflate", "pillow", "libwebp", "libjpeg-turbo"], 1
        )


def test_without_libjpeg_turbo_the_pictures_are_the_same(tmp_path, monkeypatch):
    source = shutil.copytree(
        real_data("image-kinds"), tmp_path / "kinds", ignore=shutil.ignore_patterns("monkey12*")
    )
    options = {"split": "all", "dtype": "uint8", "recipe": "imagenet"}
    expected = all_images(load(source, **options))
    monkeypatch.setattr(turbojpeg, "library", lambda: None)
    with load(source, **options) as loader:
        assert (all_images(loader).float() - expected).abs().mean((1, 2, 3)).max() < 0.3
        assert {"benchlib", "imagecodecs"} <= set(loader.decoded())


def test_a_beton_loads_without_ffcv_numba_or_libjpeg_turbo(tree, tmp_path):
    beton = benchlib.convert(tree, tmp_path / "a.beton", encoding="jpeg", quality=98)
    script = f"""
import sys, benchlib
from tests.support import SMALL
from tests.support import epoch_of
loader = benchlib.load({str(beton)!r}, recipe=SMALL)
print(len(set(epoch_of(loader))), loader.decoded(), {{"ffcv", "numba"}} & set(sys.modules))
"""
    environment = {**os.environ, "BENCHLIB_TURBOJPEG": "none"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.stdout == "23 {'benchlib': 23} set()\n", done.stderr


@pytest.mark.parametrize("where", ["exif", "xmp"])
def test_a_turned_jpeg_comes_out_upright(tmp_path, where):
    (tmp_path / "class").mkdir()
    exif = Image.Exif()
    exif[274] = 3
    tags = {"exif": exif} if where == "exif" else {"xmp": b'<x tiff:Orientation="3"/>'}
    coded_picture(1).save(tmp_path / "class" / "1.jpg", **tags)
    (image,) = all_images(load(tmp_path, recipe="none", dtype="uint8"))
    assert np.array_equal(image.permute(1, 2, 0), np.rot90(Image.open(tmp_path / "class" / "1.jpg"), 2))


def test_a_jpeg_with_a_hole_is_an_error_and_can_be_skipped(varied_tree, tmp_path):
    source = shutil.copytree(varied_tree, tmp_path / "tree")
    data = (bad := source / "class0" / "003.jpg").read_bytes()
    bad.write_bytes(data[:-400] + data[-2:])
    with pytest.raises(BenchlibError, match=r"003\.jpg: part of its data is missing"):
        list(load(source, split="all"))
    with pytest.warns(UserWarning, match=r"003\.jpg"):
        assert load(source, on_error="skip").skipped == [str(bad)]


@pytest.mark.parametrize("name", ["raw.beton", "raw.h5", "gzip.h5"])
def test_a_file_that_shrinks_under_the_loader_is_an_error(tree, tmp_path, name):
    path = benchlib.convert(tree, tmp_path / name, size=40, compression="gzip" if "gzip" in name else None)
    with load(path) as loader:
        os.truncate(path, path.stat().st_size // 3)
        with pytest.raises(BenchlibError, match="cut short"):
            list(loader)


@pytest.mark.parametrize("encoding", ["raw", "jpeg"])
def test_a_beton_with_a_changed_byte_loads_or_is_an_error(tree, tmp_path, encoding):
    whole = benchlib.convert(tree, tmp_path / "a.beton", size=9, encoding=encoding).read_bytes()
    rng, shapes, errors = np.random.default_rng(0), [], []
    for place in rng.choice([*range(2100, 4000), *range(len(whole) - 800, len(whole))], 150):
        content = bytearray(whole)
        content[place] ^= int(rng.integers(1, 256))
        try:
            with load(put(tmp_path / "changed.beton", content), workers=0) as loader:
                shapes.append(all_images(loader).shape)
        except BenchlibError as error:
            errors.append(str(error))
    assert set(shapes) == {(COUNT, 3, 16, 16)}
    assert {"changed.beton" in error for error in errors} == {True}


def test_a_chunk_that_does_not_decompress_is_an_error(tmp_path):
    path = write(tmp_path / "a.h5", chunks=(30, 6, 5, 3), compression="gzip")
    with h5py.File(path, "r+") as file:
        file["images"].id.write_direct_chunk((30, 0, 0, 0), b"no deflate stream")
    with pytest.raises(BenchlibError, match="chunk of sample 30 does not decompress"):
        list(load(path))
