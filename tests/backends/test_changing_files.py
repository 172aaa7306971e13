"""A loader keeps to the file that it opened, or raises."""

import os
import shutil
import threading
from itertools import chain, islice, repeat

import numpy as np
import pytest
import torch

import benchlib
from benchlib import BenchlibError
from tests.backends.test_hdf5 import write
from tests.formats.test_odd_files import virtual
from tests.support import CLASSES, SMALL, require_backend

LABELS = np.arange(60) % 4
PIXELS = np.broadcast_to(50 + 50 * LABELS[:, None, None, None], (60, 40, 40, 3)).astype(np.uint8)
CHANGES = {
    "truncated": lambda path, other: os.truncate(path, path.stat().st_size // 3),
    "rewritten": lambda path, other: path.write_bytes(other.read_bytes()),
    "replaced": lambda path, other: other.replace(path),
    "deleted": lambda path, other: path.unlink(),
}
PLAIN = {"recipe": "none", "dtype": "uint8", "batch_size": 4}


def right_or_refused(batches, name, is_right):
    """Returns whether all of them came."""
    try:
        for batch in batches:
            assert is_right(*batch)
    except BenchlibError as error:
        assert name in str(error)  # noqa: PT017 - an error is one of two right outcomes
        return False
    return True


def belong_together(images, labels):
    return bool((images == (50 + 50 * labels).view(-1, 1, 1, 1)).all())


def pair(folder, suffix, **options):
    """Two files of one size, with the samples in opposite orders."""
    sources = [
        write(folder / f"{step}.hdf5", images=PIXELS[::step], labels=LABELS[::step]) for step in (1, -1)
    ]
    return [
        benchlib.convert(source, folder / f"{name}{suffix}", workers=0, **options)
        for source, name in zip(sources, ("data", "other"), strict=True)
    ]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize(
    ("backend", "suffix", "storage"),
    [
        ("hdf5", ".h5", {}),
        ("hdf5", ".h5", {"chunk": 8, "compression": "lzf"}),
        ("native", ".h5", {}),
        ("native", ".h5", {"compression": "blosc2"}),
        ("native", ".beton", {}),
    ],
)
def test_a_file_that_changes_under_a_loader(tmp_path, backend, suffix, storage, started, change):
    path, other = pair(tmp_path, suffix, **storage)
    with benchlib.load(path, backend=backend, workers=1, **PLAIN) as loader:
        epoch = iter(loader)
        list(islice(epoch, int(started)))
        CHANGES[change](path, other)
        right_or_refused(epoch, path.name, belong_together)
        whole = right_or_refused(loader, path.name, belong_together)
    if change in ("truncated", "rewritten"):
        assert not whole
    elif backend == "native":
        assert whole


def test_ffcv_survives_a_file_that_shrinks_while_it_reads(tmp_path):
    require_backend("ffcv")
    path, other = pair(tmp_path, ".beton")
    with benchlib.load(path, backend="ffcv", workers=1, **PLAIN) as loader:
        kept = path.with_name("kept.beton")
        kept.hardlink_to(path)
        other.rename(path)
        assert right_or_refused(loader, path.name, belong_together)
        kept.replace(path)
        timer = threading.Timer(0.05, os.truncate, (path, 100))
        timer.start()
        assert not right_or_refused(chain.from_iterable(repeat(loader, 10_000)), path.name, belong_together)
        timer.join()


@pytest.mark.parametrize("backend", ["hdf5", "native"])
def test_a_virtual_source_that_goes_missing_under_a_loader(tmp_path, backend):
    with benchlib.load(virtual(tmp_path), backend=backend, workers=0, **PLAIN) as loader:
        (tmp_path / "part1.h5").unlink()
        with pytest.raises(BenchlibError, match=r"part1\.h5"):
            list(loader)


@pytest.mark.parametrize("backend", ["pytorch", "dali-cpu", "native"])
def test_an_image_file_that_is_cut_under_a_loader(tree, tmp_path, backend):
    require_backend(backend)
    source = shutil.copytree(tree, tmp_path / "tree")
    with benchlib.load(source, backend=backend, recipe=SMALL, batch_size=2, workers=1) as loader:
        os.truncate(cut := source / CLASSES[0] / "05.jpg", cut.stat().st_size - 200)
        with pytest.raises(BenchlibError, match=r"05\.jpg"):
            list(loader)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("memory_mb", "workers"), [(0, 0), (0, 1), (None, 0)])
def test_a_file_that_changes_under_a_regression_loader(tmp_path, change, memory_mb, workers):
    values = np.arange(3000.0)
    path, other = (
        write(tmp_path / name, X=v, Y=v) for name, v in (("data.h5", values), ("b.h5", values[::-1]))
    )
    with benchlib.load_regression(path, x="X", y="Y", memory_mb=memory_mb, workers=workers) as loader:
        CHANGES[change](path, other)
        assert right_or_refused(loader, "data.h5", torch.equal) == (memory_mb is None)
