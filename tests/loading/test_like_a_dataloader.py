"""Given a Dataset and a DataLoader's arguments, `load` gives what that DataLoader gives."""

import gc
import json
import os
import random
import threading
from functools import partial
from itertools import islice
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import benchlib
from benchlib import BenchlibError
from tests.regression.test_split import write
from tests.support import COUNT, SMALL, all_images, epoch_of, eventually, in_fresh_process, samples_in

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the internet for its latest version
CROP = v1.CenterCrop(16)


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        torch.testing.assert_close(got, wanted, check_stride=True)
    elif isinstance(wanted, dict):
        assert_same(list(got.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple):
        for one, other in zip(got, wanted, strict=True):
            assert_same(one, other)
    else:
        assert got == wanted


def assert_like_a_dataloader(dataset, backend="auto", **options):
    with benchlib.load(dataset, backend=backend, **options) as loader:
        theirs = data.DataLoader(dataset, **options)
        assert (len(loader), loader.batch_size) == (len(theirs), theirs.batch_size)
        assert_same(list(loader), list(theirs))


class Numbers(data.Dataset):
    def __init__(self, count=400):
        self.count, self.offset = count, 0

    def __len__(self):
        return self.count

    def __getitem__(self, key):
        return np.array(key) + self.offset

    def set_epoch(self, epoch):
        self.offset = 1000 * epoch


def numbers_in(batches):
    return [number for batch in batches for number in batch.tolist()]


@pytest.mark.parametrize("backend", ["native", "pytorch", "hdf5"])
@pytest.mark.parametrize(
    "ending",
    [
        [v1.PILToTensor()],
        [v1.PILToTensor(), lambda image: image // 2],
        [np.array],
        [lambda picture: np.array(picture.convert("L")) / 255],
        [v1.ToTensor(), lambda image: image.double()],
        [v1.ToTensor(), torch.flatten],
        [v1.ToTensor(), lambda image: {"pixel_values": image, "kind": "photo"}],
        [v1.ToTensor(), lambda image: (image, image.flip(2))],
        [v1.ToTensor(), v1.Normalize(0.5, 0.5)],
        [v1.ToTensor(), v1.Normalize(torch.tensor([0.1, 0.2, 0.3]), np.float32(0.5))],
    ],
)
def test_a_batch_has_the_type_layout_and_values_that_the_transform_gives(tree, backend, ending):
    folder = ImageFolder(tree, v1.Compose([CROP, *ending]), lambda label: (label, str(label)))
    assert_like_a_dataloader(folder, backend, batch_size=9, shuffle=False, num_workers=0)


def test_a_dtype_still_normalises_what_ends_in_8_bits(tree):
    for ending in (v1.PILToTensor(), np.array):
        folder = ImageFolder(tree, v1.Compose([CROP, ending]))
        loader = benchlib.load(folder, shuffle=False, dtype="float32", workers=0)
        assert samples_in(images := all_images(loader)) == list(range(COUNT))
        assert images.dtype == torch.float32


def test_an_image_folder_of_16_bit_files_gives_what_pillow_makes_of_them(tmp_path):
    (tmp_path / "a").mkdir()
    Image.fromarray(np.arange(400, dtype=np.uint16).reshape(20, 20)).save(tmp_path / "a" / "1.png")
    assert_like_a_dataloader(ImageFolder(tmp_path, v1.ToTensor()), batch_size=1, shuffle=False)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": [[3, 1], [0], [5, 5, 2]]},
        {"batch_sampler": data.BatchSampler(range(7), 3, drop_last=False), "num_workers": 1},
        {"batch_size": None, "shuffle": False},
        {"batch_size": 4, "sampler": [5, 2, 2], "in_order": True},
        {
            "batch_size": 4,
            "shuffle": False,
            "num_workers": 1,
            "multiprocessing_context": "fork",
            "timeout": 60,
        },
    ],
)
def test_a_dataloaders_arguments(tree, options):
    assert_like_a_dataloader(Numbers(9), **options)
    assert_like_a_dataloader(ImageFolder(tree, v1.Compose([CROP, v1.ToTensor()])), **options)


