import hashlib
import os
import subprocess
import sys
import tracemalloc

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import benchlib
from benchlib import BenchlibError
from tests.support import ROOT, real_data


def write(path, **datasets):
    with h5py.File(path, "w") as file:
        for name, data in datasets.items():
            file[name] = data
    return path


def read(paths, name):
    sides = []
    for path in paths:
        with h5py.File(path) as file:
            sides.append(file[name][()])
    return sides


def test_the_rows_with_the_lowest_hashes_go_to_test_in_their_order(tmp_path, capsys):
    x = np.random.default_rng(0).random((103, 2, 3))
    source = write(tmp_path / "data.h5", X=x, id=np.arange(103))
    before = source.read_bytes(), source.stat().st_mtime_ns
    paths = benchlib.split_hdf5(source, tmp_path / "out", test_fraction=0.3, key="X")

    ranked = sorted(range(103), key=lambda row: hashlib.sha256(x[row].tobytes()).digest())
    assert paths == (tmp_path / "out" / "train" / "data.h5", tmp_path / "out" / "test" / "data.h5")
    assert [ids.tolist() for ids in read(paths, "id")] == [sorted(ranked[30:]), sorted(ranked[:30])]
    assert np.array_equal(read(paths, "X")[1], x[sorted(ranked[:30])])
    assert "train has 73 rows (70.87%), test has 30 (29.13%)" in capsys.readouterr().err
    assert (source.read_bytes(), source.stat().st_mtime_ns) == before
    assert b'"format_version": 1' in paths[0].read_bytes()[:512]


@given(
    st.lists(st.integers(0, 12), min_size=10, max_size=60).filter(lambda v: len(set(v)) > 1),
    st.floats(0.1, 0.95),
    st.sampled_from([1e-5, 1e-3, 1]),
)
def test_every_row_is_on_one_side_and_equal_rows_are_on_the_same(tmp_path_factory, keys, fraction, memory_mb):
    folder = tmp_path_factory.mktemp("split")
    with h5py.File(folder / "a.h5", "w") as file:
        file["X"] = keys
        file.create_dataset("id", data=np.arange(len(keys)), chunks=(7,), compression="gzip")
    paths = benchlib.split_hdf5(folder / "a.h5", folder, test_fraction=fraction, memory_mb=memory_mb)
    (train, test), (train_ids, test_ids) = read(paths, "X"), read(paths, "id")
    assert sorted([*train_ids, *test_ids]) == list(range(len(keys)))
    assert train.tolist() == [keys[row] for row in sorted(train_ids)]
    assert test.tolist() == [keys[row] for row in sorted(test_ids)]
    assert len(train) > 0 < len(test)
    assert not set(train) & set(test)
    assert abs(len(test) - int(len(keys) * fraction)) < max(map(keys.count, keys))


@given(st.integers(100, 300), st.floats(0.2, 0.8))
def test_with_a_threshold_rows_keep_their_side_as_the_file_grows(tmp_path_factory, rows, fraction):
    folder, tests = tmp_path_factory.mktemp("grow"), []
    for count in (rows, 1000):
        source = write(folder / "a.h5", X=np.arange(count))
        tests.append(
            read(benchlib.split_hdf5(source, folder, test_fraction=fraction, mode="threshold"), "X")[1]
        )
    assert tests[0].tolist() == [row for row in tests[1] if row < rows]
    assert len(tests[1]) / 1000 == pytest.approx(fraction, abs=0.06)


