"""A format, a backend and a step that are declared here, and that nothing else in benchlib knows of."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torchvision.ops import box_convert

import benchlib
from benchlib import Recipe
from benchlib.base.errors import Unavailable
from benchlib.data.annotations.cells import OBJECTS
from benchlib.data.annotations.kinds import ANNOTATED_KINDS, AnnotatedKind
from benchlib.data.arrays import Arrays
from benchlib.data.columns import Column, Columns
from benchlib.data.decoding.decode import to_array
from benchlib.data.formats.format import Format
from benchlib.data.formats.storage import ImageStorage
from benchlib.data.formats.table import FORMATS
from benchlib.data.listing import Listing
from benchlib.loading.annotated.objects import Boxes
from benchlib.loading.backend import Backend
from benchlib.loading.engine import Engine
from benchlib.loading.registry import BACKENDS
from benchlib.transforms.geometry import Flip, Rotate
from benchlib.transforms.steps import Step
from tests.support import COUNT, CPU_BACKENDS, SMALL, all_images, epoch_of, real_data, require_backend, stored


def list_npz(path, options):
    with np.load(path) as arrays:
        labels = Column("label", arrays["labels"], class_names=arrays["classes"].tolist())
        return Listing(Arrays(path, arrays["pixels"]), Columns.of(path, labels), options.y)


def write_npz(samples, path, storage, workers, record):
    pixels = [to_array(storage.fitted(samples.image(index))) for index in storage.rows(len(samples))]
    with path.open("wb") as file:
        np.savez(
            file, pixels=pixels, labels=samples.labels[storage.rows(len(samples))], classes=samples.classes
        )


@pytest.fixture
def npz(monkeypatch):
    monkeypatch.setitem(FORMATS, "npz", Format("npz", list_npz, write_npz, ImageStorage, (".npz",)))


@pytest.mark.parametrize("backend", ["native", "hdf5", "dali-cpu"])
def test_a_new_format_is_written_and_loaded(npz, tree, tmp_path, backend):
    require_backend(backend)
    path = benchlib.convert(tree, tmp_path / "a.npz", size=20, shuffle=True)
    with benchlib.load(path, backend=backend, recipe=SMALL, workers=1) as loader:
        assert sorted(epoch_of(loader)) == list(range(COUNT))
        assert (loader.samples.path == path) == (backend == "native")


def test_targets_need_not_be_classes(npz, tmp_path):
    rng = np.random.default_rng(0)
    pixels, weights = rng.integers(0, 256, (40, 8, 8, 3), np.uint8), rng.random((40, 2), np.float32)
    np.savez(path := tmp_path / "a.npz", pixels=pixels, labels=weights, classes=[])
    assert stored(path, "native")[1] == weights.tolist()
    assert benchlib.verify(path, backend="native", recipe="none").problems == ()


class BufferedLoader(Engine):
    """Shuffles through a buffer of its own, as streaming libraries do."""

    def __init__(self, setup, options):
        super().__init__(setup)

    def _batches(self, batches, epoch):
        rng = np.random.default_rng([self.settings.seed, epoch])
        order = np.concatenate(
            [rng.permutation(part) for part in np.array_split(np.arange(len(self.samples)), 3)]
        )
        for start in range(0, len(order), self.batch_size):
            indices = order[start : start + self.batch_size]
            pictures = [to_array(self.settings.transform(self.samples.image(index))) for index in indices]
            yield torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2), self.samples.labels[indices]


def test_a_backend_that_owns_its_order_is_verified_and_its_mixing_reported(varied_tree, monkeypatch):
    monkeypatch.setitem(
        BACKENDS, "buffered", Backend("buffered", BufferedLoader, ("files",), owns_order=True)
    )
    verdict = benchlib.verify(varied_tree, backend="buffered", image_size=32, batch_size=16, samples=70)
    assert (verdict.problems, verdict.samples_compared) == ((), 70)
    assert 0.3 < verdict.shuffle_quality < 0.7


@dataclass(frozen=True)
class Invert(Step):
    def in_torchvision(self, transforms):
        return transforms.RandomInvert(1)


class InvertingRecipe(Recipe):
    def steps(self, training=True):
        return (*super().steps(training), Invert())


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_new_step_is_run_or_named_and_never_dropped(tree, backend):
    require_backend(backend)
    options = {"backend": backend, "dtype": "uint8", "workers": 0, "seed": 0}
    if BACKENDS[backend].first_unsupported is None:
        plain, inverted = (
            all_images(benchlib.load(tree, recipe=kind(size=16), **options))
            for kind in (Recipe, InvertingRecipe)
        )
        assert torch.equal(inverted, 255 - plain)
    else:
        with pytest.raises(Unavailable, match="cannot run the step Invert"):
            benchlib.load(tree, recipe=InvertingRecipe(size=16), **options)


def test_steps_out_of_turn_are_not_taken_for_the_usual_ones():
    first_unsupported, crop = BACKENDS["ffcv"].first_unsupported, SMALL.steps()[0]
    assert first_unsupported(Recipe.named("cifar10").steps()) is None
    assert first_unsupported((crop, Rotate(5), Flip(0.5))) == Flip(0.5)
    assert first_unsupported((crop, Flip(0.5), Flip(1))) == Flip(1)


def test_a_backend_is_declared_without_its_library():
    libraries = {"ffcv", "nvidia.dali", "numba", "llvmlite"}
    script = f"import sys, benchlib.loading.registry; print({libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


class Centres(Boxes):
    def delivered(self, target, size):
        boxes = super().delivered(target, size)["boxes"]
        return (boxes[:, :2] + boxes[:, 2:]) / 2


@pytest.mark.parametrize("backend", ["native", "pytorch"])
def test_a_kind_of_target_is_one_class_and_one_line(monkeypatch, backend):
    monkeypatch.setitem(ANNOTATED_KINDS, "centres", AnnotatedKind((OBJECTS,), f"{__name__}:Centres"))
    source = real_data("coco-50") / "annotations" / "instances_train2017.json"
    options = {"backend": backend, "recipe": "ssd", "seed": 0, "workers": 0, "batch_size": 4}
    (_, centres), (_, objects) = (
        next(iter(benchlib.load(source, target=kind, **options))) for kind in ("centres", "boxes")
    )
    assert len({len(one) for one in centres}) > 1
    for one, other in zip(centres, objects, strict=True):
        assert torch.allclose(one, box_convert(other["boxes"], "xyxy", "cxcywh")[:, :2])