def test_a_sampler_may_give_any_key_that_the_dataset_takes():
    assert_like_a_dataloader(Numbers(), batch_size=2, sampler=[(1, 224), (7, 160), (-1, 96)])
    assert_like_a_dataloader(Numbers(), batch_size=None, sampler=[[1, 2], [3]])


def test_a_dataset_must_say_whether_to_shuffle(tree):
    for dataset in (Numbers(), ImageFolder(tree)):
        with pytest.raises(BenchlibError, match=r"shuffle=True.*shuffle=False"):
            benchlib.load(dataset)
    assert numbers_in(benchlib.load(Numbers(), split="val", workers=0)) == list(range(400))


def test_torchs_generator_decides_the_order_and_the_crops_unless_a_seed_is_given(tree, tmp_path):
    rows = write(tmp_path / "a.h5", X=np.arange(50.0), Y=np.arange(50.0))

    def epochs(manual_seed, **options):
        torch.manual_seed(manual_seed)
        loaders = [benchlib.load(tree, recipe=SMALL, shuffle=on, **options) for on in (True, False, False)]
        options.pop("generator", None)
        return [
            *map(all_images, loaders),
            all_images(benchlib.load_regression(rows, x="X", y="Y", **options)),
        ]

    first, again, other = epochs(1), epochs(1), epochs(2)
    assert all(map(torch.equal, first, again))
    assert not any(map(torch.equal, [*first, first[1]], [*other, first[2]]))
    assert all(map(torch.equal, epochs(1, seed=5), epochs(2, seed=5)))
    own = [epochs(manual_seed, generator=torch.Generator().manual_seed(3))[0] for manual_seed in (1, 2)]
    assert torch.equal(*own)


class Stateful(data.Sampler):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __len__(self):
        return 400

    def __iter__(self):
        return iter(self.rng.permutation(400).tolist())


@pytest.mark.parametrize(
    "choosing",
    [
        lambda: {"shuffle": True, "batch_size": 8},
        lambda: {"sampler": data.RandomSampler(range(400)), "batch_size": 8},
        lambda: {"sampler": data.RandomSampler(range(400), generator=torch.Generator()), "batch_size": 8},
        lambda: {"sampler": Stateful(), "batch_size": 8},
        lambda: {"batch_sampler": data.BatchSampler(Stateful(), 8, drop_last=False)},
    ],
)
def test_a_new_loader_resumes_with_the_samples_that_were_left(choosing):
    loader = benchlib.load(Numbers(), workers=0, **choosing())
    first_epoch, batches = numbers_in(loader), iter(loader)
    done, state = numbers_in(islice(batches, 13)), json.loads(json.dumps(loader.state_dict()))
    resumed = benchlib.load(Numbers(), workers=0, **choosing())
    resumed.load_state_dict(state)
    assert (rest := numbers_in(resumed)) == numbers_in(batches)
    assert sorted(done + rest) == list(range(400)) != first_epoch != done + rest


def test_a_seeded_sampler_gives_a_dataloaders_order_and_the_users_set_epoch_counts():
    orders = []
    for make in (data.DataLoader, benchlib.load):
        sampler = data.RandomSampler(range(400), generator=torch.Generator().manual_seed(0))
        loader = make(Numbers(), batch_size=64, sampler=sampler, num_workers=0)
        orders.append([numbers_in(loader), numbers_in(loader)])
        sampler = data.DistributedSampler(range(400), 2, 0)
        loader = make(Numbers(), batch_size=64, sampler=sampler, num_workers=0)
        orders[-1] += [sampler.set_epoch(epoch) or numbers_in(loader) for epoch in (7, 3)]
    assert orders[0] == orders[1]


class OverAFrame(data.Dataset):
    def __init__(self, frame):
        self.frame = frame

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        return index


