"""Test data whose pixels say which sample they are, and what tests need from their surroundings."""

import io
import os
import subprocess
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import benchlib
from benchlib import Recipe
from benchlib.base.limits import usable_cores
from benchlib.bench.isolation import Isolation
from benchlib.loading.registry import BACKENDS
from benchlib.results.records import CaseResult
from benchlib.results.table import table_of

ROOT = Path(__file__).parents[1]
CLASSES = ["Zebra", "ant", "bée 蜂"]  # sorted as torchvision sorts
COUNT = 23
SMALL = Recipe(size=16)

CPU_BACKENDS = ["pytorch", "hdf5", "ffcv", "dali-cpu", "native"]
PEERS = ["webdataset", "litdata", "huggingface", "spdl"]


def require(present, reason):
    """Skips on a developer's machine, and fails in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_backend(name):
    module = {"dali": "nvidia.dali"}.get(name) or getattr(BACKENDS.get(name), "requires", None)
    if module:
        require(find_spec(module.split(".")[0]) and find_spec(module), f"{module} is not installed")
    if name == "dali-gpu" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


def require_disk(folder):
    kind = subprocess.run(["stat", "-f", "-c", "%T", folder], capture_output=True, text=True).stdout
    require("tmpfs" not in kind, "a cold cache needs TMPDIR to be on a disk")


def real_data(name):
    path = Path(os.environ.get("BENCHLIB_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    require(path.exists(), f"the real test data is absent: {name} (set BENCHLIB_TEST_DATA)")
    return path


def table_from(stored_cases):
    return table_of([CaseResult.from_json(case) for case in stored_cases])


def label_of(sample):
    return sample * len(CLASSES) // COUNT


def coded_picture(sample, width=48, height=40):
    """Red is constant and names the sample, whatever the crop. Green rises to the right, blue downwards."""
    pixels = np.empty((height, width, 3), np.uint8)
    pixels[..., 0] = 15 + 10 * sample
    pixels[..., 1] = np.linspace(40, 215, width)
    pixels[..., 2] = np.linspace(40, 215, height)[:, None]
    return Image.fromarray(pixels)


def write_coded_tree(root, count=COUNT, same_size=False):
    for sample in range(count):
        folder = root / CLASSES[label_of(sample)]
        folder.mkdir(parents=True, exist_ok=True)
        size = (48, 40) if same_size else [(48, 40), (37, 52), (64, 45)][sample % 3]
        coded_picture(sample, *size).save(folder / f"{sample:02}.jpg", quality=98, subsampling=0)
    return root


def pixels_of(images, recipe=SMALL):
    """The batch on a scale of 0 to 255."""
    if images.dtype == torch.uint8:
        return images.cpu().float()
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (recipe.mean, recipe.std))
    return (images.cpu().float() * std + mean) * 255


def samples_in(images):
    return ((pixels_of(images)[:, 0].mean((1, 2)) - 15) / 10).round().int().tolist()


def epoch_of(loader):
    """The samples of one epoch, after checking that each came with its own label."""
    seen = []
    for images, labels in loader:
        samples = samples_in(images)
        assert labels.tolist() == [label_of(sample) for sample in samples]
        seen += samples
    return seen


def all_images(loader):
    return torch.cat([images.clone() for images, _ in loader])


def stored(source, backend="auto", **options):
    """Every image as it is stored, (H, W, C), and the labels."""
    require_backend(backend)
    options = {"recipe": "none", "dtype": "uint8", "shuffle": False, "workers": 1, "batch_size": 1, **options}
    with benchlib.load(source, backend=backend, **options) as loader:
        batches = list(loader)
    images = [image.permute(1, 2, 0).numpy() for batch, _ in batches for image in batch]
    return images, [label for _, labels in batches for label in labels.tolist()]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def encoded(picture, kind="JPEG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def in_fresh_process(work, *arguments):
    """What `work` returns in a process that has imported PyTorch, and has done nothing else."""
    with Isolation(timeout_s=120) as isolation:
        return isolation.call(partial(work, *arguments), usable_cores())


def on_ranks(count, work, folder):
    """What `work` returns on each rank of a new gloo process group."""

    def as_rank(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=count)
        result = work()
        torch.distributed.barrier()
        return result

    store = Path(tempfile.mkdtemp(dir=folder), "store")
    with Isolation(timeout_s=200) as isolation:
        jobs = [isolation.start(partial(as_rank, rank), usable_cores()) for rank in range(count)]
        results = {}
        while len(results) < count:  # in turn, so that one rank's error does not leave the others waiting
            for rank in set(range(count)) - results.keys():
                for result in jobs[rank].listen(0.05):
                    results[rank] = result
        return [results[rank] for rank in range(count)]
