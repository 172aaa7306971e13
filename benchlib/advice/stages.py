"""Where the time goes: each stage of a pipeline, timed apart on one thread."""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from benchlib.data.local_files import open_bytes
from benchlib.loading.engine import Engine
from benchlib.loading.loader import Loader
from benchlib.loading.plan import Plan
from benchlib.loading.settings import resolve_device
from benchlib.loading.stages import Stages, StageTimer, time_stages


def _of_users_dataloader(loader: DataLoader) -> Stages:
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset) or not loader.batch_size or not hasattr(dataset, "__len__"):
        return {}
    like_image_folder = type(dataset).__getitem__.__qualname__ == "DatasetFolder.__getitem__"
    plain = like_image_folder and getattr(dataset.loader, "__name__", "") in ("default_loader", "pil_loader")

    def read(path: str) -> bytes:
        with open_bytes(path) as file:
            return file.read()

    def item(timer: StageTimer, index: int) -> Any:
        if not like_image_folder:
            return timer("read, decode and augment", dataset.__getitem__, index)
        path, label = dataset.samples[index]
        if plain:
            data = timer("read", read, path)
            image = timer("decode", lambda: Image.open(io.BytesIO(data)).convert("RGB"))
        else:
            image = timer("read and decode", dataset.loader, path)
        return timer("augment", dataset.transform or (lambda same: same), image), label

    def one_batch(timer: StageTimer, indices: np.ndarray) -> None:
        batch = timer("collate", loader.collate_fn, [item(timer, index) for index in indices.tolist()])
        timer.transfer(
            batch, loader.num_workers > 0, resolve_device("cuda" if torch.cuda.is_available() else "cpu")
        )

    return time_stages(one_batch, len(dataset), loader.batch_size)


def stages_of(loader: Any) -> Stages:
    """Returns where a loader's time goes, or nothing if its pipeline cannot be taken apart."""
    if isinstance(loader, Engine | Loader):
        blocks = loader.samples.blocks()  # an image has no cost of its own where a chunk is read for many
        return {} if blocks and blocks.costly else loader.stages()
    return _of_users_dataloader(loader) if isinstance(loader, DataLoader) else {}


def stages_of_plan(plan: Plan) -> Stages:
    if not plan.backend.has_stages:
        return {}
    with plan.open() as loader:
        return stages_of(loader)
