"""`make test-gpu`. Each test also runs on the CPU, where it shows that these few libraries are enough."""

import time

import h5py
import numpy as np
import pytest
import torch

import benchlib

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")),
]
pytestmark = pytest.mark.parametrize("device", DEVICES)


def slow_step(device):
    if device == "cuda":
        torch.cuda._sleep(20_000_000)


@pytest.mark.parametrize("memory", ["plain", "pinned", "device"])
def test_prefetch_from_a_loader_that_reuses_its_buffers(device, memory):
    place = (
        {"device": device} if memory == "device" else {"pin_memory": memory == "pinned" and device == "cuda"}
    )
    images, labels = torch.empty((64, 3, 224, 224), dtype=torch.uint8, **place), torch.empty(64, **place)
    seen = []
    for batch in benchlib.prefetch(
        ((images.fill_(n), labels.fill_(n)) for n in range(30)), device=device, dtype="uint8"
    ):
        slow_step(device)
        assert {part.device.type for part in batch} == {device}
        seen.append(torch.stack([end.float() for part in batch for end in part.aminmax()]))
    assert torch.stack(seen).tolist() == [[n] * 4 for n in range(30)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
@pytest.mark.parametrize("backend", ["native", "pytorch", "hdf5"])
def test_a_loader_gives_on_the_device_what_it_gives_on_the_cpu(device, tmp_path, backend, dtype):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["images"] = np.random.default_rng(0).integers(0, 256, (30, 40, 40, 3), np.uint8)
        file["labels"] = np.arange(30) % 7
    options = {"backend": backend, "dtype": dtype, "image_size": 32, "batch_size": 4, "workers": 1, "seed": 0}
    with benchlib.load(tmp_path / "a.h5", **options) as loader:
        expected = list(loader)
    with benchlib.load(tmp_path / "a.h5", device=device, copy=False, **options) as loader:
        for batch, wanted in zip(loader, expected, strict=True):
            slow_step(device)
            assert {part.device.type for part in batch} == {device}
            torch.testing.assert_close([part.cpu() for part in batch], list(wanted))


def test_regression_batches(device, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["X"] = np.arange(100.0)
    loader = benchlib.load_regression(
        tmp_path / "a.h5", x="X", y="X", device=device, batch_size=8, memory_mb=1
    )
    x, y = map(torch.cat, zip(*loader, strict=True))
    assert (x.device.type, torch.equal(x, y), sorted(x.tolist())) == (device, True, list(range(100)))


def test_watch_counts_only_the_time_that_the_device_stands_idle(device):
    pytest.importorskip("psutil")
    torch.zeros(1, device=device)
    watched = benchlib.watch(time.sleep(0.002) for _ in range(50))
    for _ in watched:
        slow_step(device)  # which a GPU is still at when the next batch comes
    if device == "cuda":
        torch.cuda.synchronize()
    assert (watched.report().waiting < 0.1) == (device == "cuda")
