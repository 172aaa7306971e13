"""The regression toolkit against PyTorch's sampler and DataLoader, and how the split's time grows."""

import argparse
import tempfile
from collections import deque
from collections.abc import Iterable, Sequence, Sized
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import benchlib
from benchmarks.rounds import compare, rates_of


def _exhaust(iterable: Iterable[Any], counted: Sized) -> int:
    deque(iterable, maxlen=0)
    return len(counted)


def _write(path: Path, rows: int) -> Path:
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["X"], file["Y"] = rng.random((rows, 16), np.float32), rng.exponential(size=rows)
    return path


def _samplers(rows: int, rounds: int) -> None:
    """Whole epochs, as the Python integers that a DataLoader takes."""
    targets = np.random.default_rng(0).exponential(size=5 * rows)
    ours = benchlib.RegressionSampler(targets[:rows], sampling="histogram")
    samplers: dict[str, Any] = {
        f"histogram, {rows:,} rows": ours,
        "with max_repeats=8": benchlib.RegressionSampler(targets[:rows], sampling="histogram", max_repeats=8),
        f"histogram, {5 * rows:,} rows": benchlib.RegressionSampler(targets, sampling="histogram"),
        "WeightedRandomSampler": WeightedRandomSampler(ours.weights.tolist(), rows),
    }
    rates = rates_of({name: partial(_exhaust, one, one) for name, one in samplers.items()}, rounds)
    for name in list(samplers)[:-1]:
        print(compare(rates, name, "WeightedRandomSampler", "draws/s"), flush=True)


def _batches(path: Path, rounds: int) -> None:
    with h5py.File(path) as file:
        tensors = TensorDataset(torch.from_numpy(file["X"][:]), torch.from_numpy(file["Y"][:]).float())
    loaders = {
        "in memory": benchlib.load_regression(path, x="X", y="Y", batch_size=256),
        "DataLoader over TensorDataset": DataLoader(tensors, 256, shuffle=True),
    }
    rates = rates_of({name: partial(_exhaust, loader, tensors) for name, loader in loaders.items()}, rounds)
    print(compare(rates, "in memory", "DataLoader over TensorDataset", "rows/s"), flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    _samplers(args.rows, args.rounds)
    with tempfile.TemporaryDirectory() as folder:
        files = {rows: _write(Path(folder, f"{rows}.h5"), rows) for rows in (args.rows // 2, args.rows // 20)}
        _batches(files[args.rows // 20], args.rounds)

        def split(rows: int) -> int:
            benchlib.split_hdf5(files[rows], folder, key="X")
            return rows

        rates = rates_of({f"split of {rows:,} rows": partial(split, rows) for rows in files}, args.rounds)
        print(compare(rates, rates.columns[0], rates.columns[1], "rows/s"), flush=True)


if __name__ == "__main__":
    main()
