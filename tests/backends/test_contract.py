"""What every loader promises, for every backend."""

import gc
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torchvision import datasets, transforms

import benchlib
from benchlib import BenchlibError, Recipe
from tests.support import (
    CLASSES,
    COUNT,
    PEERS,
    SMALL,
    all_images,
    epoch_of,
    eventually,
    pixels_of,
    real_data,
    require_backend,
    samples_in,
)

CASES = {
    "pytorch-textbook": {"backend": "pytorch", "variant": "textbook"},
    "pytorch-fast": {"backend": "pytorch", "variant": "fast"},
    "hdf5": {"backend": "hdf5", "size": 32},
    "hdf5-chunk-aware": {"backend": "hdf5", "size": 32, "chunk": 8, "compression": "lzf", "layout": "nchw"},
    "hdf5-jpeg": {"backend": "hdf5", "size": None, "encoding": "jpeg"},
    "ffcv": {"backend": "ffcv", "encoding": "jpeg", "quality": 98},
    "dali-cpu": {"backend": "dali-cpu"},
    "dali-gpu": {"backend": "dali-gpu"},
    **{name: {"backend": name} for name in PEERS},
    "native": {"backend": "native"},
    "native-beton": {"backend": "native", "encoding": "jpeg", "quality": 98},
    "native-hdf5": {"backend": "native", "format": "hdf5", "size": 32},
    "native-hdf5-jpeg": {"backend": "native", "format": "hdf5", "size": None, "encoding": "jpeg"},
    "native-tar": {"backend": "native", "format": "tar"},
    "native-parquet": {"backend": "native", "format": "parquet"},
    "native-chunk-aware": {
        "backend": "native",
        "size": 32,
        "chunk": 8,
        "compression": "lzf",
        "layout": "nchw",
    },
}
EVERY_SAMPLE = list(range(COUNT))


# Each library once. What does not depend on how the data is stored is tested on these alone.
LIBRARIES = ["pytorch-textbook", "pytorch-fast", "hdf5", "ffcv", "dali-cpu", "dali-gpu", *PEERS, "native"]


@pytest.fixture(scope="module")
def case(request):
    require_backend(CASES[request.param]["backend"])
    return CASES[request.param]


def pytest_generate_tests(metafunc):
    names = getattr(metafunc.function, "cases", CASES)
    grouped = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]
    metafunc.parametrize("case", grouped, indirect=True, scope="module")


def only_for(*names):
    """Runs a test on those cases alone."""

    def limit(test):
        test.cases = names
        return test

    return limit


def shuffles_truly(case):
    return (
        "chunk" not in case
        and case.get("format") != "parquet"
        and case["backend"] not in ("webdataset", "litdata")
    )


def true_shuffle(seed):
    return np.random.default_rng([seed, 0]).permutation(COUNT).tolist()


def load(source, case, **options):
    return benchlib.load(
        source, **{"recipe": SMALL, "batch_size": 4, "workers": 2, "seed": 0, **case, **options}
    )


@pytest.fixture(scope="module")
def shared_loader(tree, case):
    with load(tree, case) as loader:
        yield loader


@pytest.fixture
def loader(shared_loader):
    shared_loader.set_epoch(0)
    return shared_loader


def test_batches_are_tensors_and_the_last_is_short(loader):
    batches = list(loader)
    if any("short batch" in caveat for caveat in loader.caveats):
        batches.sort(key=lambda batch: -len(batch[1]))
    assert len(loader) == len(batches) == 6
    assert [tuple(images.shape) for images, _ in batches] == [(4, 3, 16, 16)] * 5 + [(3, 3, 16, 16)]
    assert [tuple(labels.shape) for _, labels in batches] == [(4,)] * 5 + [(3,)]
    assert {(images.dtype, labels.dtype) for images, labels in batches} == {(torch.float32, torch.int64)}
    assert loader.classes == CLASSES


