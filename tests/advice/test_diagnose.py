"""Feeding a step, the stages, and `recommend`. Loaders here are slowed by sleeping, so no speed is judged."""

import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import benchlib
from benchlib import BenchlibError
from benchlib.advice.stages import stages_of
from benchlib.bench import training_steps
from benchlib.bench.clock import time_batches
from benchlib.bench.resources import Resources


def plainly(samples, settings, batches, epoch, sleep_s=0.0):
    for indices in batches:
        time.sleep(sleep_s)
        pictures = [np.asarray(settings.transform(samples.image(index))) for index in indices]
        yield np.moveaxis(np.stack(pictures), 3, 1), samples.labels[indices]


def test_the_clock_tells_waiting_from_the_step():
    clock = [0.0]

    def spend(seconds):
        clock[0] += seconds
        return torch.zeros(4)

    class Slow:
        def __iter__(self):
            return (spend(0.03) for _ in range(50))

    timing = time_batches(
        Slow(), Resources(), seconds=1, ahead=0, cycle=1, step=lambda _: spend(0.01), now=lambda: clock[0]
    )
    assert (timing.step_s / timing.elapsed_s, set(timing.waits_s)) == (pytest.approx(0.25), {0.03})


@pytest.mark.parametrize(("given", "slept"), [("MLPerf-H100", 0.056), ("mlperf-a100", 0.10875), (0.3, 0.3)])
def test_emulated_steps_sleep_for_their_batch(monkeypatch, given, slept):
    sleeps, step = [], training_steps.training_step(given)
    monkeypatch.setattr(training_steps.time, "sleep", sleeps.append)
    step((torch.zeros(100, 3), torch.zeros(100)))
    assert (sleeps, step.emulated) == ([pytest.approx(slept)], True)


def test_a_torchvision_model_is_trained():
    step = training_steps.training_step("squeezenet1_1")
    step((torch.rand(2, 1, 32, 32), None))
    assert not step.emulated
    assert all(parameter.grad is not None for parameter in step.work._model.parameters())
    with pytest.raises(BenchlibError, match="Did you mean 'resnet50'"):
        training_steps.training_step("resnet-50")


def test_a_users_dataloader_is_diagnosed(even_tree):
    def slowly(picture):
        time.sleep(0.004)
        return transforms.functional.to_tensor(picture)

    own = DataLoader(datasets.ImageFolder(even_tree, slowly), batch_size=8)
    found = benchlib.diagnose(own, step=lambda batch: time.sleep(0.002), repeats=1, seconds=0.1)
    (row,) = found.table.iloc
    assert row["stall_ms"] > 28
    assert row["most_gain"] == pytest.approx(1 / row["utilisation"])
    assert list(found.stages) == ["read", "decode", "augment", "collate", "transfer"]
    assert found.stages["augment"].item() > 4
    assert found.is_bottleneck
    assert (found.emulated, f"{row['utilisation']:.0%}" in str(found)) == (False, True)
    for plot, value in (
        (found.plot_utilisation, row["utilisation"]),
        (found.plot_cores, row["projected_cores"]),
    ):
        assert [bar.get_width() for bar in plot().patches] == [value]
    assert [bar.get_width() for bar in found.plot_stages().patches[1:]] == pytest.approx(
        found.stages.iloc[0].tolist()
    )
    assert found.plot_bandwidth().lines[0].get_ydata()[-1] == row["images_per_s"]
    assert not found.plot_break_even().patches  # nothing was converted


@pytest.mark.parametrize(
    ("backend", "names"),
    [
        ("native", ["read", "decode", "augment"]),
        ("hdf5", ["read", "decode", "augment", "collate", "transfer"]),
    ],
)
def test_the_stages_of_our_backends(tree, backend, names):
    with benchlib.load(tree, backend=backend, image_size=16) as loader:
        assert list(stages_of(loader)) == names


def test_a_users_backend_is_verified_like_any_other(varied_tree, register):
    def mirrored(*arguments):
        return ((images[..., ::-1].copy(), labels) for images, labels in plainly(*arguments))

    for batches, problems in ((plainly, ()), (mirrored, ("the images are mirrored",))):
        register("mine", batches)
        assert benchlib.verify(varied_tree, backend="mine", image_size=32).problems == problems
    for name, options, message in (
        ("ffcv", [], "benchlib's own"),
        ("a b", [], "a word"),
        ("x", ["seed"], "Rename"),
    ):
        with pytest.raises(BenchlibError, match=message):
            register(name, plainly, options=options)


def test_recommend_converts_only_a_sample_and_hands_over_the_whole(
    varied_tree, tmp_path, register, monkeypatch
):
    register("slow", plainly, options=["sleep_s"])
    register("quick", plainly, reads="hdf5")
    memory = psutil.virtual_memory()
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory._replace(available=1000))
    monkeypatch.setattr("benchlib.advice.recommend._FINAL_ROUNDS", 2)
    monkeypatch.setattr("benchlib.advice.recommend._SECONDS", 0.05)
    options = {"backend": ["slow", "quick"], "sleep_s": 0.12, "size": 16, "image_size": 16, "batch_size": 8}
    with pytest.warns(UserWarning, match="the whole set .* will not"):
        found = benchlib.recommend(
            varied_tree, step_s=0.08, sample=16, budget_s=100, results_dir=tmp_path, **options
        )
    pick = found.table.iloc[0]
    assert (pick["backend"], pick["workers"], pick["fed"], pick["repeats"]) == ("quick", 1, True, 3)
    assert pick["extra_disk_gb"] == pytest.approx(pick["disk_bytes"] * 130 / 16 / 1e9)
    assert 16 in benchlib.list_cache()["samples"].tolist()
    assert f"{pick['images_per_s']:,.0f}" in found.why
    pasted = {"benchlib": benchlib}
    exec(found.code, pasted)
    assert len(pasted["loader"]) == len(found.load()) == 17


def test_on_a_short_budget_the_likely_winner_is_tried_and_not_the_baseline(varied_tree, tmp_path):
    with pytest.warns(UserWarning, match="budget_s"):
        found = benchlib.recommend(varied_tree, budget_s=0.01, image_size=16, results_dir=tmp_path)
    assert found.table.iloc[0][["backend", "original_pixels"]].tolist() == ["native", True]
