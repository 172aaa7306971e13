import io
import os
import subprocess
import sys

import h5py
import numpy as np
import psutil
import pytest
from PIL import Image
from torchvision import datasets, transforms

import benchlib
from benchlib import BenchlibError
from benchlib.data.formats.source import open_source
from tests.support import CLASSES, COUNT, ROOT, coded_picture, eventually, label_of, running

LABELS = [label_of(sample) for sample in range(COUNT)]


def torchvisions(tree, *steps):
    return np.stack([np.asarray(image) for image, _ in datasets.ImageFolder(tree, transforms.Compose(steps))])


@pytest.mark.parametrize(
    ("layout", "x", "y", "axes"),
    [("nhwc", "imgs", "labels", (0, 1, 2, 3)), ("nchw", "data", "label", (0, 3, 1, 2))],
)
def test_plain_h5py_reads_torchvisions_pixels_in_both_layouts(tree, tmp_path, layout, x, y, axes):
    path = benchlib.convert(tree, str(tmp_path / "new" / "a.hdf5"), size=21, layout=layout)
    with h5py.File(path) as file:
        assert sorted(file) == sorted([x, y, "classes"])
        assert np.array_equal(
            file[x], torchvisions(tree, transforms.Resize(21), transforms.CenterCrop(21)).transpose(axes)
        )
        assert (file[y].dtype, file[y][:].tolist()) == (np.int64, LABELS)
        assert file["classes"].asstr()[:].tolist() == CLASSES
        assert '"format_version": 3' in file.attrs["benchlib"]
    assert os.listdir(path.parent) == ["a.hdf5"]


@pytest.mark.parametrize(
    ("chunk", "compression", "rows", "filters"),
    [
        (None, None, None, ()),
        (1, False, 1, ()),
        (500, "none", COUNT, ()),
        (500, "lzf", COUNT, ("lzf",)),
        (1, "gzip", 1, ("gzip:4",)),
        (5, ("gzip", 9), 5, ("gzip:9",)),
        (20, "LZ4", 20, ("lz4",)),
        (7, "zstd:7", 7, ("zstd:7",)),
        (7, "blosc2", 7, ("blosc2",)),
    ],
)
def test_every_chunking_and_codec_is_lossless(even_tree, tmp_path, chunk, compression, rows, filters):
    path = benchlib.convert(even_tree, tmp_path / "a.h5", size=None, chunk=chunk, compression=compression)
    with h5py.File(path) as file:
        assert np.array_equal(file["imgs"], torchvisions(even_tree))
        assert file["imgs"].chunks == (rows and (rows, 40, 48, 3))
    report = benchlib.inspect(path)
    assert report.filters == filters


@pytest.mark.parametrize("compression", ["lzf", "gzip", "lz4", "zstd", "blosc2"])
def test_every_codec_does_compress(tmp_path, compression):
    with h5py.File(tmp_path / "plain.h5", "w") as file:
        file["x"], file["y"] = np.full((20, 64, 64, 3), 7, np.uint8), np.zeros(20, int)
    path = benchlib.convert(tmp_path / "plain.h5", tmp_path / "a.h5", chunk=8, compression=compression)
    assert benchlib.inspect(path).compression_ratio > 10
    assert (open_source(path).read(slice(None)) == 7).all()


@pytest.mark.parametrize("compression", ["lzf", "gzip", "gzip:0", "lz4", "zstd", "blosc2"])
def test_chunks_that_a_codec_cannot_shrink_are_stored_whole(tmp_path, compression):
    noise = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), np.uint8)
    with h5py.File(tmp_path / "noise.h5", "w") as file:
        file["x"], file["y"] = noise, np.zeros(20, int)
    with h5py.File(
        benchlib.convert(tmp_path / "noise.h5", tmp_path / "a.h5", chunk=4, compression=compression)
    ) as file:
        assert np.array_equal(file["x"], noise)


