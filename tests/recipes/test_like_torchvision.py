"""Transforms drawn from all the steps that are compiled give what they give by themselves.

$BENCHLIB_TEST_COMPOSES sets how many are drawn.
"""

import os
import random
import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import benchlib
from tests.support import all_images, real_data

COMPOSES = int(os.environ.get("BENCHLIB_TEST_COMPOSES", 150))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for number, file in enumerate(sorted(real_data("imagenet-300").glob("*/*"))[::100]):
        (root / str(number)).mkdir()
        Image.open(file).convert("RGB").resize((96, 72)).save(root / str(number) / "a.png")
    return root


class Drawer:
    """Draws steps whose ranges hold one value, so that each gives one result. Its numbers may be NumPy's."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.t, self.unit, self.channels = self.rng.choice([v1, v2]), 255, 3

    def any(self, *options):
        return self.rng.choice(options)

    def number(self, low, high):
        return self.any(float, float, np.float64)(self.rng.uniform(low, high))

    def span(self, low, high):
        return (self.number(low, high),) * 2

    def size(self):
        side = self.rng.randint(24, 100)
        return self.any(side, [side], (side, self.rng.randint(24, 100)))

    def fill(self):
        levels = [
            self.rng.randint(0, 255) if self.unit > 1 else self.rng.random() for _ in range(self.channels)
        ]
        return self.any(0, levels[0], tuple(levels))

    def mode(self):
        return self.any(Mode.NEAREST, Mode.BILINEAR, Mode.BILINEAR, Mode.BICUBIC, Mode.NEAREST_EXACT)

    def padding(self):
        return (
            self.any(3, (2, 5), (1, 2, 3, 4)),
            self.fill(),
            self.any("constant", "edge", "reflect", "symmetric"),
        )

    def grayscale(self):
        self.channels = self.any(1, 3)
        return self.t.Grayscale(self.channels)

    def jitter(self):
        name = self.any("brightness", "contrast", "saturation", "hue")
        return self.t.ColorJitter(**{name: self.span(-0.4, 0.4) if name == "hue" else self.span(0.4, 1.7)})

    def step(self):
        t, p = self.t, self.any(0, 1, 1, 1.0, np.float32(1))
        return self.any(
            lambda: t.Resize(self.size(), self.mode(), antialias=self.any(True, True, False)),
            lambda: t.RandomResizedCrop(self.size(), (1, 1), (9, 9), self.mode()),
            lambda: t.CenterCrop(self.size()),
            lambda: t.Compose([t.CenterCrop(30), t.RandomCrop(34, 2, False, self.fill())]),
            lambda: t.Pad(*self.padding()),
            lambda: t.RandomHorizontalFlip(p),
            lambda: t.RandomVerticalFlip(p),
            lambda: t.RandomRotation(self.span(-180, 180), self.mode(), fill=self.fill()),
            lambda: t.RandomAffine(
                self.span(-40, 40), None, self.span(0.7, 1.4), self.span(-15, 15), self.mode(), self.fill()
            ),
            self.jitter,
            self.jitter,
            self.grayscale,
            lambda: t.RandomGrayscale(p),
            lambda: t.RandomInvert(p),
            lambda: t.RandomEqualize(p),
            lambda: t.RandomAutocontrast(p),
            lambda: t.RandomSolarize(self.number(0.2, 0.9) * self.unit, p),
            lambda: t.RandomPosterize(self.rng.randint(1, 7), p),
            lambda: t.RandomAdjustSharpness(self.number(0, 3), p),
            lambda: t.GaussianBlur(self.any(3, 9, (5, 7)), self.span(0.3, 3)),
            lambda: t.RandomApply([self.jitter()], p),
            lambda: t.RandomChoice([self.jitter(), t.RandomInvert(1)], [1, 0]),
        )()

    def steps(self, most):
        return [self.step() for _ in range(self.rng.randint(0, most))]

    def compose(self):
        t, parts = self.t, self.steps(3)
        if as_bytes := self.any(True, False):
            parts += [self.any(t.PILToTensor, v2.ToImage)(), *self.steps(3)]
        if self.any(True, True, False) or not as_bytes:
            floats = self.any(t.ConvertImageDtype(torch.float32), v2.ToDtype(torch.float32, scale=True))
            self.unit = 1
            parts += [floats if as_bytes else v1.ToTensor(), *self.steps(2)]
            kind = self.any(list, np.array, torch.tensor) if t is v1 else list
            mean, std = self.any(
                (0.5, 0.25), *[(kind([0.4] * n), kind([0.25] * n)) for n in (1, self.channels)]
            )
            parts += [t.Normalize(mean, std), *self.steps(1)][: self.any(0, 1, 1, 2)]
        return t.Compose(parts)


def difference(photos, seed):
    """Returns how many levels the worst image is off, and whether all was compiled. None if it cannot run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            folder = ImageFolder(photos, Drawer(seed).compose())
            expected = default_collate([image for image, _ in folder])
    except (TypeError, ValueError, RuntimeError, NotImplementedError, AssertionError):
        return None
    with benchlib.load(folder, shuffle=False, workers=0, backend="native") as loader:
        images = all_images(loader)
        assert (images.shape, images.dtype) == (expected.shape, expected.dtype), folder.transform
        is_normalised = "Normalize" in repr(folder.transform)
        scale = 1 if images.dtype == torch.uint8 else 255 / 4 if is_normalised else 255
        errors = (images.double() - expected).abs().mean((1, 2, 3)) * scale
        return float(errors.max()), "your code" not in repr(loader.steps)


