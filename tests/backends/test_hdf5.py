"""Files that benchlib did not write, the three modes, and chunk-aware shuffling."""

import subprocess
import sys
import warnings

import h5py
import numpy as np
import pytest
import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder

import benchlib
from benchlib import BenchlibError
from benchlib.bench.resources import Resources
from benchlib.loading.orders import by_chunk
from tests.support import all_images, real_data

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 5, 3), np.uint8)
LABELS = np.arange(12) % 4


def write(path, **datasets):
    with h5py.File(path, "w") as file:
        for name, data in datasets.items():
            file.create_dataset(name, **(data if isinstance(data, dict) else {"data": data}))
    return path


def load(path, **options):
    return benchlib.load(
        path, **{"backend": "hdf5", "recipe": "none", "dtype": "uint8", "workers": 0, "seed": 0, **options}
    )


@pytest.mark.parametrize("name", ["train", "test"])
def test_catvnoncat(name):
    path = real_data(f"hdf5/{name}_catvnoncat.h5")
    with load(path, split="all", batch_size=500, workers=1) as loader, h5py.File(path) as file:
        ((images, labels),) = loader
        assert np.array_equal(images.permute(0, 2, 3, 1), file[f"{name}_set_x"])
        assert np.array_equal(labels, file[f"{name}_set_y"])
        assert loader.classes == ["non-cat", "cat"]


@pytest.mark.parametrize("hooks", [{}, {"transform": lambda picture: picture}])
@pytest.mark.parametrize("mode", ["disk", "memory"])
@pytest.mark.parametrize(
    ("stored", "expected", "labels"),
    [
        (PIXELS, PIXELS, LABELS.astype(">u2")),
        (PIXELS.transpose(0, 3, 1, 2), PIXELS, LABELS.astype(np.int8)[:, None]),
        (PIXELS[..., 0], PIXELS[..., :1], LABELS.astype(np.uint64)),
        (PIXELS[:, None, ..., 0], PIXELS[..., :1], LABELS),
        ({"data": PIXELS, "chunks": (8, 3, 3, 1), "compression": "gzip", "shuffle": True}, PIXELS, LABELS),
    ],
)
def test_any_layout_and_label_type_is_found_in_groups(tmp_path, stored, expected, labels, mode, hooks):
    path = write(tmp_path / "a.data", **{"set/one/pictures": stored, "set/truth": labels, "sizes": [1, 2]})
    with load(path, split="all", mode=mode, **hooks) as loader:
        ((images, delivered),) = loader
    assert np.array_equal(images.permute(0, 2, 3, 1), expected)
    assert (delivered.dtype, delivered.tolist(), loader.classes) == (
        torch.int64,
        LABELS.tolist(),
        list("0123"),
    )


def test_an_ambiguous_file_lists_the_candidates(tmp_path):
    path = write(tmp_path / "a.h5", a=PIXELS, b=PIXELS[::-1], fine=LABELS, coarse=LABELS // 2)
    with pytest.raises(BenchlibError, match=r"x= from: /a \(12, 6, 5, 3\) uint8, /b \("):
        load(path)
    with pytest.raises(BenchlibError, match=r"y= from: /coarse, /fine"):
        load(path, x="b")
    with pytest.raises(BenchlibError, match=r"x='c' is not a dataset of images.*from: /a"):
        load(path, x="c")
    ((images, labels),) = load(path, x="b", y="coarse", shuffle=False)
    assert np.array_equal(images[0].permute(1, 2, 0), PIXELS[-1])
    assert labels.tolist() == (LABELS // 2).tolist()


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"x": PIXELS, "y": LABELS[:5]}, "12 images in /x, but /y .* has 5 labels"),
        ({"x": PIXELS[:0], "y": LABELS[:0]}, "no labelled images"),
        ({"x": PIXELS[:, :3], "y": LABELS}, "Cannot tell the channels"),
        ({"x": PIXELS, "y": LABELS << 40}, "measurements or ids"),
        (
            {
                "x": {
                    "shape": (12, 6, 5, 3),
                    "dtype": "u1",
                    "compression": 305,
                    "allow_unknown_filter": True,
                },
                "y": LABELS,
            },
            "filter 305",
        ),
    ],
)
def test_a_file_that_cannot_be_read_rightly_says_why(tmp_path, datasets, message):
    with pytest.raises(BenchlibError, match=message):
        load(write(tmp_path / "a.h5", **datasets))


