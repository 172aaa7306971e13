"""Compressed files that do not fit in memory."""

import h5py
import hdf5plugin
import numpy as np
import pytest
import torch

import benchlib
from benchlib.notebook.sampling.files import as_hdf5
from benchlib.regression.columns import Hdf5Columns


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"sampling": "histogram", "weighted": False}])
def test_each_chunk_is_read_once_and_the_draws_stay_the_same(tmp_path, monkeypatch, options):
    paths = [tmp_path / f"{part}.h5" for part in (0, 1)]
    for path, rows in zip(paths, np.split(np.arange(3001.0), [1010]), strict=True):
        with h5py.File(path, "w") as file:
            file.create_dataset("X", data=np.c_[rows, -rows], chunks=(100, 2), compression="gzip")
            file["Y"] = rows**2
    loader = benchlib.load_regression(paths, x="X", y="Y", memory_mb=0, seed=0, workers=0, **options)
    reads, read = [], Hdf5Columns.read
    monkeypatch.setattr(Hdf5Columns, "read", lambda self, rows: reads.append(rows) or read(self, rows))
    x, y = map(torch.cat, zip(*loader, strict=True))
    assert torch.equal(x[:, 0] ** 2, y)
    assert len(reads) == 31 + 1  # one row tells the ring's shape
    assert len((x[:64, 0] // 100).unique()) > 5
    if "drop_last" not in options:
        assert sorted(x[:, 0].tolist()) == sorted(
            benchlib.RegressionSampler(
                loader.dataset.targets, sampling=options.get("sampling", "shuffle"), seed=0
            )
        )
    with benchlib.load_regression(paths, x="X", y="Y", memory_mb=0, seed=0, workers=2, **options) as other:
        assert torch.equal(torch.cat([inputs for inputs, _ in other]), x)


@pytest.mark.parametrize("chunks", [(10, 16), (10, 5)])
def test_a_split_keeps_blosc2_also_where_it_does_not_compress(tmp_path, chunks):
    values = np.random.default_rng(0).integers(0, 256, (95, 16), np.uint8)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("X", values.shape, "u1", chunks=chunks, **hdf5plugin.Blosc2())
        for piece in dataset.iter_chunks():
            whole = np.zeros(chunks, "u1")
            whole[tuple(map(slice, values[piece].shape))] = values[piece]
            dataset.id.write_direct_chunk([part.start for part in piece], whole.tobytes(), 1)
    rows = []
    for path in benchlib.split_hdf5(tmp_path / "a.h5", tmp_path / "out"):
        with h5py.File(path) as file:
            assert file["X"].id.get_create_plist().get_filter(0)[0] == hdf5plugin.BLOSC2_ID
            rows += file["X"][:].tolist()
    assert sorted(rows) == sorted(values.tolist())


@pytest.mark.parametrize(("x", "y", "wanted"), [(None, None, ([50, 1], 7)), (None, "Area", ([1, 7], 50))])
def test_the_notebook_takes_a_table_with_a_header(tmp_path, x, y, wanted):
    (tmp_path / "houses.csv").write_text("area,rooms,price\n50,1,7\n60,2,8\n")
    path, columns = as_hdf5(str(tmp_path / "houses.csv"), x, y)
    inputs, target = benchlib.RegressionDataset(path, **columns)[0]
    assert (inputs.tolist(), target.item()) == wanted


def test_the_notebook_asks_whether_a_column_called_y_is_the_target(tmp_path):
    (path := tmp_path / "places.csv").write_text("x,y,height\n1,2,30\n4,5,60\n")
    with pytest.raises(benchlib.BenchlibError, match="its column y, or its last column, height"):
        as_hdf5(str(path), None, None)
    stored, columns = as_hdf5(str(path), None, "height")
    assert benchlib.RegressionDataset(stored, **columns)[0][0].tolist() == [1, 2]
