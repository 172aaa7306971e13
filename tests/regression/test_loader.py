import os
import pickle
import shutil

import h5py
import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import benchlib
from benchlib import BenchlibError
from tests.regression.test_split import write
from tests.support import real_data

# Row i holds i in every input, and has the target i squared.
ROWS = np.arange(50)
X, Y = np.broadcast_to(ROWS[:, None, None], (50, 2, 3)).astype(">i4"), ROWS**2.0

anywhere = pytest.mark.parametrize(
    "place",
    [{}, {"memory_mb": 0, "workers": 0}, {"memory_mb": 0, "workers": 2}],
    ids=["memory", "disk", "workers"],
)


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "a.h5", X=X, Y=Y)


def load(path, **options):
    return benchlib.load_regression(path, **{"x": "X", "y": "Y", "batch_size": 8, "seed": 0, **options})


def rows_of(loader):
    rows = []
    for x, y in loader:
        assert (x.dtype, y.dtype, x.shape[1:]) == (torch.float32, torch.float32, (2, 3))
        assert torch.equal(x[:, 1, 2] ** 2, y)
        rows += x[:, 0, 0].int().tolist()
    return rows


@anywhere
def test_epochs_over_several_files(tmp_path, place):
    parts = [write(tmp_path / f"{a}.h5", X=X[a:b], Y=Y[a:b]) for a, b in ((0, 17), (17, 17), (18, 50))]
    write(parts[1], X=X[17:18], Y=Y[17:18])
    with load(parts, **place) as loader:
        first = rows_of(loader)
        for _ in loader:
            break
        third = rows_of(loader)
        loader.set_epoch(0)
        assert rows_of(loader) == first != third
        assert sorted(first) == sorted(third) == ROWS.tolist()
        assert [len(y) for _, y in loader] == [8] * 6 + [2]
        assert len(loader) == 7
    assert not [held for held in psutil.Process().open_files() if held.path.startswith(str(tmp_path))]


@anywhere
def test_one_call_gives_a_balanced_train_loader_and_a_plain_test_loader(file, place):
    train, test = load(
        file,
        test=shutil.copy(file, file.with_stem("b")),
        sampling="histogram",
        bins=2,
        drop_last=True,
        **place,
    )
    with train, test:
        drawn = [row for _ in range(20) for row in rows_of(train)]
        assert len(drawn) == 20 * 48
        assert np.mean(np.array(drawn) >= 35) == pytest.approx(0.5, abs=0.05)  # naturally 0.3
        assert rows_of(test) == rows_of(test) == ROWS.tolist()


@anywhere
@pytest.mark.parametrize("sampling", ["shuffle", "histogram"])
def test_pairs_give_both_inputs_and_the_first_target_minus_the_second(tmp_path, place, sampling):
    path = write(tmp_path / "a.h5", X=X, Y=Y + 1e12)  # far too large to subtract in float32
    with load(path, pairs=21, sampling=sampling, **place) as loader:
        x, y = (torch.cat(parts) for parts in zip(*loader, strict=True))
    first, second = x[:, 0, 0, 0], x[:, 1, 0, 0]
    assert (x.shape, y.shape) == ((21, 2, 2, 3), (21,))
    assert (first != second).all()
    assert torch.equal(y, first**2 - second**2)


@anywhere
@pytest.mark.parametrize(
    ("y", "shape"), [("Y", ()), ("column", (1,)), ("vector", (2,)), (["Y", "vector"], (3,))]
)
def test_columns_are_stacked_and_targets_keep_their_shape(tmp_path, place, y, shape):
    vector = np.c_[Y, -Y]
    path = write(tmp_path / "a.h5", Y=Y, column=Y[:, None], vector=vector, **{"g/small": ROWS.astype("u1")})
    with load(path, x=["vector", "g/small"], y=y, sampling="sequential", batch_size=50, **place) as loader:
        ((inputs, targets),) = loader
    assert np.array_equal(inputs, np.c_[vector, ROWS])
    assert targets.shape == (50, *shape)
    assert np.array_equal(targets.reshape(50, -1)[:, 0], Y)


@pytest.mark.parametrize(("memory_mb", "workers", "pairs"), [(None, 0, None), (0, 2, None), (0, 0, 20)])
def test_the_dataset_and_sampler_work_in_a_users_dataloader(file, memory_mb, workers, pairs):
    dataset = benchlib.RegressionDataset(file, x="X", y="Y", memory_mb=memory_mb)
    assert (len(dataset), dataset[-1][1].item(), dataset[3][0].shape) == (50, 49**2, (2, 3))
    with pytest.raises(IndexError):
        dataset[50]
    theirs = DataLoader(
        dataset,
        8,
        sampler=benchlib.RegressionSampler(dataset.targets, sampling="histogram", pairs=pairs, seed=0),
        num_workers=workers,
    )
    ours = load(file, sampling="histogram", pairs=pairs)
    for _ in range(2):
        for one, other in zip(theirs, ours, strict=True):
            assert all(map(torch.equal, one, other))


