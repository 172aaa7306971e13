"""`Diagnosis.project`, on costs that are given, so that each figure can be worked out by hand."""

from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import benchlib
from benchlib import BenchlibError
from benchlib.advice.projection import Machine, Projection

# 4 ms and 100 kB an image, a million images, and a step that takes 1,000 images/s.
COSTS = {"case": "mine", "backend": "pytorch", "reads": "files", "cpu_s_per_image": 0.004}
COSTS |= {"bytes_per_image": 1e5, "reads_ahead": False, "original_pixels": True}


def projected(reads_ahead=False, **changes):
    machine = {"gpus": 8, "cores": 64, "memory_gb": None, "mb_per_s": None, "latency_ms": 0} | changes
    return Projection(pd.DataFrame([COSTS | {"reads_ahead": reads_ahead}]), 0, 1000, 1e6, Machine(**machine))


@pytest.mark.parametrize(
    ("machine", "rate", "limit"),
    [
        ({}, 8000, "the step"),
        ({"cores": 16}, 4000, "the cores"),
        ({"mb_per_s": 500}, 5000, "the bandwidth"),
        ({"mb_per_s": 500, "memory_gb": 256}, 8000, "the step"),
        ({"latency_ms": 28}, 2000, "the latency"),
        ({"latency_ms": 28, "reads_ahead": True}, 8000, "the step"),
        ({"latency_ms": 256, "reads_ahead": True}, 4000, "the latency"),
    ],
)
def test_the_scarcest_resource_is_the_limit(machine, rate, limit):
    row = projected(**machine).table.iloc[0]
    assert (row["images_per_s"], row["limit"], row["cores_per_gpu"]) == (pytest.approx(rate), limit, 4)
    assert row["images_per_s_low"] <= row["images_per_s"] <= row["images_per_s_high"]


def test_a_cache_that_is_too_small_misses_as_a_simulated_one():
    cache, misses, rng = OrderedDict(), [], np.random.default_rng(0)
    for _ in range(3):
        for sample in rng.permutation(10_000).tolist():
            misses.append(cache.pop(sample, None) is None)
            cache[sample] = True
            if len(cache) > 6000:
                cache.popitem(last=False)
    row = projected(mb_per_s=100, memory_gb=75).table.iloc[0]  # 80% of which holds 60% of the data
    assert row["images_per_s"] == pytest.approx(1000 / np.mean(misses[10_000:]), rel=0.02)
    assert (row["first_epoch_images_per_s"], row["fits_in_memory"]) == (1000, False)


def test_the_findings_name_the_limit_and_the_assumptions():
    text = repr(projected(cores=16, memory_gb=64, mb_per_s=2000))
    assert "4,000 images/s (2,800 to 4,600), and keep 8 GPUs 50% busy. The limit is the cores." in text
    assert "Its 100 GB do not fit in the page cache." in text
    assert "80% of the memory caches the data" in text


def test_a_diagnosis_projects_a_source_and_a_users_loader(tree):
    dataset = datasets.ImageFolder(
        tree, transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    )
    quick = {"step": 0.01, "repeats": 1, "seconds": 0.02}
    of_source = benchlib.diagnose(tree, backend="native", encoding=None, workers=1, batch_size=8, **quick)
    for found in (of_source, benchlib.diagnose(DataLoader(dataset, 8), budget_s=0.1, **quick)):
        projection = found.project(gpus=8, cores=64, memory_gb=1, mb_per_s=500, latency_ms=2)
        assert list(projection.table["case"]) == list(found.table["case"])
        assert projection.table["fits_in_memory"].all()
        assert not found.project(gpus=8, cores=64, memory_gb=1, samples=10**9).table["fits_in_memory"].any()
    with pytest.raises(BenchlibError, match="mb_per_s=-1"):
        found.project(gpus=8, cores=64, mb_per_s=-1)


def test_a_budget_without_remedies_is_refused():
    with pytest.raises(BenchlibError, match="budget_s is for"):
        benchlib.diagnose([torch.zeros(2)], budget_s=5)
