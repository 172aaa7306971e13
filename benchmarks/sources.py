"""`native` on tables, tar shards, Parquet and float HDF5, and how long a large table takes to open."""

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import psutil
from torch.utils.data import DataLoader, Dataset

import benchlib
from benchlib.base.parallel import ordered_map
from benchlib.data.formats.source import open_source
from benchmarks.rounds import arguments, compare, rates_of


def _epoch(loader: Any, batches: int | None = None) -> int:
    return sum(len(images) for images, _ in islice(loader, batches))


def containers(source: str, folder: Path, rounds: int) -> None:
    files = open_source(source)
    table = pd.DataFrame({"file": [*files.files()], "label": files.labels})
    table.to_csv(folder / "train.csv", index=False)
    sources = {"class folders": source, "a table": folder / "train.csv"}
    for kind in ("tar", "parquet"):
        sources[kind] = benchlib.convert(source, folder / f"train.{kind}", shards=8, shuffle=True)
    with ExitStack() as stack:
        loaders = {
            k: stack.enter_context(benchlib.load(s, backend="native", workers=2)) for k, s in sources.items()
        }
        for loader in loaders.values():  # or one that an earlier run indexed would lead the first round
            loader.build_index()
        rates = rates_of({name: partial(_epoch, loader) for name, loader in loaders.items()}, rounds)
    for name in list(sources)[1:]:
        print(compare(rates, name, "class folders"), flush=True)


class PerSample(Dataset):
    """As people write it."""

    def __init__(self, path: Path, length: int) -> None:
        self._path, self._length, self._file = path, length, None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        file = self._file = self._file or h5py.File(self._path)
        return file["x"][index], file["label"][index]


def floats(folder: Path, count: int, rounds: int) -> None:
    rng, shape = np.random.default_rng(0), (32, 32, 10)
    with h5py.File(path := folder / "bands.h5", "w") as file:
        values = rng.integers(0, 4096, (count, *shape)).astype(np.float32) / 1e4
        file.create_dataset("x", data=values, chunks=(min(500, count), *shape), compression="gzip")
        file["label"] = rng.integers(17, size=count)
    theirs = DataLoader(PerSample(path, count), 8, True, num_workers=2)
    with benchlib.load(path, backend="native", recipe="none", workers=2) as ours:
        rates = rates_of(
            {"native": partial(_epoch, ours), "h5py per sample": partial(_epoch, theirs, 12)}, rounds
        )
    print(compare(rates, "native", "h5py per sample"), flush=True)


def _open_table(path: Path) -> str:
    process, began = psutil.Process(), time.perf_counter()
    before = process.memory_info().rss
    with benchlib.load(path, backend="native", x="image_id", y="species") as loader:
        seconds, grown = time.perf_counter() - began, process.memory_info().rss - before
        return f"{len(loader.names):,} rows open in {seconds:.1f} s, and add {grown / 1e6:,.0f} MB"


def large_tables(folder: Path, rows: int) -> None:
    """The smaller table has its own files, and the larger names each of them ten times."""
    (folder / "images").mkdir()
    ids = pd.Series(range(rows)).map("{:08}".format)
    for name in ids:
        os.close(os.open(folder / "images" / f"{name}.jpg", os.O_CREAT))
    table = pd.DataFrame({"image_id": ids, "species": "kind " + (ids.index % 1000).astype(str)})
    for times in (1, 10):
        pd.concat([table] * times).to_csv(folder / "large.csv", index=False)
        print(*ordered_map(_open_table, [folder / "large.csv"], workers=2), flush=True)  # in a fresh process


def main(argv: Sequence[str] | None = None) -> None:
    parser = arguments(__doc__, rounds=7)
    parser.add_argument("--arrays", type=int, default=10_000)
    parser.add_argument("--rows", type=int, default=1_000_000)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        containers(args.source, Path(folder), args.rounds)
        floats(Path(folder), args.arrays, args.rounds)
        large_tables(Path(folder), args.rows)


if __name__ == "__main__":
    main()
