"""Is time linear and memory bounded? Scan, convert, split and an epoch, at one size and ten times it."""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import psutil
from PIL import Image

from benchlib.base.limits import usable_cores
from benchlib.bench.isolation import Isolation
from benchlib.bench.resources import Resources
from benchlib.data.formats.convert import convert
from benchlib.data.formats.source import open_source
from benchlib.loading.load import load
from benchlib.regression.split import split_hdf5

_FILES_PER_CLASS = 1300


def _tiny_tree(root: Path, count: int) -> Path:
    """Hard links, with names as long as ImageNet's."""
    for number in range(count):
        folder, turn = divmod(number, _FILES_PER_CLASS)
        name = f"{root}/n{folder:08}/n{folder:08}_{{:05}}.JPEG"
        if turn:
            os.link(name.format(0), name.format(turn))
        else:
            os.makedirs(os.path.dirname(name))
            Image.new("RGB", (8, 8)).save(name.format(0), "JPEG")
    return root


def _repeated(source: str, root: Path, times: int) -> Path:
    samples = open_source(source)
    for label in np.unique(samples.labels):
        (root / str(label)).mkdir(parents=True)
    for number, (name, label) in enumerate(zip(samples.files(), samples.labels, strict=True)):
        for copy in range(times):
            (root / str(label) / f"{number}-{copy}.jpg").symlink_to(name)
    return root


def _rows(path: Path, count: int) -> Path:
    with h5py.File(path, "w") as file:
        file["X"] = np.random.default_rng(0).random((count, 16), np.float32)
        file["Y"] = np.zeros(count, np.float32)
    return path


def _cost(work: Callable[[], object]) -> str:
    """Its time, and the most memory that it and its workers added."""
    resources, done = Resources(), threading.Event()
    memory = [resources.memory_bytes()]

    def watch() -> None:
        while not done.wait(0.1 if len(memory) < 10 else 0.5):
            memory.append(resources.memory_bytes())

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    kept = work()
    seconds = time.perf_counter() - began
    done.set()
    peak = max(*memory, resources.memory_bytes())
    del kept
    return f"{seconds:,.2f} s, {(peak - memory[0]) / 1e6:,.0f} MB"


def _epoch(source: Path) -> int:
    with load(source, backend="native") as loader:
        return sum(1 for _ in loader)


def _own_memory_of_a_worker(source: Path) -> str:
    with load(source, backend="pytorch", workers=2, recipe="none") as loader:
        for _ in islice(loader, 500):
            pass
        return f"{max(child.memory_full_info().uss for child in psutil.Process().children()) / 1e6:,.0f} MB"


def _scan(tree: Path) -> int:
    return open_source(tree).disk_bytes


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="demo", help="a folder of class folders")
    parser.add_argument("--files", type=int, default=130_000, help="for the scan")
    parser.add_argument("--rows", type=int, default=500_000, help="for the split")
    args = parser.parse_args(argv)
    with Isolation(timeout_s=3600) as isolation:
        for times in (1, 10):
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                tree = _tiny_tree(folder / "tree", times * args.files)
                photos = _repeated(args.source, folder / "photos", times)
                rows = _rows(folder / "rows.h5", times * args.rows)
                jobs = {
                    "scan": partial(_cost, partial(_scan, tree)),
                    "a pytorch worker's own memory": partial(_own_memory_of_a_worker, tree),
                    "convert": partial(
                        _cost, partial(convert, photos, folder / "photos.h5", encoding="jpeg")
                    ),
                    "split": partial(_cost, partial(split_hdf5, rows, folder / "split", key="X")),
                    "epoch": partial(_cost, partial(_epoch, photos)),
                }
                for what, job in jobs.items():
                    print(f"{times}x {what}: {isolation.call(job, usable_cores())}", flush=True)


if __name__ == "__main__":
    main()
