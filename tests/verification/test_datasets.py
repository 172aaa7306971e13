import pytest
import torch
from torch.utils.data import DataLoader

import benchlib
from benchlib.compiled import torchvision_parts
from tests.compiled.comparing import EVALUATE, FINISH, TRAIN, Each, rgb
from tests.support import real_data


def dataset(transform):
    paths = sorted(real_data("imagenet-300").glob("*/*.JPEG"))

    def make(path):
        image = transform(rgb(path))
        return {"image": image, "name": path.name, "noise": torch.rand(()), "is_tensor": image.ndim == 3}

    return Each(paths, make)


def verdict(transform, workers=1):
    samples = 60 if transform is TRAIN else 16  # random crops can be told apart only on average
    return benchlib.verify(dataset(transform), samples=samples, workers=workers)


def test_a_dataset_is_compared_with_itself():
    evaluation, training = verdict(EVALUATE, 2), verdict(TRAIN, 2)
    assert evaluation, evaluation.problems
    assert evaluation.samples_compared == 16
    assert 0 < evaluation.pixel_error < evaluation.pixel_error_worst < 1.5
    assert training, training.problems
    assert training.training_checked


FAULTS = {
    "colours swapped": lambda image: image.flip(0),
    "brighter": lambda image: image + 0.5,
    "another dtype": lambda image: image.double(),
    "another shape": lambda image: image[:, 1:],
}


@pytest.mark.parametrize("transform", [EVALUATE, TRAIN], ids=["evaluation", "training"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_compiled_steps_is_found(monkeypatch, fault, transform):
    run = torchvision_parts._run_stretch
    monkeypatch.setattr(torchvision_parts, "_run_stretch", lambda *given: FAULTS[fault](run(*given)))
    found = verdict(transform)
    assert not found
    assert found.problems[0].startswith("batch[0][image]")


def test_missing_augmentation_is_found(monkeypatch):
    def always_whole(stretch, image, context):
        return FINISH[1](FINISH[0](image.resize((112, 112))))

    monkeypatch.setattr(torchvision_parts, "_run_stretch", always_whole)
    assert verdict(TRAIN).problems == ("batch[0][image] is not augmented as the Dataset does it",)


def test_recommend_offers_native_for_a_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr("benchlib.advice.own_loader.SETTINGS", ())
    monkeypatch.setattr("benchlib.advice.recommend._FINAL_ROUNDS", 2)
    monkeypatch.setattr("benchlib.advice.recommend._SECONDS", 0.02)
    own = DataLoader(dataset(TRAIN), 4, shuffle=True, num_workers=2, persistent_workers=True)
    advice = benchlib.recommend(own, budget_s=15, results_dir=tmp_path, progress=False)
    (native,) = advice.table[advice.table["backend"] == "native"].itertuples()
    assert native.status == "ok"
    assert native.speedup > 0
