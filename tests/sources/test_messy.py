"""Datasets as people really have them give the same samples on every backend and converter."""

import os
import shutil
import struct
import subprocess
import sys
import zlib

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

import benchlib
from benchlib import BenchlibError
from tests.backends.test_hdf5 import LABELS, PIXELS, write
from tests.support import SMALL, all_images, coded_picture, real_data, require_backend, samples_in

# In the order of the scan. The last class has no validation images.
GOOD = [
    "a b/0.JPG", "a b/1.jpeg", "a b/deep/er/2.PnG", "bée 蜂/3 é.jpg", "bée 蜂/4.bmp", "bée 蜂/\udcff5.jpg",
    "c/6-png.jpg", "c/7-gif.jpg", "c/8-link.jpg",
]  # fmt: skip
JUNK = [
    ".DS_Store",
    "a b/._0.JPG",
    "a b/Thumbs.db",
    "a b/notes.txt",
    "__MACOSX/a b/0.JPG",
    ".ipynb_checkpoints/0.jpg",
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    valid = home / "my data" / "validation"
    for name in [*GOOD, *JUNK, "../Train/a b/0.jpg", "../Train/absent/0.jpg"]:
        (valid / name).parent.mkdir(parents=True, exist_ok=True)
        (valid / name).write_text("junk")
    for sample, name in enumerate(GOOD):
        kind = {"6": "PNG", "7": "GIF"}.get(name[2])
        coded_picture(sample).save(valid / name, kind, quality=98)
    (valid / GOOD[8]).rename(home / "elsewhere.jpg")
    (valid / GOOD[8]).symlink_to(home / "elsewhere.jpg")
    (valid / "c" / "loop").symlink_to(valid)
    (valid / "c" / "itself").symlink_to("itself")
    return home


@pytest.mark.parametrize("way", ["pytorch", "hdf5", "ffcv", "dali-cpu", "native", "a.h5", "a.beton"])
def test_a_messy_read_only_tree(home, tmp_path, monkeypatch, way):
    require_backend(way)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home)
    for path in (home / "my data").rglob("*"):
        if not path.is_symlink():
            path.chmod(0o555)
    state = {path: path.lstat().st_ctime_ns for path in home.rglob("*")}
    source = benchlib.convert("my data", tmp_path / way, split="val", size=32) if "." in way else "~/my data"
    with benchlib.load(
        source, backend="auto" if "." in way else way, split="val", recipe=SMALL, workers=1
    ) as loader:
        ((images, labels),) = loader
    assert loader.classes == ["a b", "absent", "bée 蜂", "c"]
    assert (samples_in(images), labels.tolist()) == (list(range(9)), [0, 0, 0, 2, 2, 2, 3, 3, 3])
    assert {path: path.lstat().st_ctime_ns for path in home.rglob("*")} == state


@pytest.mark.parametrize("backend", ["pytorch", "hdf5", "dali-cpu", "native"])
def test_images_with_no_class_folders_load_on_request(tmp_path, backend):
    require_backend(backend)
    for sample in range(3):
        coded_picture(sample).save(tmp_path / f"{sample}.jpg", quality=98)
    with pytest.raises(BenchlibError, match=r"3 images are not in class folders.*unlabelled=True"):
        benchlib.load(tmp_path, backend=backend)
    with benchlib.load(
        tmp_path, backend=backend, unlabelled=True, split="all", recipe=SMALL, workers=0
    ) as loader:
        ((images, labels),) = loader
    assert (samples_in(images), labels.tolist(), loader.classes) == ([0, 1, 2], [0, 0, 0], ["unlabelled"])