@pytest.mark.parametrize("encoding", ["raw", "jpeg"])
def test_memory_mode_reads_the_file_only_once(even_tree, tmp_path, encoding):
    path = benchlib.convert(even_tree, tmp_path / "a.h5", size=None, encoding=encoding)
    expected = all_images(load(path))
    with load(path, mode="memory", workers=2) as loader:
        path.unlink()
        assert torch.equal(all_images(loader), expected)
        assert loader.reads.endswith("in memory")


APPENDER = """
import sys, h5py
with h5py.File(sys.argv[1], "w", libver="latest") as file:
    options = {"maxshape": (None, 4, 4, 3), "chunks": (8, 4, 4, 3), "compression": sys.argv[2] or None}
    x = file.create_dataset("x", (0, 4, 4, 3), "u1", **options)
    y = file.create_dataset("y", (0,), "i8", maxshape=(None,))
    file.swmr_mode = True
    for line in sys.stdin:
        for dataset, count in zip((x, y), map(int, line.split())):
            for row in range(len(dataset), count):
                dataset.resize(row + 1, axis=0)
                dataset[row] = row
            dataset.flush()
        print(flush=True)
"""


@pytest.mark.parametrize(("workers", "compression"), [(0, ""), (2, ""), (2, "gzip")])
def test_swmr_takes_in_new_samples_at_each_epoch(tmp_path, workers, compression):
    command = [sys.executable, "-c", APPENDER, tmp_path / "a.h5", compression]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:

        def append(images, labels):
            print(images, labels, file=writer.stdin, flush=True)
            writer.stdout.readline()

        def samples(batches):
            pairs = [
                pair for x, y in batches for pair in zip(x[:, 0, 0, 0].tolist(), y.tolist(), strict=True)
            ]
            assert all(pixel == label for pixel, label in pairs)
            return sorted(label for _, label in pairs)

        append(5, 5)
        with pytest.raises(BenchlibError, match="mode='swmr'"):
            load(tmp_path / "a.h5")
        with load(tmp_path / "a.h5", mode="swmr", workers=workers, batch_size=2) as loader:
            epoch = iter(loader)
            first = next(epoch)
            append(20, 17)  # three images have no label yet
            assert samples([first, *epoch]) == list(range(5))
            assert samples(loader) == list(range(17))
            assert (len(loader), len(loader.classes)) == (9, 17)
            append(20, 20)
            assert samples(loader) == list(range(20))