def test_any_compose_gives_what_it_gives_by_itself(photos):
    found = {seed: result for seed in range(COMPOSES) if (result := difference(photos, seed))}
    assert {seed: Drawer(seed).compose() for seed, (error, _) in found.items() if error > 2} == {}
    assert len(found) > 0.6 * COMPOSES
    assert sum(is_compiled for _, is_compiled in found.values()) > 0.3 * len(found)


def usual_transforms():
    for t in (v1, v2):
        finish = [v1.ToTensor(), t.Normalize(0.5, 0.5) if t is v1 else t.Normalize([0.5], [0.5])]
        for policy in (t.RandAugment(), t.TrivialAugmentWide(), t.AutoAugment()):
            yield t.Compose(
                [t.RandomResizedCrop(32), t.RandomHorizontalFlip(), policy, *finish, t.RandomErasing()]
            )
        jitter = t.RandomApply([t.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
        yield t.Compose([t.RandomResizedCrop(32), jitter, t.RandomGrayscale(), t.GaussianBlur(23), *finish])
        yield t.Compose([t.RandomCrop(32, 4), t.RandomRotation(15), t.RandomAffine(9, (0.1, 0.1)), *finish])
        yield t.Compose([t.Resize(40), t.CenterCrop(32), t.Grayscale(), *finish])
    on_bytes = [v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()]
    yield v2.Compose([v2.ToImage(), *on_bytes, v2.ToDtype(torch.float32, scale=True)])
    yield v1.Compose([v1.ToTensor(), v1.Resize((32, 32)), v1.RandomHorizontalFlip(), v1.Normalize(0.5, 0.5)])
    for policy in ("rand-m9-mstd0.5-inc1", "v0", None):
        yield create_transform(
            32, True, auto_augment=policy, interpolation="random", re_prob=0.2, re_mode="pixel"
        )
    yield create_transform(32, interpolation="bicubic")


@pytest.mark.parametrize("transform", usual_transforms(), ids=lambda transform: "")
def test_usual_transforms_are_compiled_whole(photos, transform):
    steps = benchlib.load(photos, transform=transform, backend="native", workers=0).steps
    assert all(line.endswith("compiled") for line in steps), steps


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "step"),
    [
        (v1.functional, "hflip", v1.functional.vflip, "RandomHorizontalFlip"),
        (v1.functional, "adjust_brightness", lambda image, factor: image, "ColorJitter"),
        (v1.functional, "normalize", lambda image, *terms: image - 0.5, "Normalize"),
        (v1.functional, "to_tensor", lambda image: v1.functional.pil_to_tensor(image) / 200, "ToTensor"),
        (
            v1.Resize,
            "forward",
            lambda self, image: image.resize((40, 40), Image.Resampling.NEAREST),
            "Resize",
        ),
    ],
)
def test_a_step_that_a_later_torchvision_changes_runs_as_it_is(
    photos, monkeypatch, owner, name, replacement, step
):
    monkeypatch.setattr(owner, name, replacement)
    parts = [v1.Resize((40, 40)), v1.RandomHorizontalFlip(1), v1.ColorJitter((1.5, 1.5))]
    folder = ImageFolder(photos, v1.Compose([*parts, v1.ToTensor(), v1.Normalize(0.5, 0.5)]))
    with benchlib.load(folder, shuffle=False, workers=0) as loader:
        assert (all_images(loader) - default_collate([image for image, _ in folder])).abs().mean() < 0.01
        assert f"{step}: your code" in loader.steps
        assert loader.steps[-1].startswith(f"{step} is not compiled")


def test_steps_draw_independently_of_each_other(tmp_path):
    """Each of five coin flips leaves a mark of its own, so all 32 outcomes must be about equally common."""
    (tmp_path / "a").mkdir()
    pixels = np.full((2, 2, 3), 100, np.uint8)
    pixels[0, 0] = 120, 20, 20
    Image.fromarray(pixels).save(tmp_path / "a" / "0.png")
    darker = v1.RandomApply([v1.ColorJitter((0.5, 0.5))])
    coins = [
        v1.RandomHorizontalFlip(),
        v1.RandomVerticalFlip(),
        darker,
        v1.RandomGrayscale(0.5),
        v1.RandomInvert(),
    ]
    folder = ImageFolder(tmp_path, v1.Compose([*coins, v1.PILToTensor()]))
    with benchlib.load(folder, sampler=[0] * 6400, batch_size=6400, seed=0) as loader:
        assert "your code" not in repr(loader.steps)
        counts = all_images(loader).unique(dim=0, return_counts=True)[1]
    assert len(counts) == 32
    assert ((counts - 200) ** 2 / 200).sum() < 61  # chi-squared, at 0.001
