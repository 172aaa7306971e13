"""HDF5 shaped (N, features), the usual shape of regression data."""

from collections import Counter

import h5py
import numpy as np
import pytest
import torch

import benchlib
from benchlib import BenchlibError

ROWS = 600
X = np.random.default_rng(0).normal(size=(ROWS, 5)).astype("f4")
Y = np.random.default_rng(1).exponential(size=ROWS).astype("f4")


def written(path, inputs=X, **storage):
    with h5py.File(path, "w") as file:
        file.create_dataset("X", data=inputs, **storage)
        file["Y"] = Y
    return path


@pytest.fixture
def chunked(tmp_path):
    return written(tmp_path / "rows.h5", chunks=(40, 5), compression="gzip")


def epoch(loader):
    return [torch.cat(part).numpy() for part in zip(*loader, strict=True)]


@pytest.mark.parametrize("backend", ["native", "hdf5"])
@pytest.mark.parametrize("order", ["sequential", "random", "chunk-aware"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
def test_batches_hold_the_stored_rows(tmp_path, backend, order, dtype):
    inputs = (np.abs(X) * 40).astype(dtype)
    path = written(tmp_path / "rows.h5", inputs, chunks=(40, 2), compression="lzf")
    with benchlib.load(path, backend=backend, order=order, workers=0, with_index=True) as loader:
        x, y, indices = epoch(loader)
    assert sorted(indices) == list(range(ROWS))
    np.testing.assert_array_equal(x, inputs[indices].astype("f4"), strict=True)
    np.testing.assert_array_equal(y.reshape(-1), Y[indices])


@pytest.mark.parametrize("backend", ["native", "hdf5"])
def test_verification_passes_them(chunked, backend):
    assert benchlib.verify(chunked, backend=backend, workers=0, chunk=7, preshuffle=True).problems == ()


@pytest.mark.parametrize("backend", ["native", "hdf5"])
@pytest.mark.filterwarnings("ignore:.*all draws from a chunk")
@pytest.mark.parametrize("draws", [250, 2000])
def test_a_histogram_draws_the_same_rows_in_chunk_aware_order(chunked, backend, draws):
    options = {"backend": backend, "sampling": "histogram", "draws": draws, "seed": 3, "with_index": True}
    options |= {"workers": 1, "batch_size": 16}
    with benchlib.load(chunked, order="random", **options) as loader:
        wanted = Counter(epoch(loader)[2])
    with benchlib.load(chunked, order="chunk-aware", buffer_mb=0.004, **options) as loader:
        x, _, indices = epoch(loader)
    assert Counter(indices) == wanted
    np.testing.assert_array_equal(x, X[indices])
    assert len(set(indices[:64] // 40)) <= 8  # of 15 chunks


def test_inspect_advises_on_chunks_and_on_the_histogram_sampler(chunked):
    report = benchlib.inspect(chunked)
    assert (report.layout, report.shape, report.read_amplification) == ("nf", (ROWS, 5), 40)
    assert "40 rows to deliver one. Convert with chunk=None" in repr(report)
    assert "histogram sampler" in repr(report)


@pytest.mark.parametrize("options", [{"chunk": None}, {"chunk": 100, "compression": "shuffle+zstd"}])
def test_convert_changes_only_the_storage(chunked, tmp_path, options):
    with h5py.File(benchlib.convert(chunked, tmp_path / "new.h5", **options)) as file:
        np.testing.assert_array_equal(file["X"], X)
        np.testing.assert_array_equal(file["Y"], Y)
        assert file["X"].chunks == (options["chunk"] and (100, 5))


def test_what_is_for_images_is_refused(chunked):
    for options in ({"recipe": "imagenet"}, {"transform": lambda row: row}):
        with pytest.raises(BenchlibError, match="holds rows of float32 features"):
            benchlib.load(chunked, **options)


def test_a_file_that_is_sorted_by_its_target_is_known_to_mix_badly(chunked):
    with h5py.File(chunked, "r+") as file:
        file["Y"][:] = np.sort(Y)
    assert "sorted by target" in repr(benchlib.inspect(chunked))
    with pytest.warns(UserWarning, match="as many quantiles of the target"):
        loader = benchlib.load(chunked, buffer_mb=0.002, batch_size=16, workers=0)
    assert loader.shuffle_quality() < 0.5
