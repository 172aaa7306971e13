import os
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import benchlib
from benchlib import BenchlibError, Recipe
from benchlib.loading import ranks
from benchlib.loading.transfer import Sender
from tests.support import eventually, pixels_of

IMAGES = torch.randint(0, 256, (10, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_another_thread_sends_the_next_batch_while_this_one_is_used():
    senders = {}

    class Noting(Sender):
        def _send(self, batch):
            senders[batch] = threading.current_thread()
            return batch

    for batch, following in zip(Noting().one_ahead("abc"), "bcc", strict=True):
        assert eventually(lambda wanted={batch, following}: wanted <= senders.keys(), 5)
    assert threading.current_thread() not in senders.values()
    assert list(Sender().one_ahead("")) == []


def test_running_ahead_of_a_loader_that_reuses_its_buffers():
    tensor, array = torch.zeros(1), np.zeros(1)
    batches = ((tensor.fill_(n), {"a": np.add(n, 0, out=array)}) for n in range(3))
    assert [(int(x), rest["a"][0]) for x, rest in Sender().one_ahead(batches)] == [(0, 0), (1, 1), (2, 2)]


def test_an_error_comes_after_the_batches_before_it():
    batches = Sender().one_ahead(1 / n for n in (1, 2, 0))
    assert [next(batches), next(batches)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_a_dataloaders_images_are_normalised_and_the_rest_only_moved():
    own = DataLoader(TensorDataset(IMAGES, torch.arange(10), IMAGES), batch_size=4)
    loader = benchlib.prefetch(own, device="cpu", recipe="cifar10", channels_last=True)
    assert (len(loader), loader.batch_size) == (3, 4)
    for _ in range(2):
        images, labels, masks = map(torch.cat, zip(*loader, strict=True))
        assert images.is_contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(
            pixels_of(images, Recipe.named("cifar10")), IMAGES.float(), atol=1e-3, rtol=0
        )
        assert (labels.tolist(), torch.equal(masks.cpu(), IMAGES)) == (list(range(10)), True)


def test_dicts_and_floats_pass_through():
    (batch,) = benchlib.prefetch([{"name": "a", "x": IMAGES.float()}], device="cpu", dtype="float16")
    assert (batch["name"], torch.equal(batch["x"], IMAGES.half())) == ("a", True)
    with pytest.raises(BenchlibError, match="no images"):
        list(benchlib.prefetch([torch.zeros(3)], device="cpu"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_asking_for_cuda_without_it():
    with pytest.raises(BenchlibError, match="needs a CUDA GPU"):
        benchlib.prefetch([])


def test_under_torchrun_a_rank_knows_its_place_before_there_is_a_process_group(monkeypatch):
    for name, value in {"RANK": 6, "WORLD_SIZE": 8, "LOCAL_RANK": 2, "LOCAL_WORLD_SIZE": 4}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert (ranks.rank_and_world_size(), ranks.own_gpu()) == ((6, 8), 2)
    monkeypatch.delenv("LOCAL_RANK")
    assert ranks.rank_and_world_size() == (0, 1)


@pytest.mark.parametrize(
    ("environment", "rank", "gpu"),
    [
        ({"SLURM_LOCALID": "3"}, 0, 3),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "2"}, 0, 2),
        ({}, 5, 1),
        ({"SLURM_LOCALID": "0"}, 6, 2),
    ],
)
def test_each_rank_takes_its_own_gpu_under_srun_mpirun_and_spawn(monkeypatch, environment, rank, gpu):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(ranks, "rank_and_world_size", lambda: (rank, 8))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert ranks.own_gpu() == gpu


def test_an_independent_task_of_srun_takes_the_gpu_that_its_model_does(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_LOCALID": "3"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert ranks.own_gpu() == 0