def test_types_structure_and_storage_are_kept(tmp_path):
    rows = np.arange(40)
    padded = np.dtype([("flag", "u1"), ("value", ">f8"), ("vector", "i2", (3,))], align=True)
    mixed = np.dtype([("name", h5py.string_dtype()), ("number", "i4")])
    per_row = {
        "id": {"data": rows + 2**62},
        "big_endian": {"data": rows.astype(">u2"), "chunks": (40,), "fletcher32": True, "fillvalue": 7},
        "g/text": {"data": [f"é{row}" * row for row in rows], "dtype": h5py.string_dtype()},
        "g/fixed": {"data": rows.astype("S2")},
        "g/deep/padded": {"data": np.array([(r, r / 3, [r] * 3) for r in rows], padded)},
        "g/deep/mixed": {"data": np.array([(str(r), r) for r in rows], mixed)},
        "ragged": {
            "data": np.array([np.arange(r % 5) for r in rows], object),
            "dtype": h5py.vlen_dtype("i8"),
        },
        "kind": {"data": rows % 2, "dtype": h5py.enum_dtype({"even": 0, "odd": 1}, "i1")},
        "flags": {"data": rows % 3 == 0},
        "growing": {
            "data": rows[:, None] * [1, 2],
            "maxshape": (None, 2),
            "compression": "gzip",
            "shuffle": True,
        },
        "zstd": {"data": rows / 7, "chunks": (16,), **hdf5plugin.Zstd(9)},
        "no_columns": {"shape": (40, 0), "dtype": "f4"},
    }
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, options in per_row.items():
            file.create_dataset(name, **options)
        file.create_dataset("X", data=rows, compression="lzf")
        file.create_dataset("table", data=np.eye(3), compression="gzip", compression_opts=9)
        file["scalar"], file["nothing"], file["lookup"], file["type"] = 3.5, h5py.Empty("f4"), rows, padded
        file["soft"], file["hard"], file["g/up"] = h5py.SoftLink("/g/text"), file["id"], file["g"]
        file.create_group("empty")
        file["id"].make_scale("identifier")
        file["growing"].dims[0].attach_scale(file["id"])
        for item in (file, file["g"], file["X"], file["table"]):
            item.attrs.update(
                unit="µm", code=np.bytes_(b"ab"), shape=np.array([[1, 2]], ">i2"), none=h5py.Empty("i1")
            )

    paths = benchlib.split_hdf5(tmp_path / "a.h5", tmp_path, shared="lookup")
    with h5py.File(tmp_path / "a.h5") as source:
        for path in paths:
            with h5py.File(path) as side:
                kept = side["X"][:]
                assert sorted(side) == sorted(source)
                for name in (*per_row, "X", "table", "scalar", "nothing", "lookup"):
                    old, new = source[name], side[name]
                    assert new.id.get_type() == old.id.get_type()
                    assert (new.chunks, new._filters, new.maxshape and new.maxshape[:1] == (None,)) == (
                        old.chunks,
                        old._filters,
                        old.maxshape and old.maxshape[:1] == (None,),
                    )
                    assert repr(new[()]) == repr(old[()][kept] if name in (*per_row, "X") else old[()])
                for name in ("/", "g", "X", "table"):
                    assert repr(dict(side[name].attrs)) == repr(dict(source[name].attrs))
                assert side["big_endian"].fillvalue == 7
                assert side.get("soft", getlink=True).path == "/g/text"
                assert (side["hard"], side["g/up"], side["growing"].dims[0][0]) == (
                    side["id"],
                    side["g"],
                    side["id"],
                )


@pytest.mark.parametrize(
    "keys",
    [
        np.array([f"patient {row % 9}" for row in range(60)], h5py.string_dtype()),
        np.array([(str(row % 9), 1.5) for row in range(60)], [("a", h5py.string_dtype()), ("b", "f4")]),
        np.array([(row % 9, 1.5) for row in range(60)], np.dtype([("a", "u1"), ("b", "f8")], align=True)),
    ],
)
def test_strings_and_compound_keys_are_hashed_by_value(tmp_path, keys):
    paths = benchlib.split_hdf5(
        write(tmp_path / "a.h5", X=keys, group=np.arange(60) % 9), tmp_path, test_fraction=0.4
    )
    train, test = read(paths, "group")
    assert not set(train) & set(test)
    assert abs(len(test) - 24) <= 4


