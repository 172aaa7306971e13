"""The `pytorch` and `hdf5` backends: hooks, start methods and workers that die."""

import gc
import os
import random
import signal

import numpy as np
import psutil
import pytest
import torch
from torchvision import datasets, transforms

import benchlib
from benchlib import BenchlibError
from tests.support import COUNT, SMALL, all_images, epoch_of

both = pytest.mark.parametrize("backend", ["pytorch", "hdf5"])


def load(source, backend, **options):
    stored = {"size": None} if backend == "hdf5" else {}
    return benchlib.load(
        source,
        backend=backend,
        **{"recipe": SMALL, "batch_size": 5, "workers": 2, "seed": 0, **stored, **options},
    )


@both
def test_hooks_give_what_imagefolder_gives(even_tree, backend):
    hooks = {
        "transform": transforms.Compose(
            [transforms.Grayscale(), transforms.Resize(9), transforms.ToTensor()]
        ),
        "target_transform": lambda label: torch.eye(3)[label],
    }
    expected = next(iter(torch.utils.data.DataLoader(datasets.ImageFolder(even_tree, **hooks), COUNT)))
    with load(even_tree, backend, shuffle=False, batch_size=COUNT, **hooks) as loader:
        ((images, targets),) = loader
    assert torch.equal(images, expected[0])
    assert torch.equal(targets, expected[1])


def test_a_transform_that_gives_pictures_is_normalised_by_the_recipe(even_tree):
    crop = transforms.Compose([transforms.Resize(SMALL.short_side), transforms.CenterCrop(SMALL.size)])
    with (
        load(even_tree, "pytorch", split="all", transform=crop) as own,
        load(even_tree, "pytorch", split="all") as usual,
    ):
        assert torch.equal(all_images(own), all_images(usual))


@pytest.mark.parametrize("options", [{}, {"channels_last": False}, {"dtype": "bfloat16"}, {"workers": 8}])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_both_variants_give_the_same_batches(tree, options):
    with (
        load(tree, "pytorch", variant="textbook", **options) as slow,
        load(tree, "pytorch", **options) as fast,
    ):
        torch.testing.assert_close(all_images(fast), all_images(slow))


@both
def test_a_users_random_transform_follows_the_seed_whatever_the_workers(even_tree, backend):
    def draws(picture):
        return torch.tensor([torch.rand(1).item(), np.random.rand(), random.random()]).view(3, 1, 1)

    state = random.getstate()
    with (
        load(even_tree, backend, transform=draws) as two,
        load(even_tree, backend, transform=draws, workers=0) as none,
    ):
        first = all_images(two)
        assert torch.equal(first, all_images(none))
        assert [len(first[:, i].unique()) for i in range(3)] == [COUNT] * 3
        assert not set(first[:, 1].flatten().tolist()) & set(all_images(two)[:, 1].flatten().tolist())
    assert random.getstate() == state


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_hdf5_workers_are_safe_although_the_parent_has_read_the_file(even_tree, start_method):
    with load(even_tree, "hdf5", start_method=start_method, compression="gzip") as loader:
        loader.samples.image(0)
        assert sorted(epoch_of(loader)) == sorted(epoch_of(loader)) == list(range(COUNT))


@both
def test_an_error_in_a_transform_reaches_the_caller(even_tree, backend):
    with (
        load(even_tree, backend, transform=lambda picture: 1 / 0) as loader,
        pytest.raises(ZeroDivisionError),
    ):
        list(loader)


@both
def test_dropping_a_loader_ends_its_workers(even_tree, backend):
    before = set(psutil.Process().children())
    gc.disable()
    try:
        loader = load(even_tree, backend, batch_size=1)
        next(iter(loader))
        assert len(set(psutil.Process().children()) - before) == 2
        del loader
        assert not set(psutil.Process().children()) - before
    finally:
        gc.enable()


def test_a_killed_worker_is_an_error_and_the_next_epoch_works(even_tree, tmp_path):
    def die_once(picture):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return picture

    with load(even_tree, "pytorch", transform=die_once, workers=1) as loader:
        with pytest.raises(BenchlibError, match="A worker failed"):
            list(loader)
        assert sorted(epoch_of(loader)) == list(range(COUNT))