@pytest.fixture(scope="module")
def big_chunks(tmp_path_factory):
    """1,030 noisy images of 12 kB, sorted into 21 classes, in gzip chunks of 50. Two pixels hold the row."""
    pixels = np.random.default_rng(0).integers(0, 64, (1030, 64, 64, 3), np.uint8)
    pixels[:, 0, 0, 0], pixels[:, 0, 1, 0] = np.divmod(np.arange(1030), 256)
    images = {"data": pixels, "chunks": (50, 64, 64, 3), "compression": "gzip", "compression_opts": 1}
    return write(tmp_path_factory.mktemp("chunks") / "a.h5", x=images, y=np.arange(1030) // 50)


def rows_of(loader):
    rows = []
    for images, labels in loader:
        batch = images[:, 0, 0, 0].long() * 256 + images[:, 0, 0, 1]
        assert torch.equal(batch // 50, labels)
        rows += batch.tolist()
    return rows


def amplification(loader, path, batches):
    before = Resources().usage().read_bytes
    images = sum(len(labels) for (_, labels), _ in zip(loader, range(batches), strict=False))
    return (Resources().usage().read_bytes - before) / (path.stat().st_size * images / 1030)


quiet = pytest.mark.filterwarnings("ignore:Batches from")


@quiet
@pytest.mark.parametrize("options", [{"buffer_mb": 4}, {"buffer_mb": 1.1}, {}, {"split": "all"}])
@pytest.mark.parametrize("transform", [None, np.asarray])  # batches made in the caller, and in the workers
def test_by_default_each_chunk_is_read_once_per_epoch_over_all_workers(big_chunks, options, transform):
    kept = {"persistent_workers": True}  # what a worker reads as it starts would count too
    with load(big_chunks, workers=2, batch_size=16, transform=transform, **kept, **options) as loader:
        rows = rows_of(loader)
        assert sorted(rows) == list(range(1030))
        assert (rows == sorted(rows)) == ("split" in options)
        assert 0.9 < amplification(loader, big_chunks, len(loader)) < 1.15


@pytest.mark.parametrize("chunk", [None, 1, 50])
def test_a_shuffled_read_of_unfiltered_data_fetches_only_its_image(big_chunks, tmp_path, chunk):
    path = benchlib.convert(big_chunks, tmp_path / "plain.h5", chunk=chunk, compression=None)
    with load(path) as loader:
        assert amplification(loader, path, len(loader)) < 1.1


def test_the_naive_order_stays_selectable(big_chunks):
    with load(big_chunks, order="random", batch_size=16) as loader:
        assert amplification(loader, big_chunks, 2) > 35


@quiet
def test_chunk_aware_order_follows_seed_and_epoch_whatever_the_workers(big_chunks):
    options = {"batch_size": 16, "buffer_mb": 4}
    with load(big_chunks, **options) as alone, load(big_chunks, workers=2, **options) as two:
        first, second = rows_of(alone), rows_of(alone)
        for _ in two:
            break
        assert first != second == rows_of(two)
    assert rows_of(load(big_chunks, seed=1, **options)) != first


@quiet
def test_a_spawned_worker_shares_the_buffer(big_chunks):
    with load(big_chunks, workers=1, buffer_mb=4, start_method="spawn") as loader:
        assert sorted(rows_of(loader)) == list(range(1030))


@quiet
def test_the_buffer_keeps_to_its_budget(big_chunks):
    assert 3.9e6 < load(big_chunks, buffer_mb=4)._worker()._ring.array.nbytes <= 4e6
    with pytest.raises(BenchlibError, match=r"at least 2\.2"):
        load(big_chunks, buffer_mb=1)


def test_badly_mixed_classes_are_a_warning_that_a_shuffled_file_cures(big_chunks):
    with pytest.warns(UserWarning, match="are sorted.*shuffle=True"):
        assert load(big_chunks, buffer_mb=4).shuffle_quality() < 0.3
    with warnings.catch_warnings(action="error"):
        assert load(big_chunks).shuffle_quality() > 0.95
        cured = load(big_chunks, buffer_mb=4, chunk=50, compression="lzf", preshuffle=True)
        assert cured.shuffle_quality() > 0.9
    assert sorted(rows_of(cured)) == list(range(1030))


@quiet
def test_chunk_aware_loading_passes_verification(varied_tree):
    options = {
        "size": 40,
        "image_size": 32,
        "chunk": 10,
        "compression": "lzf",
        "batch_size": 8,
        "buffer_mb": 0.2,
    }
    verdict = benchlib.verify(varied_tree, backend="hdf5", workers=2, samples=100, **options)
    assert verdict.ok
    assert verdict.shuffle_quality < 0.75


@pytest.mark.parametrize("options", [{"backend": "hdf5"}, {"backend": "native", "format": "hdf5"}])
def test_a_copy_that_nobody_asked_for_keeps_the_whole_image(tree, options):
    transform = transforms.Compose([transforms.Resize((16, 16)), transforms.PILToTensor()])
    options = {"transform": transform, "dtype": "uint8", "shuffle": False, "workers": 0, "seed": 0, **options}
    expected = torch.stack([image for image, _ in ImageFolder(tree, transform)]).int()
    assert (all_images(benchlib.load(tree, **options)) - expected).abs().max() <= 1
    with pytest.raises(BenchlibError, match=r"centre square.*fit='crop'"):
        benchlib.load(tree, size=32, **options)
    assert benchlib.load(tree, size=32, fit="crop", **options).reads.endswith("raw")


def test_chunks_that_would_mix_badly_are_refused_unless_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(by_chunk, "BUFFER_MB", 0.01)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset(
            "x", data=np.ones((2000, 4, 4, 3), "u1"), chunks=(100, 4, 4, 3), compression="lzf"
        )
        file["y"] = np.arange(2000) // 100
    with pytest.raises(BenchlibError, match=r"as many classes.*order='chunk-aware'"):
        benchlib.load(tmp_path / "a.h5")
    assert benchlib.load(tmp_path / "a.h5", order="chunk-aware").shuffle_quality() < 0.75