def test_a_state_from_another_fold_of_the_same_size_is_refused(tree):
    folder = ImageFolder(tree, v1.Compose([CROP, v1.ToTensor()]))
    frame = pd.DataFrame({"image": [path for path, _ in folder.samples], "label": folder.targets})
    for fold_of in (
        partial(data.Subset, folder),
        partial(data.Subset, Numbers()),
        lambda rows: frame.iloc[rows],
        lambda rows: OverAFrame(frame.iloc[rows]),
    ):
        one, same, other = (benchlib.load(fold_of(rows), shuffle=True) for rows in ([0, 9], [0, 9], [1, 9]))
        same.load_state_dict(one.state_dict())
        with pytest.raises(BenchlibError, match="This state is from a loader with data="):
            other.load_state_dict(one.state_dict())


@pytest.mark.parametrize("backend", ["native", "pytorch"])
@pytest.mark.parametrize("persistent_workers", [None, True])
def test_changes_to_an_image_folder_take_effect_unless_workers_persist(tree, backend, persistent_workers):
    resize, shifts = v1.Resize((16, 16)), [0]
    folder = ImageFolder(tree, v1.Compose([resize, v1.ToTensor()]))
    options = {"shuffle": False, "batch_size": 64, "num_workers": 1, "persistent_workers": persistent_workers}
    theirs = data.DataLoader(folder, **options | {"persistent_workers": bool(persistent_workers)})
    changes = [
        lambda: None,
        lambda: setattr(resize, "size", (24, 24)),
        lambda: setattr(
            folder, "transform", v1.Compose([CROP, v1.ToTensor(), lambda image: image + shifts[0]])
        ),
        lambda: shifts.insert(0, 5),
        lambda: setattr(folder, "samples", folder.samples[: 23 if persistent_workers else 7]),
    ]
    with benchlib.load(folder, backend=backend, **options) as loader:
        for change in changes:
            change()
            torch.testing.assert_close(all_images(loader), all_images(theirs), atol=0.01, rtol=0)


@pytest.mark.parametrize(("persistent_workers", "offset"), [(None, 3000), (True, 0)])
def test_a_datasets_own_set_epoch_reaches_the_workers(persistent_workers, offset):
    dataset = Numbers(4)
    with benchlib.load(dataset, shuffle=False, workers=1, persistent_workers=persistent_workers) as loader:
        assert numbers_in(loader)[0] == 0
        dataset.set_epoch(3)
        assert numbers_in(loader)[0] == offset


def test_a_worker_init_fn_gets_the_dataset_and_a_new_seed_for_each_epoch():
    def start(worker):
        data.get_worker_info().dataset.offset = data.get_worker_info().seed

    with benchlib.load(Numbers(1), shuffle=False, workers=1, worker_init_fn=start) as loader:
        assert len({0, *numbers_in(loader), *numbers_in(loader)}) == 3


