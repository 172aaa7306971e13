"""Regression data that would be misread gives the right values, a warning or an error."""

import warnings
from importlib.util import find_spec

import h5py
import numpy as np
import pandas as pd
import pytest

import benchlib
from benchlib import BenchlibError
from benchlib.notebook.sampling.files import _table
from tests.backends.test_hdf5 import write
from tests.support import put, require

ROWS = np.arange(24)


def packed(path, values, **attributes):
    with h5py.File(write(path, X=ROWS, Y=values), "a") as file:
        file["Y"].attrs.update(attributes)
    return path


@pytest.mark.parametrize(
    ("stored_values", "attributes", "meant"),
    [
        (
            np.int16([0, 50, -32767]),
            {"scale_factor": 0.01, "add_offset": 280.0, "_FillValue": np.int16([-32767])},
            [280, 280.5],
        ),
        (np.float32([1, 2, 1e20]), {"missing_value": 1e20}, [1, 2]),
        (np.int8([1, -56, -1]), {"_Unsigned": "true", "_FillValue": np.int8(-1)}, [1, 200]),
        (np.int32([1, 2, 999]), {"valid_range": [0, 100]}, [1, 2]),
        (np.int32([1, 2, -9]), {"valid_min": 0}, [1, 2]),
    ],
)
@pytest.mark.parametrize("memory_mb", [0, None])
def test_netcdf_packing_and_missing_values(tmp_path, stored_values, attributes, meant, memory_mb):
    path = packed(tmp_path / "data.nc", np.tile(stored_values, 8), **attributes)
    with pytest.raises(BenchlibError, match=r"8 of 24 targets in .*data\.nc.*missing, the first in row 2"):
        benchlib.load_regression(path, x="X", y="Y")
    options = {"split": "all", "memory_mb": memory_mb, "workers": 0}
    ((x, y),) = benchlib.load_regression(path, x="X", y="Y", on_error="skip", **options)
    assert (x.tolist(), y.tolist()) == (ROWS[ROWS % 3 < 2].tolist(), meant * 8)
    with pytest.warns(UserWarning, match=r"inputs in .*data\.nc are NaN"):
        ((x, _),) = benchlib.load_regression(path, x=["X", "Y"], y="X", **options)
    np.testing.assert_array_equal(x[:, 1], [*meant, np.nan] * 8)


@pytest.mark.parametrize("workers", [0, 1])
def test_nan_inputs_that_are_read_from_disk_warn_in_the_caller(tmp_path, workers):
    path = write(tmp_path / "a.h5", X=np.where(ROWS == 20, np.nan, ROWS), Y=ROWS)
    loader = benchlib.load_regression(path, x="X", y="Y", memory_mb=0, workers=workers)
    with loader, pytest.warns(UserWarning, match="are NaN"):
        list(loader)


@pytest.mark.parametrize(("row", "column"), [("1\t2\t", 3), ("1\t\t3", 2), ("\t2\t3", 1)])
def test_an_empty_cell_shifts_no_column(tmp_path, row, column):
    with pytest.raises(BenchlibError, match=f"line 1 has an empty cell in column {column}"):
        _table(put(tmp_path / "a.tsv", f"{row}\n{row}\n".encode()))
    assert _table(put(tmp_path / "b.tsv", b"# a\t\tb\r\n1\t2\t# c\r\n\t\r\n3 \t 4\r\n"))[1].tolist() == [2, 4]


def test_an_outlier_that_would_fill_the_epoch_warns():
    targets = np.append(np.random.default_rng(0).normal(size=999), 1e6)
    with pytest.warns(UserWarning, match=r"Row 999 .* 50% of each epoch.*max_repeats"):
        benchlib.RegressionSampler(targets, sampling="histogram")
    with pytest.warns(UserWarning, match="Row 999"):
        benchlib.RegressionSampler(targets, sampling="histogram", pairs=10)
    with warnings.catch_warnings(action="error"):
        benchlib.RegressionSampler(targets, sampling="histogram", max_repeats=8)
        benchlib.RegressionSampler(targets[:-1], sampling="histogram")


def test_files_from_pandas_are_split_rightly_or_refused(tmp_path):
    require(find_spec("tables"), "PyTables is not installed")
    frame = pd.DataFrame({"a": ROWS * 1.0, "b": ROWS * 2.0, "c": ROWS})
    frame.to_hdf(tmp_path / "fixed.h5", key="df")
    sides = [
        pd.read_hdf(side)
        for side in benchlib.split_hdf5(tmp_path / "fixed.h5", tmp_path, key="df/block0_values")
    ]
    assert all(map(len, sides))
    pd.testing.assert_frame_equal(pd.concat(sides).sort_index(), frame)

    spoilt = {
        "table": (frame, "df/table", {"format": "table", "data_columns": True}),
        "objects": (frame.assign(name=pd.Series([[1]] * 24)), "df/block0_values", {}),
        "dates": (frame.set_axis(pd.date_range("2020", periods=24)), "df/block0_values", {}),
        "square": (frame[:3], "df/block0_values", {}),
    }
    for name, (content, key, options) in spoilt.items():
        content.to_hdf(tmp_path / f"{name}.h5", key="df", **options)
        with pytest.raises(BenchlibError, match=rf"{name}\.h5 is from pandas"):
            benchlib.split_hdf5(tmp_path / f"{name}.h5", tmp_path, key=key, test_fraction=0.5)
