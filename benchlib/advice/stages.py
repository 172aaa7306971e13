"""Where the time goes: each stage of a pipeline, timed apart on one thread."""

import io
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from benchlib import progress
from benchlib.loading.loader import Loader
from benchlib.loading.plan import Plan
from benchlib.loading.settings import resolve_device
from benchlib.loading.transfer import each_array
from benchlib.loading.workers.loader import DataLoaderBackend
from benchlib.sources.decode import decode

# Seconds per image, by stage. Stages that cannot be told apart go under one name.
Stages = dict[str, float]

_IMAGES = 256
_PASSES = 3  # of which the fastest counts


class _Watch:
    def __init__(self) -> None:
        self.seconds: Stages = defaultdict(float)

    def __call__(self, stage: str, work: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = work(*arguments)
        self.seconds[stage] += time.perf_counter() - began
        return result


def _fastest(one_batch: Callable[[_Watch, Any], object], batches: Sequence[Any]) -> Stages:
    watches = [_Watch() for _ in range(_PASSES)]
    for watch, indices in product(watches, batches):
        progress.report("Timing")
        one_batch(watch, indices)
    count = sum(map(len, batches))
    return {stage: min(watch.seconds[stage] for watch in watches) / count for stage in watches[0].seconds}


def _some_batches(count: int, batch_size: int) -> list[np.ndarray]:
    chosen = np.random.default_rng(0).permutation(count)[: max(_IMAGES, batch_size)]
    return np.array_split(chosen, -(-len(chosen) // batch_size))


def _transfer(watch: _Watch, batch: Any, between_processes: bool, device: torch.device) -> None:
    def send(tensor: torch.Tensor) -> None:
        if between_processes:
            tensor.share_memory_()
        if device.type == "cuda":
            tensor.pin_memory().to(device)

    watch("transfer", each_array, send, batch)


def _of_dataloader_backend(loader: DataLoaderBackend) -> Stages:
    samples, assembler = loader.samples, loader.assembler

    def one_batch(watch: _Watch, indices: np.ndarray) -> None:
        images = []
        for index in indices.tolist():
            began = time.perf_counter()
            data = samples.encoded(index)
            picture = None if data else samples.image(index)
            watch.seconds["read"] += time.perf_counter() - began
            decoding = partial(decode, exif=samples.exif, channels=samples.channels)
            picture = picture or watch("decode", decoding, data, samples.name(index))
            images.append(watch("augment", assembler.transformed, picture))
        batch = watch("collate", assembler.stacked, images)
        _transfer(watch, batch, loader.settings.workers > 0, loader.device)
        if loader.device.type == "cpu":
            watch("augment", loader.finish, batch)  # normalises what came as uint8

    return _fastest(one_batch, _some_batches(len(samples), loader.batch_size))


def _of_native(loader: Any) -> Stages:
    """One kernel does all, so it is timed when told to stop after reading, after decoding, and not at all."""
    batches = _some_batches(len(loader.samples), loader.batch_size)

    def one_batch(watch: _Watch, indices: np.ndarray) -> None:
        for stage in ("read", "decode", "augment"):
            watch(stage, loader.make_until, stage, indices)

    read, decoded, whole = np.maximum.accumulate(list(_fastest(one_batch, batches).values())).tolist()
    if 2 * loader.decoded().get("libjpeg-turbo", 0) < sum(loader.decoded().values()):
        return {"read and decode": decoded, "augment": whole - decoded}  # the others run wherever it stops
    return {"read": read, "decode": decoded - read, "augment": whole - decoded}


def _of_users_dataloader(loader: DataLoader) -> Stages:
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset) or not loader.batch_size or not hasattr(dataset, "__len__"):
        return {}
    like_image_folder = type(dataset).__getitem__.__qualname__ == "DatasetFolder.__getitem__"
    plain = like_image_folder and getattr(dataset.loader, "__name__", "") in ("default_loader", "pil_loader")

    def read(path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    def item(watch: _Watch, index: int) -> Any:
        if not like_image_folder:
            return watch("read, decode and augment", dataset.__getitem__, index)
        path, label = dataset.samples[index]
        if plain:
            data = watch("read", read, path)
            image = watch("decode", lambda: Image.open(io.BytesIO(data)).convert("RGB"))
        else:
            image = watch("read and decode", dataset.loader, path)
        return watch("augment", dataset.transform or (lambda same: same), image), label

    def one_batch(watch: _Watch, indices: np.ndarray) -> None:
        batch = watch("collate", loader.collate_fn, [item(watch, index) for index in indices.tolist()])
        _transfer(
            watch,
            batch,
            loader.num_workers > 0,
            resolve_device("cuda" if torch.cuda.is_available() else "cpu"),
        )

    with torch.random.fork_rng(devices=[]):
        return _fastest(one_batch, _some_batches(len(dataset), loader.batch_size))


def stages_of(loader: Any) -> Stages:
    """Empty for a pipeline that cannot be taken apart."""
    if getattr(getattr(loader, "samples", None), "slow_to_shuffle", False):
        return {}  # an image has no cost of its own where a chunk is decompressed for many
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        if isinstance(loader, DataLoaderBackend):
            with torch.random.fork_rng(devices=[]):
                return _of_dataloader_backend(loader)
        if isinstance(loader, Loader) and loader.backend == "native":
            return _of_native(loader)
        return _of_users_dataloader(loader) if isinstance(loader, DataLoader) else {}
    finally:
        torch.set_num_threads(threads)


def stages_of_plan(plan: Plan) -> Stages:
    if plan.backend.name not in ("pytorch", "hdf5", "native"):
        return {}
    with plan.open() as loader:
        return stages_of(loader)