def test_the_size_in_memory_decides_and_not_the_size_on_disk(tmp_path, capsys):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("X", data=np.ones((1000, 1000), "f4"), compression="gzip")
        file["Y"] = np.arange(1000)
    assert os.path.getsize(tmp_path / "a.h5") < 1e6
    assert not load(tmp_path / "a.h5", memory_mb=3.9).dataset.in_memory
    assert "4.0 MB, are read from disk" in capsys.readouterr().err
    train, test = load(
        tmp_path / "a.h5", test=shutil.copy(tmp_path / "a.h5", tmp_path / "b.h5"), memory_mb=4.1
    )
    assert (train.dataset.in_memory, test.dataset.in_memory) == (True, False)
    assert "are in memory" in capsys.readouterr().err


@anywhere
def test_bad_targets_are_counted_or_left_out(tmp_path, place):
    y = Y.copy()
    y[[0, 7, 49]] = np.nan, np.inf, -np.inf
    path = write(tmp_path / "a.h5", X=X, Y=y)
    with pytest.raises(BenchlibError, match=r"3 of 50 targets .* NaN or infinite"):
        load(path, **place)
    with load(path, on_error="skip", **place) as loader:
        assert sorted(rows_of(loader)) == [row for row in range(1, 49) if row != 7]
        assert loader.dataset.skipped.tolist() == [0, 7, 49]


def test_weights_for_a_loss_come_with_their_rows(file):
    train, test = load(file, test=shutil.copy(file, file.with_stem("b")), weighted=True, bins=2)
    for x, _, weights in train:
        assert weights.tolist() == pytest.approx([25 / 15 if row >= 35 else 25 / 35 for row in x[:, 0, 0]])
    assert len(next(iter(test))) == 2


def test_simulated_galaxies():
    path = real_data("hdf5/test_dc2_training_9816.hdf5")
    columns = [f"photometry/mag_{band}_lsst" for band in "ugrizy"]
    ((x, y),) = load(path, x=columns, y="photometry/redshift", sampling="sequential", batch_size=20_000)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(x, np.stack([file[name][:] for name in columns], 1).astype("f4"))
        np.testing.assert_array_equal(y, file["photometry/redshift"][:].astype("f4"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "x"}, "x='x' .*X, Y, short, text"),
        ({"y": "short"}, "50 rows but y='short' has 3"),
        ({"x": ["Y", "short"]}, "has 3 rows, but /Y has 50"),
        ({"x": []}, "Give a dataset's name"),
        ({"y": "text"}, "real numbers"),
        ({"y": "X"}, r"\(N,\) or \(N, k\)"),
        ({"strenght": 1}, "Did you mean 'strength'"),
        ({"strength": 0.5}, "no effect"),
        ({"weighted": True, "sampling": "histogram"}, "balance twice"),
        ({"memory_mb": -1}, "memory_mb=-1"),
        ({"test": "gone.h5"}, "gone.h5: No such file"),
    ],
)
def test_bad_arguments_are_named(tmp_path, options, message):
    path = write(tmp_path / "a.h5", X=X, Y=Y, short=[1, 2, 3], text=ROWS.astype("S2"))
    with pytest.raises(BenchlibError, match=message):
        load(path, **options)


@anywhere
@pytest.mark.parametrize("options", [{}, {"sampling": "histogram", "bins": 2}])
def test_a_state_resumes_in_other_batches(file, place, options):
    whole, stopped = rows_of(load(file, **options)), load(file, **options, **place)
    next(iter(stopped))
    resumed = load(file, batch_size=5, seed=None, **options, **place)
    resumed.load_state_dict(stopped.state_dict())
    assert rows_of(resumed) == whole[8:]
    with pytest.raises(BenchlibError, match="drawing="):
        load(file, sampling="histogram", bins=3).load_state_dict(stopped.state_dict())


@anywhere
def test_subset_and_with_index_count_the_rows_of_the_file(tmp_path, place):
    path = write(tmp_path / "a.h5", X=X, Y=np.where(ROWS == 2, np.nan, Y))
    options = {"on_error": "skip", "subset": ROWS % 2 == 0, "with_index": True, "weighted": True}
    x, _, weights, rows = map(torch.cat, zip(*load(path, **options, **place), strict=True))
    assert torch.equal(x[:, 0, 0].long(), rows)
    assert sorted(rows.tolist()) == [0, *range(4, 50, 2)]
    assert weights.mean().item() == pytest.approx(1)


@anywhere
def test_data_without_a_target(file, place):
    ((x,),) = load(file, y=None, split="all", batch_size=50, **place)
    assert np.array_equal(x, X)
    with pytest.raises(BenchlibError, match="need a target"):
        load(file, y=None, sampling="histogram")


def test_it_is_the_loader_of_images_and_can_be_pickled(file, tree):
    loader = load(file, sampling="histogram")
    assert type(loader) is type(benchlib.load(tree))
    assert loader.sampler.weights.shape == (50,)
    assert list(loader.sampler) == rows_of(pickle.loads(pickle.dumps(loader))) == rows_of(loader)