def test_each_epoch_has_every_sample_once_in_a_new_order(loader):
    first, second = epoch_of(loader), epoch_of(loader)
    assert sorted(first) == sorted(second) == EVERY_SAMPLE
    assert EVERY_SAMPLE != first != second


def test_all_true_shuffles_share_one_order(loader, case):
    assert (epoch_of(loader) == true_shuffle(seed=0)) == shuffles_truly(case)


def test_set_epoch_replays_order_and_augmentation(loader):
    first, second = all_images(loader), all_images(loader)
    loader.set_epoch(1)
    assert torch.equal(all_images(loader), second)
    loader.set_epoch(0)
    assert torch.equal(all_images(loader), first)


def test_a_break_is_followed_by_a_whole_new_epoch(loader):
    loader.set_epoch(3)
    expected = all_images(loader)
    loader.set_epoch(0)
    for _ in range(3):
        for _ in loader:
            break
    assert torch.equal(all_images(loader), expected)


@only_for("native")  # the base class sees to it
def test_a_superseded_iterator_raises_rather_than_ending_early(loader):
    old = iter(loader)
    next(old)
    assert sorted(epoch_of(loader)) == EVERY_SAMPLE
    with pytest.raises(BenchlibError, match="later iter"):
        next(old)


def test_kept_batches_never_change(loader):
    kept = [(batch, [tensor.clone() for tensor in batch]) for _ in range(3) for batch in loader]
    assert all(torch.equal(a, b) for batch, copies in kept for a, b in zip(batch, copies, strict=True))


@only_for("pytorch-textbook", "pytorch-fast", "ffcv", "dali-cpu", "dali-gpu", "spdl", "webdataset", "native")
def test_augmentation_is_drawn_per_image_and_as_torchvision_draws_it(loader):
    pixels = torch.cat([pixels_of(all_images(loader)) for _ in range(20)])
    # The ramps in green and blue show how much of the width and height each crop covers.
    width = (pixels[:, 1, :, -1] - pixels[:, 1, :, 0]).mean(1) / 175
    height = (pixels[:, 2, -1] - pixels[:, 2, 0]).mean(1) / 175
    mirrored = (width < 0).view(20, COUNT)
    assert 0.42 < mirrored.float().mean() < 0.58
    assert (mirrored[:, :20].reshape(-1, 4).sum(1) % 4 != 0).float().mean() > 0.7  # mixed within batches
    area = width.abs() * height
    assert 0.02 < area.min() < 0.12
    assert area.max() > 0.65
    assert 0.28 < area.mean() < 0.5


@only_for(*LIBRARIES)
def test_loading_leaves_the_callers_random_streams_alone(loader):
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    epoch_of(loader)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert (np.random.get_state()[1] == numpy_state).all()


@only_for(*LIBRARIES, "hdf5-chunk-aware", "native-chunk-aware")
def test_another_seed_no_workers_drop_last_and_reused_buffers(tree, case):
    options = {"seed": 5, "workers": 0, "drop_last": True, "copy": False, "dtype": "float16"}
    with load(tree, case, **options) as loader:
        assert len(loader) == 5
        seen = epoch_of(loader)
        assert len(seen) == len(set(seen)) == 20
        assert (seen == true_shuffle(seed=5)[:20]) == shuffles_truly(case)
        assert next(iter(loader))[0].dtype == torch.float16


def test_evaluation_is_in_order_unaugmented_and_works_for_a_batch_of_one(tree, case):
    with load(
        tree, case, split="all", batch_size=11, workers=1, dtype="bfloat16", channels_last=False
    ) as loader:
        *_, (images, labels) = batches = list(loader)
        assert (images.shape, labels.shape, images.dtype) == ((1, 3, 16, 16), (1,), torch.bfloat16)
        assert batches[0][0].is_contiguous()
        assert epoch_of(loader) == EVERY_SAMPLE
        assert torch.equal(all_images(loader), all_images(loader))


