import shutil

import pytest

import benchlib
from tests.support import real_data, require_backend


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("drops-last", "1 batch early"),
        ("pads-last", "a batch has images (16,"),
        ("repeats-within-class", "1 of 130 samples are missing"),
        ("labels-shifted", "labels are not those of the source"),
        ("labels-rolled", "another sample's label"),
        ("training-labels-rolled", "do not belong to their labels"),
        ("int32-labels", "torch.int32"),
        ("unshuffled", "barely shuffled"),
        ("small-buffer", "barely shuffled"),
        ("same-every-epoch", "same order"),
        ("no-augmentation", "not augmented"),
        ("reuses-buffer", "changed after it was delivered"),
        ("mirrored", "mirrored"),
        ("transposed", "height and width swapped"),
        ("bgr", "channels reversed"),
        ("black", "resemble no sample"),
        ("brighter", "normalisation is wrong"),
        ("cropped", "(16, 3, 32, 31)"),
        ("nan", "NaN"),
    ],
)
def test_each_fault_is_found_and_named(varied_tree, broken, fault, finding):
    verdict = benchlib.verify(varied_tree, fault=fault, **broken)
    assert not verdict
    assert finding in verdict.problems[0]


def test_evaluation_must_be_in_order(varied_tree, broken):
    assert (
        "out of order"
        in benchlib.verify(varied_tree, fault="always-shuffled", split="all", **broken).problems[0]
    )


def test_a_sound_loader_passes_with_no_pixel_error(varied_tree, broken):
    verdict = benchlib.verify(varied_tree, fault="none", **broken)
    assert verdict.ok
    assert (verdict.samples_compared, verdict.whole_epoch_counted, verdict.pixel_error) == (130, True, 0)
    assert verdict.shuffle_quality == pytest.approx(1, abs=0.15)


def test_a_resampling_difference_is_reported_and_is_no_failure(varied_tree, broken):
    verdict = benchlib.verify(varied_tree, fault="blurred", **broken)
    assert verdict.ok
    assert 0.2 < verdict.pixel_error <= verdict.pixel_error_worst


@pytest.mark.parametrize(
    "options",
    [
        {"size": 40, "fit": "stretch", "preshuffle": True},
        {"recipe": "none", "channels": 1, "dtype": "uint8"},
        {"split": "all", "encoding": "jpeg", "quality": 50, "size": 40, "dtype": "bfloat16"},
        {"size": 40, "batch_size": 1, "drop_last": True},
    ],
)
def test_what_a_conversion_was_asked_to_do_is_no_failure(varied_tree, options):
    size = {} if "recipe" in options else {"image_size": 32}
    assert (
        benchlib.verify(varied_tree, backend="hdf5", workers=0, samples=70, **size, **options).problems == ()
    )


def test_copies_of_one_picture_are_not_taken_for_repeats(varied_tree, tmp_path):
    for label, photo in enumerate(sorted(varied_tree.glob("*/*"))[:2]):
        (tmp_path / str(label)).mkdir()
        for copy in range(50):
            shutil.copy(photo, tmp_path / str(label) / f"{copy}.jpg")
    assert benchlib.verify(tmp_path, backend="pytorch", image_size=32, workers=0).problems == ()


@pytest.mark.parametrize(
    ("backend", "data"),
    [("ffcv", "fashion-mnist"), ("dali-cpu", "imagenet-300"), ("hdf5", "hdf5/train_catvnoncat.h5")],
)
def test_real_backends_pass_on_real_data(backend, data):
    require_backend(backend)
    assert benchlib.verify(real_data(data), backend=backend, workers=1, samples=70).problems == ()