def huge(kind, path):
    """A header that claims 13,300 x 13,300 pixels, just over the limit."""
    Image.new("RGB", (8, 8)).save(path, kind)
    data = bytearray(path.read_bytes())
    if kind == "PNG":
        data[16:24] = struct.pack(">II", 13300, 13300)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    else:
        data[(at := data.index(b"\xff\xc0") + 5) : at + 4] = struct.pack(">HH", 13300, 13300)
    path.write_bytes(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("backend", ["pytorch", "hdf5", "ffcv", "dali-cpu", "native"])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: huge("JPEG", path), "175 megapixels"),
        (lambda path: huge("PNG", path), "175 megapixels"),
        (lambda path: shutil.copy(real_data("image-kinds/jpeg/monkey12.jpg"), path), "not a kind of image"),
        (lambda path: path.symlink_to("gone"), "No such file"),
    ],
)
def test_what_cannot_be_decoded_is_refused_by_name(tmp_path, backend, make, cause):
    require_backend(backend)
    (tmp_path / "class").mkdir()
    coded_picture(0).save(tmp_path / "class" / "good.jpg")
    make(tmp_path / "class" / "odd.jpg")
    with pytest.raises(BenchlibError, match=rf"odd\.jpg.*{cause}"):
        list(benchlib.load(tmp_path, backend=backend, recipe=SMALL, workers=0))


def test_cmyk_has_its_true_colours_and_photos_are_upright(tmp_path):
    (tmp_path / "cmyk").mkdir()
    Image.new("CMYK", (32, 32), (0, 255, 255, 0)).save(tmp_path / "cmyk" / "red.jpg", quality=100)
    (tmp_path / "exif").symlink_to(real_data("image-kinds/exif"))
    red, upright, *turned = all_images(
        benchlib.load(tmp_path, split="all", recipe=SMALL, dtype="uint8")
    ).float()
    assert red.mean((1, 2)).tolist() == pytest.approx([255, 0, 0], abs=1)
    assert [(one - upright).abs().mean() < 3 for one in turned] == [
        True,
        True,
    ]  # each has its own number drawn in


@pytest.mark.parametrize("backend", ["hdf5", "native"])
@pytest.mark.parametrize(
    "labels", [LABELS.astype(">i4"), LABELS.astype(">f8"), np.array([b"ant", b"bee", b"cat", b"dog"])[LABELS]]
)
def test_big_endian_whole_float_and_string_labels(tmp_path, backend, labels):
    path = write(tmp_path / "a.h5", images=PIXELS, labels=labels)
    with benchlib.load(path, backend=backend, recipe="none", dtype="uint8", split="all", workers=0) as loader:
        ((images, found),) = loader
    assert (np.array_equal(images.permute(0, 2, 3, 1), PIXELS), found.tolist()) == (True, LABELS.tolist())
    assert loader.classes == (["ant", "bee", "cat", "dog"] if labels.dtype.kind == "S" else list("0123"))


def matlab(path):
    """MATLAB stores an H x W x C x N array with its axes reversed, which would pass for transposed NCHW."""
    with h5py.File(path, "w", userblock_size=512) as file:
        file["images"], file["labels"] = PIXELS.transpose(0, 3, 2, 1), LABELS.astype(np.uint8)[:, None]
        file["images"].attrs["MATLAB_class"] = np.bytes_("uint8")


def unknown_filter(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("images", PIXELS.shape, "u1", compression=31999, allow_unknown_filter=True)
        file["labels"] = LABELS


@pytest.mark.parametrize("backend", ["hdf5", "native", "pytorch"])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (matlab, "MATLAB"),
        (unknown_filter, "filter 31999"),
        (
            lambda path: write(path, images=PIXELS, labels=LABELS[1:]),
            "12 images in /images, but /labels .* has 11",
        ),
    ],
)
def test_hdf5_that_would_be_misread_is_refused(tmp_path, backend, make, cause):
    make(tmp_path / "a.h5")
    with pytest.raises(BenchlibError, match=cause):
        benchlib.load(tmp_path / "a.h5", backend=backend)


def test_hdf5_that_a_writer_has_locked(tmp_path):
    path = write(tmp_path / "a.h5", images=PIXELS, labels=LABELS)
    script = f"import h5py; file = h5py.File({str(path)!r}, 'a'); print(flush=True); input()"
    environment = {k: v for k, v in os.environ.items() if k != "HDF5_USE_FILE_LOCKING"}
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, env=environment) as writer:
        writer.stdout.readline()
        with pytest.raises(BenchlibError, match="A writer has it open"):
            benchlib.load(path)
        writer.communicate(b"\n")
    assert torch.equal(next(iter(benchlib.load(path, split="all")))[1], torch.from_numpy(LABELS))