@only_for(*LIBRARIES[1:])
def test_recipe_none_gives_the_stored_pixels(even_tree, tmp_path, case):
    # An HDF5 source, so that every other backend also shows that it converts without loss.
    source = benchlib.convert(even_tree, tmp_path / "even.h5", size=None)
    stored = torch.stack([image for image, _ in datasets.ImageFolder(even_tree, transforms.PILToTensor())])
    options = {"recipe": "none", "dtype": "uint8", "shuffle": False, "channels_last": True, "batch_size": 64}
    with benchlib.load(source, backend=case["backend"], workers=0, **options) as loader:
        ((images, _),) = loader
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(images.cpu(), stored)


def test_evaluation_pixels_are_close_to_torchvisions_on_real_photos(tmp_path, case):
    for folder in sorted(real_data("imagenet-300").iterdir())[::20]:
        (tmp_path / folder.name).symlink_to(folder)
    recipe = Recipe()
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()]
    expected = torch.stack([image for image, _ in datasets.ImageFolder(tmp_path, transforms.Compose(steps))])
    options = {"size": 256} if case.get("size") else {}
    with load(tmp_path, case, split="all", recipe=recipe, workers=0, **options) as loader:
        error = (pixels_of(all_images(loader), recipe) - expected).abs().mean()
    native = 5 if "quality" in case else 0.3  # that beton holds fewer pixels than the recipe keeps
    assert error < {"native": native, "ffcv": 9, "dali-cpu": 0.3, "dali-gpu": 2}.get(case["backend"], 0.001)


@pytest.mark.parametrize("content", ["truncated", "empty", "text"])
def test_a_bad_file_is_named_and_can_be_skipped(tree, tmp_path, case, content):
    source = shutil.copytree(tree, tmp_path / "tree")
    bad = source / CLASSES[0] / "05.jpg"
    bad.write_bytes({"truncated": bad.read_bytes()[:-200], "empty": b"", "text": b"not an image"}[content])
    workers = int(content == "truncated")  # one error shows that they come out of a worker
    with pytest.raises(BenchlibError, match=r"05\.jpg"), load(source, case, workers=workers) as loader:
        list(loader)
    if content == "truncated":
        with pytest.warns(UserWarning, match=r"05\.jpg"):
            loader = load(source, case, on_error="skip", workers=0)
        with loader:
            assert loader.skipped == [str(bad)]
            assert sorted(epoch_of(loader)) == [sample for sample in EVERY_SAMPLE if sample != 5]


def test_data_that_goes_bad_under_a_loader_is_an_error_in_the_caller(tree, tmp_path, case):
    source = shutil.copytree(tree, tmp_path / "tree")
    with load(source, case, workers=1) as loader:
        stored = Path(next(loader.samples.files()))
        if loader.samples.format == "files":
            (source / CLASSES[0] / "05.jpg").unlink()
        elif stored.suffix != ".beton":
            os.truncate(stored, 1000)
        else:
            with stored.open("r+b") as file:
                file.seek(int(loader.samples.images["offset"][5]))
                file.write(bytes(100))
        for _ in range(2):
            with pytest.raises(BenchlibError, match=r"05\.jpg|\.beton|\.h5|\.tar|\.parquet|\.bin"):
                list(loader)


def test_close_leaves_no_thread_process_or_file(tree, case, loader):
    epoch_of(loader)  # starts the thread pools that libraries keep for the whole process

    def held():
        me = psutil.Process()
        files = Path("/proc/self/maps").read_text().count(".beton") + len(me.open_files())
        return me.num_threads(), threading.active_count(), len(me.children()), files

    gc.collect()
    before, threads = held(), torch.get_num_threads()
    other = load(tree, case, seed=1)
    unfinished = iter(other)
    images, _ = next(unfinished)
    samples = samples_in(images)
    assert any(now > then for now, then in zip(held(), before, strict=True))
    other.close()
    other.close()
    assert eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), 5), (
        held(),
        before,
    )
    assert torch.get_num_threads() == threads
    assert samples_in(images) == samples
    with pytest.raises(BenchlibError, match="closed"):
        iter(other)
