"""An output replaces only an untouched one of the same source and split, and shards stay a whole set."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import benchlib
from benchlib import BenchlibError
from tests.support import COUNT, SMALL, epoch_of, require_backend, write_coded_tree


def bytes_below(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def two_splits(tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    write_coded_tree(root / "train")
    write_coded_tree(root / "val", 20)
    for file in (root / "val").glob("*/*"):
        file.write_bytes(file.read_bytes() + b"\0")
    return root


@pytest.mark.parametrize(
    ("name", "shards"),
    [("a.h5", None), ("a.beton", None), ("a.tar", None), ("a.parquet", 3), ("a.tar", 3), ("a.litdata", None)],
)
def test_only_an_output_of_the_same_source_and_split_is_replaced(two_splits, tree, tmp_path, name, shards):
    require_backend("litdata")
    options = {"dest": tmp_path / name, "shards": shards, "workers": 0}
    benchlib.convert(two_splits, size=8, **options)
    path = benchlib.convert(two_splits, size=9, **options)
    assert benchlib.load(path).reads.startswith("9-px")
    earlier = bytes_below(tmp_path)
    for source, split in ((two_splits, "val"), (tree, None)):
        with pytest.raises(BenchlibError, match=r"another source or split.*overwrite=True"):
            benchlib.convert(source, split=split, **options)
    assert bytes_below(tmp_path) == earlier
    benchlib.convert(two_splits, split="val", overwrite=True, **options)
    assert len(benchlib.load(path, split="all").dataset) == 20
    assert not [name for name in os.listdir(tmp_path) if name.startswith(".")]


def test_an_output_that_the_user_added_to_stays(tree, tmp_path):
    with h5py.File(dest := benchlib.convert(tree, tmp_path / "a.h5", size=8), "r+") as file:
        file["embeddings"] = np.ones((COUNT, 4))
    with pytest.raises(BenchlibError, match=r"has been changed.*overwrite=True"):
        benchlib.convert(tree, dest, size=8)


@pytest.mark.parametrize("name", ["a.h5", "a.beton", "a.tar", "a.parquet"])
def test_a_file_from_elsewhere_and_the_source_itself_stay(tree, tmp_path, name):
    (dest := tmp_path / name).write_text("mine")
    with pytest.raises(BenchlibError, match="overwrite=True"):
        benchlib.convert(tree, dest, size=8)
    assert dest.read_text() == "mine"
    benchlib.convert(tree, dest, size=8, overwrite=True)
    with pytest.raises(BenchlibError, match="the source itself"):
        benchlib.convert(dest, dest, overwrite=True)


def test_a_split_replaces_only_its_own_untouched_outputs(tmp_path):
    one, two, out = tmp_path / "one" / "a.h5", tmp_path / "two" / "a.h5", tmp_path / "out"
    for path in (one, two):
        path.parent.mkdir()
        with h5py.File(path, "w") as file:
            file["X"], file["y"] = np.random.default_rng(0).random((40, 3)), np.arange(40.0)
    for _ in range(2):
        train, _ = benchlib.split_hdf5(one, out)
    with pytest.raises(BenchlibError, match="overwrite=True"):
        benchlib.split_hdf5(two, out)
    with h5py.File(train, "r+") as file:
        file["predictions"] = [1.0]
    with pytest.raises(BenchlibError, match=r"has been changed.*overwrite=True"):
        benchlib.split_hdf5(one, out)
    benchlib.split_hdf5(two, out, overwrite=True)


def convert_and_die(source, dest, shards, steps):
    """Returns whether the conversion was killed, which happens before its rename or deletion `steps`."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    left = iter(range(steps))

    def dying(usual):
        return lambda *args, **options: os._exit(9) if next(left, None) is None else usual(*args, **options)

    try:
        Path.replace, Path.unlink = dying(Path.replace), dying(Path.unlink)
        benchlib.convert(source, dest, shards=shards, size=9, workers=0)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize("shards", [2, 3, 5])
def test_a_whole_set_of_shards_survives_a_kill_at_any_step(tree, tmp_path, shards):
    survivors = []
    for steps in range(100):
        dest = tmp_path / str(steps) / "a.tar"
        benchlib.convert(tree, dest, shards=3, size=8, workers=0)
        was_killed = convert_and_die(tree, dest, shards, steps)
        with benchlib.load(dest.parent / "a-*.tar", recipe=SMALL, shuffle=False, workers=0) as loader:
            assert epoch_of(loader) == list(range(COUNT))
            survivors.append(loader.reads)
        if not was_killed:
            break
    assert survivors[: shards + 1] == ["8-px JPEG"] * (shards + 1)
    assert survivors[-1] == "9-px JPEG"


@pytest.mark.parametrize("suffix", [".tar", ".parquet"])
def test_an_incomplete_or_mixed_set_is_refused(tree, tmp_path, suffix):
    for folder in ("one", "two"):
        benchlib.convert(tree, tmp_path / folder / f"a{suffix}", shards=4, workers=0)
    (tmp_path / "one" / f"a-000003{suffix}").unlink()
    for source in (tmp_path / "one", tmp_path / "one" / f"*{suffix}"):
        with pytest.raises(BenchlibError, match="one of 4 shards, but a-000003"):
            benchlib.load(source)
    assert len(benchlib.load(tmp_path / "one" / f"a-{{000000..000001}}{suffix}").dataset) == 12
    shutil.copy(tmp_path / "two" / f"a-000003{suffix}", tmp_path / "one")
    with pytest.raises(BenchlibError, match="from another conversion"):
        benchlib.load(tmp_path / "one")


@pytest.mark.parametrize("options", [{"chunk": 2}, {"compression": "lzf"}, {"chunk": 3, "shuffle": True}])
def test_rechunking_changes_nothing_else(tmp_path, options):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 3, 8, 6), np.uint8)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("set/photos", data=pixels, chunks=(12, 3, 8, 6), compression="gzip")
        file["set/kind"], file["set/row"], file["notes"] = np.arange(12) % 3, np.arange(12), "by camera 2"
        file["set/photos"].attrs["unit"], file.attrs["year"] = "counts", 2020
    with h5py.File(benchlib.convert(tmp_path / "a.h5", tmp_path / "b.h5", **options)) as file:
        photos, rows = file["set/photos"], file["set/row"][:]
        assert (rows.tolist() == list(range(12))) != options.get("shuffle", False)
        assert np.array_equal(photos, pixels[rows])
        assert file["set/kind"][:].tolist() == (rows % 3).tolist()
        assert (set(file), file["notes"][()]) == ({"set", "notes"}, b"by camera 2")
        assert (photos.attrs["unit"], file.attrs["year"]) == ("counts", 2020)
        assert photos.chunks[0] == options.get("chunk", 12)
        assert photos.compression == options.get("compression", "gzip")
