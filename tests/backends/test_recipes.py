"""Every backend draws the small recipes' augmentations as torchvision does."""

import h5py
import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp

import benchlib
from benchlib import Recipe
from tests.support import all_images, real_data, require_backend

DRAWS = 600


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    """Red marks what is not padding. Green and blue give each pixel's column and row."""
    pixels = np.full((DRAWS, 32, 32, 3), 255, np.uint8)
    pixels[..., 1], pixels[..., 2] = 8 * np.arange(32), 8 * np.arange(32)[:, None]
    with h5py.File(path := tmp_path_factory.mktemp("ramps") / "ramps.h5", "w") as file:
        file["images"], file["labels"] = pixels, np.zeros(DRAWS, int)
    return path


def draws(source, backend):
    """Fits the map from output to source pixels, and reads each image's draws from it."""
    with benchlib.load(source, backend=backend, recipe="cifar10", dtype="uint8", workers=0) as loader:
        images = all_images(loader).numpy()
    found = []
    for red, green, blue in images:
        y, x = np.nonzero(red)
        places = np.stack([x - 15.5, y - 15.5, np.ones(len(x))], axis=1)
        across, down = np.linalg.lstsq(places, np.stack([green[y, x], blue[y, x]], axis=1) / 8 - 15.5)[0].T
        angle = np.degrees(np.arctan2(down[0], down[1]))
        found.append((across[0] < 0, angle, round(across[2]), round(down[2]), 1 - len(x) / 1024))
    assert set(np.unique(images[:, 0])) == {0, 255}  # black fill, and no blending
    return dict(zip(("flip", "angle", "right", "down", "black"), np.array(found, float).T, strict=True))


@pytest.fixture(scope="module")
def torchvisions(ramps):
    return draws(ramps, "pytorch")


@pytest.mark.parametrize("backend", ["hdf5", "ffcv", "dali-cpu", "native"])
def test_shifts_flips_and_angles_agree_with_torchvisions(ramps, torchvisions, backend):
    require_backend(backend)
    found = draws(ramps, backend)
    assert set(found["right"]) == set(found["down"]) == set(range(-4, 5))
    assert 14 < np.abs(found["angle"]).max() < 15.5
    assert {name for name in found if ks_2samp(found[name], torchvisions[name]).statistic > 0.1} == set()
    assert (
        np.abs(np.corrcoef([found[name] for name in ("flip", "angle", "right", "down")]) - np.eye(4)).max()
        < 0.15
    )


@pytest.mark.parametrize("backend", ["pytorch", "hdf5", "dali-cpu", "native"])
def test_a_small_recipe_on_a_folder(backend):
    require_backend(backend)
    verdict = benchlib.verify(
        real_data("cifar10"), backend=backend, recipe="cifar10", split="test", workers=0
    )
    assert (verdict.problems, verdict.pixel_error < 0.3) == ((), True)


@pytest.mark.parametrize("backend", ["ffcv", "dali-cpu", "native"])
def test_a_gray_recipe_takes_the_luminance_of_colour_pictures(ramps, backend):
    require_backend(backend)
    options = {"recipe": Recipe.named("mnist"), "dtype": "uint8", "workers": 0}
    with (
        benchlib.load(ramps, backend=backend, **options) as got,
        benchlib.load(ramps, backend="hdf5", **options) as wanted,
    ):
        torch.testing.assert_close(next(iter(got))[0], next(iter(wanted))[0], atol=1, rtol=0)