@pytest.mark.parametrize("suffix", [".h5", ".beton"])
@pytest.mark.parametrize(
    ("fit", "size", "sizes"),
    [
        ("crop", 50, [(50, 50)] * 3),
        ("stretch", 20, [(20, 20)] * 3),
        ("short", 40, [(48, 40), (37, 52), (57, 40)]),
        ("long", 50, [(48, 40), (36, 50), (50, 35)]),
    ],
)
def test_each_fit_gives_its_shapes(tree, tmp_path, suffix, fit, size, sizes):
    stored = open_source(benchlib.convert(tree, tmp_path / f"a{suffix}", size=size, fit=fit, encoding="jpeg"))
    assert [stored.image(index).size for index in range(3)] == sizes
    assert (stored.classes, stored.labels.tolist(), stored.reads) == (CLASSES, LABELS, f"{size}-px JPEG")


@pytest.mark.parametrize("resizer", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_each_resizer_is_pillows(tree, tmp_path, resizer):
    stored = open_source(benchlib.convert(tree, tmp_path / "a.beton", size=9, fit="stretch", resizer=resizer))
    assert np.array_equal(
        stored.image(0), open_source(tree).image(0).resize((9, 9), Image.Resampling[resizer.upper()])
    )


def test_jpeg_at_full_size_keeps_the_original_bytes_as_documented(tree, tmp_path):
    with h5py.File(benchlib.convert(tree, tmp_path / "a.h5", size=None, encoding="jpeg")) as file:
        stored = [file["jpeg"][file["offsets"][i] : file["offsets"][i + 1]].tobytes() for i in range(COUNT)]
    assert stored == [open_source(tree).encoded(index) for index in range(COUNT)]


def test_quality_trades_bytes_for_pixels(varied_tree, tmp_path):
    low, high = (
        open_source(
            benchlib.convert(varied_tree, tmp_path / f"{q}.beton", size=40, encoding="jpeg", quality=q)
        )
        for q in (20, 95)
    )
    assert len(low.encoded(0)) < len(high.encoded(0))
    assert (
        Image.open(io.BytesIO(low.encoded(0))).quantization[0][0]
        > Image.open(io.BytesIO(high.encoded(0))).quantization[0][0]
    )


@pytest.mark.parametrize(("layout", "shape"), [("nhwc", (COUNT, 40, 48, 1)), ("nchw", (COUNT, 1, 40, 48))])
def test_grayscale(even_tree, tmp_path, layout, shape):
    path = benchlib.convert(even_tree, tmp_path / "a.h5", size=None, channels=1, layout=layout)
    assert benchlib.inspect(path).shape == shape
    again = open_source(benchlib.convert(path, tmp_path / "b.beton"))
    assert np.array_equal(again.image(4), torchvisions(even_tree, transforms.Grayscale())[4])


def test_long_class_names_and_many_classes(tmp_path):
    names = sorted(["é" * 120, *(f"c{number}" for number in range(300))])
    for name in names:
        (tmp_path / "tree" / name).mkdir(parents=True)
        coded_picture(0, 4, 4).save(tmp_path / "tree" / name / "0.png")
    stored = open_source(benchlib.convert(tmp_path / "tree", tmp_path / "a.h5", size=None))
    assert (stored.classes, stored.labels.tolist()) == (names, list(range(301)))


def test_rechunking_in_a_seeded_shuffled_order_keeps_images_with_their_labels(even_tree, tmp_path):
    first = benchlib.convert(
        even_tree, tmp_path / "a.h5", size=None, chunk=10, compression="gzip", layout="nchw"
    )
    orders = []
    for seed in (1, 1, 2):
        path = benchlib.convert(first, tmp_path / "b.h5", chunk=4, compression="lzf", shuffle=True, seed=seed)
        with h5py.File(path) as file:
            order = np.rint((file["data"][:, 0, 0, 0] - 15.0) / 10).astype(int)
            assert np.array_equal(file["data"], torchvisions(even_tree)[order].transpose(0, 3, 1, 2))
            assert file["label"][:].tolist() == [label_of(sample) for sample in order]
            assert (file["data"].chunks[0], file["data"].compression) == (4, "lzf")
        orders.append(order.tolist())
    assert orders[0] == orders[1] != orders[2] != sorted(orders[2]) == list(range(COUNT))
    assert sorted(os.listdir(tmp_path)) == ["a.h5", "b.h5"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.zip", {}, r"\.h5, \.hdf5, \.beton"),
        ("a.h5", {"compression": "gzp"}, "Did you mean 'gzip'"),
        ("a.h5", {"compression": True}, "Choices: none, lzf"),
        ("a.h5", {"compression": "gzip:12"}, "from 0 to 9"),
        ("a.h5", {"compression": "lzf:1"}, "no levels"),
        ("a.h5", {"compression": "lzf", "chunk": None}, "contiguous"),
        ("a.h5", {"compression": "lzf", "encoding": "jpeg"}, "compressed already"),
        ("a.h5", {"chunk": 0}, "chunk=0"),
        ("a.h5", {"size": None}, r"00\.jpg gives \(40, 48, 3\) and .*01\.jpg gives \(52, 37, 3\)"),
        ("a.h5", {"quality": 101}, "from 1 to 100"),
        ("a.beton", {"chunk": 5}, "beton has no option chunk"),
    ],
)
def test_a_bad_request_says_why_and_leaves_nothing(tree, tmp_path, name, options, message):
    with pytest.raises(BenchlibError, match=message):
        benchlib.convert(tree, tmp_path / name, **options)
    assert not os.listdir(tmp_path)


