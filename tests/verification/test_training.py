"""Backends whose evaluation is right, and whose training images are wrong."""

import os
import re
from dataclasses import asdict, dataclass, replace

import numpy as np
import pytest
import torch

import benchlib
from benchlib import Recipe
from benchlib.data.decoding.decode import to_array
from benchlib.data.formats.source import open_source
from benchlib.loading.planning import make_plan
from benchlib.transforms.steps import Step
from benchlib.verification.training import check_training
from tests.support import CPU_BACKENDS, require_backend

ON_THE_BATCH = {
    "swapped": lambda images: np.concatenate(
        [np.roll(images[: len(images) // 4], 1, 0), images[len(images) // 4 :]]
    ),
    "bgr": lambda images: images[..., ::-1],
    "upside-down": lambda images: images[:, ::-1],
    "transposed": lambda images: images.swapaxes(1, 2),
    "some-black": lambda images: images * (np.arange(len(images)) % 10 > 0).reshape(-1, 1, 1, 1),
    "darker": lambda images: images - images // 10,
}
IN_THE_RECIPE = {
    "never-flipped": {"flip": 0},
    "seldom-flipped": {"flip": 0.2},
    "large-crops": {"scale": (0.5, 1)},
    "no-small-crops": {"scale": (0.25, 1)},
    "small-crops": {"scale": (0.08, 0.5)},
    "square-crops": {"ratio": (1, 1)},
    "unpadded": {"pad": 0},
    "unrotated": {"rotate": 0},
}
# What the seed of an image follows from.
SEEDS = {
    "one-crop": lambda epoch, batch, slot, index: (0,),
    "crop-per-batch": lambda epoch, batch, slot, index: (epoch, batch),
    "same-every-epoch": lambda epoch, batch, slot, index: (index,),
    "reseeded-every-epoch": lambda epoch, batch, slot, index: (batch, slot),
    "reseeded-every-batch": lambda epoch, batch, slot, index: (epoch, slot),
}


def faulty(samples, settings, batches, epoch, fault):
    fault = fault if settings.augment else None
    if fault in IN_THE_RECIPE or fault == "new-step-dropped":
        settings = replace(settings, recipe=Recipe(**asdict(settings.recipe) | IN_THE_RECIPE.get(fault, {})))
    if fault == "flip-per-batch":
        settings = replace(settings, recipe=replace(settings.recipe, flip=0))
    seed_of, transform = SEEDS.get(fault, lambda *all_of_them: all_of_them), settings.transform
    for batch, indices in enumerate(batches):
        pictures = []
        for slot, index in enumerate(indices.tolist()):
            torch.default_generator.manual_seed(
                hash((settings.seed, *seed_of(epoch, batch, slot, index))) % 2**32
            )
            pictures.append(to_array(transform(samples.image(index))))
        images = ON_THE_BATCH.get(fault, np.array)(np.stack(pictures))
        images = images[:, :, ::-1] if fault == "flip-per-batch" and batch % 2 else images
        yield np.moveaxis(images, 3, 1).copy(), samples.labels[indices]


@dataclass(frozen=True)
class Jitter(Step):
    def in_torchvision(self, transforms):
        return transforms.ColorJitter(brightness=0.3)


class JitteringRecipe(Recipe):
    def steps(self, training=True):
        return (*super().steps(training), *[Jitter()] * training)


@pytest.fixture
def problems(varied_tree, register):
    register("faulty", faulty, options=["fault"])
    usual = {"backend": "faulty", "image_size": 32, "batch_size": 16, "samples": 40}
    return lambda fault, **options: " ".join(
        benchlib.verify(varied_tree, fault=fault, **usual | options).problems
    )


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("swapped", "do not belong to their labels"),
        ("bgr", "BGR|do not belong"),
        ("upside-down", "upside down"),
        ("transposed", "training images"),
        ("some-black", "are black"),
        ("darker", "wrong levels"),
        ("never-flipped", "mirrored as often"),
        ("seldom-flipped", "mirrored as often"),
        ("large-crops", "other areas"),
        ("no-small-crops", "other areas"),
        ("small-crops", "other areas"),
        ("square-crops", "other shapes"),
        ("one-crop", "training images"),
        ("crop-per-batch", "training images"),
        ("flip-per-batch", "within a batch"),
        ("same-every-epoch", "in every epoch"),
        ("reseeded-every-epoch", "in every epoch"),
        ("reseeded-every-batch", "training images"),
    ],
)
def test_a_fault_in_training_alone_is_found_and_named(problems, fault, finding):
    assert re.search(finding, problems(fault))


@pytest.mark.parametrize("fault", ["unpadded", "unrotated", "never-flipped"])
def test_each_step_of_the_cifar_recipe_is_missed(problems, fault):
    assert "training images" in problems(fault, recipe="cifar10")


@pytest.mark.parametrize(
    "fault", ["swapped", "upside-down", "some-black", "never-flipped", "large-crops", "same-every-epoch"]
)
def test_gray_training_images_are_checked_too(problems, fault):
    assert "training images" in problems(fault, recipe=Recipe(mean=(0.5,), std=(0.5,)))


def test_a_step_that_verification_knows_nothing_of_is_checked(problems):
    assert problems("none", recipe=JitteringRecipe()) == ""
    assert "training images" in problems("new-step-dropped", recipe=JitteringRecipe())


def test_a_backend_that_reads_data_of_its_own_passes_without_probes(varied_tree, register):
    own = open_source(varied_tree)
    register("own", lambda samples, *rest: faulty(own, *rest, "none"))
    verdict = benchlib.verify(varied_tree, backend="own", image_size=32)
    assert (verdict.problems, verdict.training_checked) == ((), False)


RECIPES = [Recipe(size=32), Recipe.named("cifar10"), Recipe(size=24, mean=(0.5,), std=(0.5,), flip=0.2)]
COPIES = {"ffcv": {"encoding": "jpeg"}, "hdf5": {"size": 40, "chunk": 8, "compression": "lzf"}}


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_real_backends_raise_no_false_alarm(varied_tree, backend):
    require_backend(backend)
    for seed in range(int(os.environ.get("BENCHLIB_TEST_SEEDS", 3))):
        options = {"recipe": RECIPES[seed % 3], "seed": seed, "workers": 0, **COPIES.get(backend, {})}
        plan = make_plan(varied_tree, backend, options)
        assert check_training(plan, plan.source(), seconds=30)


@pytest.mark.parametrize(
    ("name", "storage"), [("a.beton", {"encoding": "jpeg"}), ("a.h5", {"chunk": 50, "compression": "gzip"})]
)
def test_probes_take_the_format_of_a_source_that_is_read_as_it_is(
    varied_tree, tmp_path, register, name, storage
):
    read = []

    def noting(samples, *rest):
        read.append(
            (samples.format, samples.encoded(0) is None, bool(samples.blocks() and samples.blocks().costly))
        )
        return faulty(samples, *rest, "none")

    source = benchlib.convert(varied_tree, tmp_path / name, size=40, **storage)
    register("noting", noting, reads=open_source(source).format)
    assert benchlib.verify(source, backend="noting", image_size=32).training_checked
    assert len(set(read)) == 1