def test_data_in_other_files_is_split_too_and_left_untouched(tmp_path):
    other, raw = write(tmp_path / "other.h5", values=np.arange(20)), tmp_path / "raw.bin"
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["X"], file["linked"] = np.arange(20), h5py.ExternalLink("other.h5", "values")
        file.create_dataset("external", data=np.arange(20), external=[(str(raw), 0, 160)])
        layout = h5py.VirtualLayout((20,), "i8")
        layout[:] = h5py.VirtualSource(str(other), "values", (20,))
        file.create_virtual_dataset("virtual", layout)
    before = other.read_bytes(), raw.read_bytes()
    paths = benchlib.split_hdf5(tmp_path / "a.h5", tmp_path)
    for name in ("linked", "external", "virtual"):
        assert repr(read(paths, name)) == repr(read(paths, "X"))
    assert (other.read_bytes(), raw.read_bytes()) == before


def test_a_catalogue_with_one_dataset_per_column(tmp_path):
    source = real_data("hdf5/test_dc2_training_9816.hdf5")
    key = [f"photometry/mag_{band}_lsst" for band in "gri"]
    paths = benchlib.split_hdf5(source, tmp_path, key=key)
    train, test = read(paths, "photometry/id")
    assert (len(train), len(test)) == (8180, 2045)
    assert sorted([*train, *test]) == sorted(read([source], "photometry/id")[0])


def test_it_streams_within_its_budget(tmp_path):
    source = write(tmp_path / "a.h5", X=np.random.default_rng(0).random((4000, 1000)))  # 32 MB
    benchlib.split_hdf5  # noqa: B018 - its imports are not part of the budget
    tracemalloc.start()
    benchlib.split_hdf5(source, tmp_path, memory_mb=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.2e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_fraction": 0}, "between 0 and 1"),
        ({"test_fraction": 1.0}, "between 0 and 1"),
        ({"test_fraction": float("nan")}, "between 0 and 1"),
        ({"test_fraction": 0.01}, "test side .* empty"),
        ({"key": "same"}, "side .* empty"),
        ({"key": "x"}, "key='x' .*X, one, same"),
        ({"key": "one"}, "one row per sample"),
        ({"mode": "hash"}, "rank, threshold"),
        ({"shared": "X"}, "names the key"),
    ],
)
def test_a_bad_request_says_why_and_writes_nothing(tmp_path, options, message):
    source = write(tmp_path / "a.h5", X=np.arange(10), same=np.ones(10), one=1)
    with pytest.raises(BenchlibError, match=message):
        benchlib.split_hdf5(source, tmp_path / "out", **options)
    assert os.listdir(tmp_path) == ["a.h5"]


def test_references_are_refused_rather_than_left_dangling(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", X=np.arange(10)), "a") as file:
        file.attrs["main"] = file["X"].ref
    with pytest.raises(BenchlibError, match="references"):
        benchlib.split_hdf5(tmp_path / "a.h5", tmp_path)
    assert list(tmp_path.glob("*/*")) == []


def test_neither_the_input_nor_a_strangers_file_is_replaced(tmp_path):
    (tmp_path / "test").mkdir()
    source, theirs = (
        write(tmp_path / "a.h5", X=np.arange(10)),
        write(tmp_path / "test" / "a.h5", X=np.arange(20)),
    )
    with pytest.raises(BenchlibError, match="the input itself"):
        benchlib.split_hdf5(theirs, tmp_path, overwrite=True)
    with pytest.raises(BenchlibError, match="overwrite=True"):
        benchlib.split_hdf5(source, tmp_path)
    assert len(read([theirs], "X")[0]) == 20
    assert len(read(benchlib.split_hdf5(source, tmp_path, overwrite=True), "X")[1]) == 2


def test_a_full_disk_leaves_the_earlier_pair(tmp_path):
    source = write(tmp_path / "a.h5", X=np.arange(20_000))
    earlier = {path: path.read_bytes() for path in benchlib.split_hdf5(source, tmp_path)}
    script = f"""
import resource, benchlib
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
benchlib.split_hdf5({str(source)!r}, {str(tmp_path)!r}, test_fraction=0.1)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert "BenchlibError: Cannot write" in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == earlier
