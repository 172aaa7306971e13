"""The `huggingface` backend: `datasets` turns Parquet into Arrow, maps that, and is shuffled by index."""

import glob
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchlib.base.cache import cache_dir, derived
from benchlib.base.digest import digest
from benchlib.base.system import remove
from benchlib.data.formats.parquet import ParquetShards
from benchlib.data.local_files import download
from benchlib.data.remote.disk_cache import downloads_folder
from benchlib.data.samples import file_stamp
from benchlib.loading.backend import Backend
from benchlib.loading.setup import Setup
from benchlib.loading.stages import Stages
from benchlib.loading.workers.assemble import Assembler
from benchlib.loading.workers.loader import DataLoaderBackend, Worker, WorkerOptions

_DOWNLOADS_AT_ONCE = 8


def _write_arrow(shards: ParquetShards, dest: Path) -> None:
    """Writes the shards as Arrow.

    `load_dataset` would do the same, downloads included, and report it over the network.
    """
    import datasets

    files, downloads = shards.shards, dest / "downloads"
    if shards.is_remote:
        downloads.mkdir(parents=True)
        files = [downloads / f"{number}.parquet" for number in range(len(files))]
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
            list(threads.map(download, shards.shards, files))
    shown = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        datasets.Dataset.from_parquet([glob.escape(str(file)) for file in files], cache_dir=str(dest))
    finally:
        (datasets.enable_progress_bars if shown else datasets.disable_progress_bars)()
    remove(downloads)


class _Worker(Worker):
    def __init__(self, assembler: Assembler, shards: ParquetShards, files: list[str]) -> None:
        import datasets

        super().__init__(assembler)
        whole = datasets.concatenate_datasets([*map(datasets.Dataset.from_file, files)]).select_columns(
            shards.x
        )
        as_image = isinstance(whole.features[shards.x], datasets.Image)
        # Its own decoding would leave gray images with one channel, and not name a bad one.
        self._dataset = whole.cast_column(shards.x, datasets.Image(decode=False)) if as_image else whole
        self._shards = shards

    def batch(self, indices: np.ndarray, seeds: np.ndarray) -> tuple[Any, Any]:
        cells = self._dataset[self._shards.rows[indices].tolist()][self._shards.x]
        files = [(cell["bytes"] if isinstance(cell, dict) else cell) or b"" for cell in cells]
        return self.assembler.batch_of_files(indices, seeds, files)


class HuggingFaceLoader(DataLoaderBackend):
    samples: ParquetShards

    def __init__(self, setup: Setup[ParquetShards], options: WorkerOptions) -> None:
        samples = setup.samples
        super().__init__(setup, options)
        home = downloads_folder() if samples.is_remote else cache_dir("indexes")
        path = home / f"{digest('arrow', *map(file_stamp, samples.shards))}.arrow"
        folder = derived(path, partial(_write_arrow, samples), source=str(samples.path)).path
        self._files = sorted(map(str, folder.rglob("*.arrow")))

    def _worker(self) -> Worker:
        return _Worker(self.assembler, self.samples, self._files)

    def files(self) -> Iterator[str]:
        return iter(self._files)

    def unmap(self) -> None:
        self._pool.stop()

    def stages(self) -> Stages:
        return {}


HUGGINGFACE = Backend(
    "huggingface",
    HuggingFaceLoader,
    ("parquet",),
    WorkerOptions,
    runs_own_code=True,
    reads_urls=True,
    is_usual=False,
    requires="datasets",
    install="pip install datasets",
)