def test_a_full_disk_is_an_error_that_leaves_the_earlier_file(varied_tree, tmp_path):
    # A limit on file size makes writes fail as a full disk does.
    script = f"""
import resource, benchlib
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
for name, options in [("a.h5", {{}}), ("a.h5", {{"chunk": 9, "compression": "lzf"}}),
                      ("a.h5", {{"encoding": "jpeg"}}), ("a.beton", {{}})]:
    try:
        benchlib.convert({str(varied_tree)!r}, {str(tmp_path)!r} + "/" + name, **options)
    except benchlib.BenchlibError as error:
        print(error)
"""
    earlier = {
        name: benchlib.convert(varied_tree, tmp_path / name, size=4).read_bytes()
        for name in ("a.h5", "a.beton")
    }
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("File too large. Check the folder's free space") == 4
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == earlier


def test_a_killed_conversion_leaves_the_earlier_file_and_no_process(varied_tree, tmp_path):
    dest = benchlib.convert(varied_tree, tmp_path / "a.h5", size=4)
    earlier = dest.read_bytes()
    script = f"""
import time, benchlib
from benchlib.base import progress
progress.listener = lambda text: text.startswith("Converting") and (print(flush=True), time.sleep(100))
benchlib.convert({str(varied_tree)!r}, {str(dest)!r}, workers=2)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE) as converting:
        converting.stdout.readline()
        workers = [child.pid for child in psutil.Process(converting.pid).children()]
        converting.kill()
    assert len(workers) == 2
    assert eventually(lambda: not any(map(running, workers)), 10)
    assert dest.read_bytes() == earlier
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".h5", ".partial"]
    benchlib.convert(varied_tree, dest, size=4)
    assert os.listdir(tmp_path) == ["a.h5"]


def test_memory_does_not_grow_with_the_number_of_images(tmp_path):
    script = f"""
import resource, h5py, benchlib
for count in (500, 5000):  # 6 MB and 61 MB
    with h5py.File({str(tmp_path / "in.h5")!r}, "w") as file:
        file.create_dataset("x", (count, 64, 64, 3), "u1")[-1] = 1
        file["y"] = [0] * count
    stored = {{"chunk": 50, "compression": "gzip:0", "layout": "nhwc"}}
    for name, options in [("a.h5", {{}}), ("a.h5", stored), ("a.beton", {{}})]:
        benchlib.convert({str(tmp_path / "in.h5")!r}, {str(tmp_path)!r} + "/" + name, workers=2, **options)
    with open("/proc/self/status") as status:
        own = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    print(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    )
    few_kb, many_kb = np.array(done.stdout.split(), int).reshape(2, 2)
    assert (many_kb - few_kb < 15_000).all()
