"""Numbers that float32 would spoil are refused, until the user names a dtype."""

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

import benchlib
from benchlib import BenchlibError

USUAL = np.random.default_rng(0).normal(size=6000)
LATE = np.arange(6000) == 5999
SPOILT = {
    "makes 0": np.where(LATE, 1e-48, USUAL),
    "too large for float32": np.where(LATE, 1e40, USUAL),
    "makes equal": 1.7e9 + 60 * np.arange(6000),
    "float32 makes equal": 1_700_000_000 + np.arange(6000),
}


def source_of(kind, folder, **columns):
    if kind == "frame":
        return pd.DataFrame(columns)
    with h5py.File(folder / "a.h5", "w") as file:
        file.update(columns)
    return folder / "a.h5"


def epoch(source, **options):
    options = {"x": "x", "y": "y", "sampling": "sequential", "workers": 0, "batch_size": 3000, **options}
    with benchlib.load_regression(source, **options) as loader:
        return dict(zip("xy", map(torch.cat, zip(*loader, strict=True)), strict=True))


@pytest.mark.parametrize("kind", ["frame", "memory", "disk"])
@pytest.mark.parametrize("side", ["x", "y"])
@pytest.mark.parametrize("problem", SPOILT)
def test_spoilt_values_are_refused_and_float64_keeps_them(tmp_path, kind, side, problem):
    source = source_of(kind, tmp_path, **{"x": USUAL, "y": USUAL, side: SPOILT[problem]})
    memory_mb = 0 if kind == "disk" else None
    with pytest.raises(BenchlibError, match=rf"{problem}.*dtype='float64'"):
        epoch(source, memory_mb=memory_mb)
    assert epoch(source, memory_mb=memory_mb, dtype=torch.float64)[side].tolist() == SPOILT[problem].tolist()
    if "large" not in problem:
        rounded = epoch(source, memory_mb=memory_mb, dtype="float32")[side]
        assert np.array_equal(rounded, SPOILT[problem].astype(np.float32))


def test_usual_values_are_rounded_without_a_word():
    rng = np.random.default_rng(0)
    for values in (rng.normal(size=10**6), rng.integers(0, 10**9, 5000), np.cumsum([0.1] * 500) % 1):
        assert epoch(pd.DataFrame({"x": values, "y": values}))["x"].dtype == torch.float32


def test_pairs_of_close_targets_keep_their_differences():
    frame = pd.DataFrame({"x": np.arange(50.0), "y": 1.7e9 + np.arange(50)})
    batch = epoch(frame, sampling="shuffle", pairs=200)
    assert torch.equal(batch["y"], batch["x"][:, 0] - batch["x"][:, 1])


@pytest.mark.parametrize("targets", [1.7e9 + np.arange(4) / 2, [1e-48, 2e-48, 0, 0], [1e40, 0.5, 0, 0]])
def test_float_targets_of_images_are_checked_too(tmp_path, targets):
    source = source_of("file", tmp_path, x=np.ones((4, 8, 8, 3), np.uint8), y=targets)
    with pytest.raises(BenchlibError, match=r"float32.*rescale"):
        benchlib.load(source, target="float")
