"""Loads a Dataset both ways, and compares what comes."""

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import benchlib

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FINISH = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
EVALUATE = transforms.Compose([transforms.Resize(128), transforms.CenterCrop(112), *FINISH])
TRAIN = transforms.Compose([transforms.RandomResizedCrop(112), transforms.RandomHorizontalFlip(), *FINISH])
LEVEL = 1 / 255 / min(STD)  # one of 255, once it is normalised
PARTLY_DECODED = "Decoding: compiled, and only as far as the steps need"


class Each(Dataset):
    """What a function makes of each path, and the index."""

    def __init__(self, paths, make):
        self.paths, self.make = paths, make

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.make(self.paths[index]), index


def rgb(path):
    return Image.open(path).convert("RGB")


def assert_alike(ours, theirs, levels=1.5):
    """Each image within that many levels on average, and all else equal, down to its type."""
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_alike(list(ours.values()), list(theirs.values()), levels)
    elif isinstance(ours, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_alike(one, other, levels)
    elif isinstance(ours, Image.Image):
        assert (ours.mode, ours.size, ours.info) == (theirs.mode, theirs.size, theirs.info)
        assert_alike(np.atleast_3d(np.array(ours)), np.atleast_3d(np.array(theirs)), levels)
    elif isinstance(ours, torch.Tensor | np.ndarray):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = (np.asarray(values) for values in (ours, theirs))
        if ours.ndim < 3:
            assert np.array_equal(ours, theirs)
        else:
            errors = np.abs(ours.astype(float) - theirs).mean(axis=(-3, -2, -1))
            assert errors.max() <= levels * (LEVEL if ours.dtype.kind == "f" else 1) + 1e-6
    else:
        assert ours == theirs


def ours(dataset, **options):
    return benchlib.load(dataset, **{"batch_size": 4, "shuffle": False, "workers": 1, "seed": 0, **options})


def check_like_a_dataloader(dataset, levels=1.5, **options):
    """Returns the loader's steps, as one text."""
    with ours(dataset, **options) as loader:
        assert loader.backend == "native"
        batches, steps = list(loader), repr(loader.steps)
    assert_alike(batches, list(DataLoader(dataset, **{"batch_size": 4, **options})), levels)
    return steps


def check_same_draws(dataset, **options):
    """Against the Dataset itself under the same seeds, which `pytorch` gives it. Returns the steps."""
    with ours(dataset, **options) as loader, ours(dataset, backend="pytorch", **options) as untouched:
        assert_alike(list(loader), list(untouched), levels=0)
        return repr(loader.steps)
