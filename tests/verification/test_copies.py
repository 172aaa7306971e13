"""What a copy loses, and what that costs a classifier."""

from importlib.util import find_spec

import pytest
import torch

import benchlib
from benchlib import BenchlibError
from benchlib.data.formats.source import open_source
from benchlib.loading.planning import make_plan
from tests.support import real_data, require


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for folder in sorted(real_data("imagenet-300").iterdir())[::20]:
        (root / folder.name).symlink_to(folder)
    return root


@pytest.mark.parametrize(
    "options",
    [{"backend": "ffcv"}, {"encoding": "jpeg"}, {"backend": "hdf5"}, {"encoding": "raw", "image_size": 300}],
)
def test_a_default_copy_is_never_enlarged_in_evaluation(photos, options):
    plan = make_plan(photos, options.pop("backend", "native"), options)
    source = plan.source()
    copy, least = plan.conversion(source).samples, plan.settings.recipe.short_side
    assert all(min(copy.image(i).size) >= min(least, *source.image(i).size) for i in range(len(source)))


def test_copies_that_are_asked_for_stay_as_they_were(photos, tmp_path):
    asked = [make_plan(photos, "native", options) for options in ({"size": 256}, {"fit": "long"})]
    copies = [plan.conversion(plan.source()).samples for plan in asked]
    for copy in (*copies, open_source(benchlib.convert(photos, tmp_path / "a.beton"))):
        assert max(max(copy.image(i).size) for i in range(len(copy))) == 256


@pytest.mark.parametrize(
    ("options", "loses"),
    [
        ({}, ()),
        ({"encoding": "raw"}, ()),  # these pictures are small already
        ({"encoding": "jpeg", "size": None}, ()),
        ({"encoding": "jpeg"}, ("JPEG detail",)),
        ({"size": 40}, ("resolution",)),
        ({"size": 44, "format": "hdf5"}, ("edges",)),
        ({"channels": 1, "recipe": "mnist", "size": None}, ("colour",)),
    ],
)
def test_a_verdict_says_what_a_copy_loses(varied_tree, options, loses):
    assert benchlib.verify(varied_tree, backend="native", split="all", samples=20, **options).loses == loses


def test_a_judge_gets_normalised_images_and_its_answers_are_compared(varied_tree):
    def brightest_place(images):
        assert (images.dtype, images.shape[1:], -3 < images.min() < 0) == (torch.float32, (3, 32, 32), True)
        return images.flatten(1)

    options = {"backend": "hdf5", "image_size": 32, "samples": 50, "workers": 0, "judge": brightest_place}
    assert benchlib.verify(varied_tree, size=None, encoding="jpeg", **options).agreement == 1
    assert 0 < benchlib.verify(varied_tree, size=20, **options).agreement < 1
    assert benchlib.verify(varied_tree, image_size=32).agreement is None
    with pytest.raises(BenchlibError, match=r"judge gave scores shaped \(16,\)"):
        benchlib.verify(varied_tree, size=20, **options | {"judge": lambda images: images.mean((1, 2, 3))})


def test_a_pretrained_model_sees_what_a_small_copy_costs(photos, tmp_path):
    require(find_spec("timm"), "timm is not installed")
    options = {"encoding": [None, "jpeg"], "size": 48, "workers": 1, "repeats": 1, "seconds": 0.01}
    table = benchlib.run(photos, backend="native", judge="resnet18.a1_in1k", results_dir=tmp_path, **options)
    original, small = table["agreement"]
    assert small < 0.6 < 0.9 < original
    with pytest.raises(BenchlibError, match="'no_such_model'"):
        benchlib.verify(photos, judge="no_such_model")