class Augmenting(data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 400

    def __getitem__(self, index):
        return self.transform(np.arange(4, dtype=np.uint8).reshape(2, 2, 1)), 0


@pytest.mark.parametrize("held", ["in a Dataset", "in a function", "as it is"])
def test_albumentations_draws_each_step_apart_and_an_epoch_replays(tmp_path, held):
    import albumentations

    pipeline = albumentations.Compose([albumentations.HorizontalFlip(), albumentations.VerticalFlip()])
    options = {"workers": 2, "batch_size": 200, "sampler": [0] * 400, "seed": 0}
    (tmp_path / "a").mkdir()
    Image.fromarray(np.arange(4, dtype=np.uint8).reshape(2, 2)).save(tmp_path / "a" / "1.png")

    def through_it(picture):
        return pipeline(image=np.array(picture))["image"]

    if held == "in a Dataset":
        loader = benchlib.load(Augmenting(through_it), **options)
    else:
        loader = benchlib.load(tmp_path, transform=pipeline if held == "as it is" else through_it, **options)
    corners = all_images(loader)[:, 0, 0, 0]
    assert corners.bincount(minlength=4).min() > 70
    assert not torch.equal(*corners.chunk(2))  # which the two workers made
    assert not torch.equal(all_images(loader)[:, 0, 0, 0], corners)
    loader.set_epoch(0)
    assert torch.equal(all_images(loader)[:, 0, 0, 0], corners)


def leftovers_after_dropping(tree, rows):
    gc.disable()
    own = v1.Compose([CROP, v1.ToTensor(), lambda image: image + random.random()])
    makers = {
        "dataset": partial(benchlib.load, Numbers(), shuffle=True),
        "sampler": partial(benchlib.load, Numbers(), sampler=Stateful()),
        "own code": partial(benchlib.load, tree, transform=own),
        "regression": partial(benchlib.load_regression, rows, x="X", y="Y", memory_mb=0),
        **{
            name: partial(benchlib.load, tree, backend=name)
            for name in ("native", "pytorch", "hdf5", "spdl", "dali-cpu")
        },
    }

    def running():
        ours = [thread for thread in threading.enumerate() if thread.name.startswith("benchlib")]
        return len(psutil.Process().children()) + len(ours)

    before, left = running(), []
    for name, make in makers.items():
        for batches in (1, 100):
            loader = make(workers=1, batch_size=4)
            list(islice(loader, batches))
            del loader
            left += [] if eventually(lambda most=before: running() <= most, 3) else [(name, batches)]
            before = running()
    return left


def test_a_loader_that_is_dropped_ends_its_workers(tree, tmp_path):
    rows = write(tmp_path / "a.h5", X=np.arange(50.0), Y=np.arange(50.0))
    assert in_fresh_process(leftovers_after_dropping, tree, rows) == []


def test_a_share_takes_the_place_of_the_process_groups(tree):
    def share(rank, manual_seed):
        torch.manual_seed(manual_seed)
        return benchlib.load(tree, recipe=SMALL, shard=(rank, 3))

    assert {sample for rank in range(3) for sample in epoch_of(share(rank, rank))} == set(range(COUNT))
    assert torch.equal(all_images(share(1, 0)), all_images(share(1, 0)))
    with pytest.raises(BenchlibError, match=r"shard\[0\]=3"):
        share(3, 0)


@pytest.mark.parametrize("kind", ["csv", "frame", "hdf5", "parquet"])
def test_columns_come_as_a_last_dict_with_their_samples(tree, tmp_path, kind):
    folder = ImageFolder(tree)
    frame = pd.DataFrame({"image": [path for path, _ in folder.samples], "label": folder.targets})
    frame = frame.assign(
        age=np.arange(COUNT) * 2, mass=np.arange(COUNT) / 4, code=[f"0{n}" for n in range(COUNT)]
    )
    names, source = ["code", "age", "mass", *["image"] * (kind in ("csv", "frame"))], tmp_path / f"a.{kind}"
    if kind == "csv":
        frame.to_csv(source, index=False)
    elif kind == "parquet":
        frame.assign(image=[Path(path).read_bytes() for path in frame["image"]]).to_parquet(source)
    elif kind == "hdf5":
        with h5py.File(benchlib.convert(tree, source, size=16, workers=0), "r+") as file:
            file.update({name: frame[name].tolist() for name in names})
    options = {
        "recipe": SMALL,
        "batch_size": 5,
        "val_fraction": 0.2,
        "with_index": True,
        "y": "labels" if kind == "hdf5" else "label",
    }
    for images, _, indices, columns in benchlib.load(
        frame if kind == "frame" else source, columns=names, **options
    ):
        assert samples_in(images) == indices.tolist()
        assert_same(columns, data.default_collate(frame.iloc[indices][names].to_dict("records")))
    with pytest.raises(BenchlibError, match="No column is called 'size'"):
        benchlib.load(frame if kind == "frame" else source, columns=["size"], **options)
