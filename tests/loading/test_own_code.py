"""Transforms that are partly the user's own code, and Datasets that wholly are."""

import os

import numpy as np
import pytest
import torch
from timm.data import create_transform
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

import benchlib
from benchlib import BenchlibError, Recipe
from benchlib.transforms.recipe import RECIPES
from tests.support import COUNT, SMALL, all_images, epoch_of, require_backend

FINISH = [v1.ToTensor(), v1.Normalize(SMALL.mean, SMALL.std)]
EVALUATE = [v1.Resize(20), v1.CenterCrop(16)]


class Upended(v1.RandomHorizontalFlip):
    def forward(self, image):
        return v1.functional.vflip(image)


class Shifted(datasets.ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + 1, label


@pytest.mark.parametrize("backend", ["native", "hdf5"])
@pytest.mark.parametrize(
    "parts",
    [
        [*EVALUATE, v1.Lambda(lambda picture: picture.rotate(90)), *FINISH],
        [*EVALUATE, Upended(), *FINISH],
        [*EVALUATE, *FINISH, lambda image: image * 2],
        [v1.Resize(20), v1.ToTensor(), lambda image: image[:, :9, :7]],
        [lambda picture: picture.resize((8, 9)), *FINISH],
        [v2.ToImage(), v2.Resize(20), v2.CenterCrop(16), v2.ToDtype(torch.float32, scale=True)],
    ],
)
def test_a_transform_gives_what_it_gives_in_a_dataloader(even_tree, backend, parts):
    folder, options = (
        datasets.ImageFolder(even_tree, v1.Compose(parts)),
        {"size": None} if backend == "hdf5" else {},
    )
    with benchlib.load(folder, backend=backend, shuffle=False, workers=1, **options) as loader:
        got, wanted = all_images(loader), all_images(DataLoader(folder, 64))
    assert got.shape == wanted.shape
    assert (got - wanted).abs().mean() < 0.01


def test_own_code_runs_in_workers_after_the_compiled_steps_and_follows_the_seed(tree):
    def stamp(image):
        image[1, 0, 0], image[2, 0, 0] = os.getpid(), np.random.random()
        return image

    transform = v1.Compose([v1.RandomResizedCrop(16), v1.RandomHorizontalFlip(), *FINISH, stamp])
    with benchlib.load(tree, transform=transform, workers=2, batch_size=4, persistent_workers=True) as loader:
        assert [line.rpartition(": ")[2] for line in loader.steps[:-1]] == ["compiled"] * 2 + [
            "your code"
        ] * 3
        assert sorted(epoch_of(loader)) == list(range(COUNT))
        images = all_images(loader)
        loader.set_epoch(1)
        assert torch.equal(all_images(loader), images)
    assert len(set(images[:, 1, 0, 0].tolist()) - {os.getpid()}) == 2
    assert len(images[:, 2, 0, 0].unique()) == COUNT


@pytest.mark.parametrize("backend", ["dali-cpu", "ffcv"])
@pytest.mark.parametrize(("step", "name"), [(Upended(), "Upended"), (v1.ColorJitter(hue=0.1), "ColorJitter")])
def test_a_backend_that_lacks_a_step_names_it(tree, backend, step, name):
    require_backend(backend)
    with pytest.raises(BenchlibError, match=f"cannot run the step {name}"):
        benchlib.load(tree, backend=backend, transform=v1.Compose([*EVALUATE, step, *FINISH]))


def test_a_run_skips_such_backends_and_ranks_only_like_with_like(varied_tree, tmp_path):
    require_backend("dali")
    one, other = (v1.Compose([*EVALUATE, lambda picture, a=a: picture.rotate(a), *FINISH]) for a in (90, 180))
    options = {"repeats": 1, "seconds": 0.05, "workers": 1, "encoding": [None], "results_dir": tmp_path}
    table = benchlib.run(varied_tree, backend=["native", "dali-cpu"], transform=[one, other], **options)
    assert table["status"].tolist() == ["ok", "ok", "skipped", "skipped"]
    assert table["rank"][:2].tolist() == [1, 1]
    assert "<lambda>" in table["reason"][2]


def test_a_recipe_from_a_transform_is_the_named_one_or_an_error_that_names_the_step():
    usual = [v1.RandomResizedCrop(224), v1.RandomHorizontalFlip(), *FINISH]
    assert Recipe.from_transform(v1.Compose(usual)) == Recipe()
    deit = create_transform(
        224, True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", re_prob=0.25, re_mode="pixel"
    )
    theirs, named = Recipe.from_transform(deit).steps(), Recipe.named("deit").steps()
    assert (theirs[:2], set(theirs[2].operations)) == (named[:2], set(named[2].operations))
    assert [*theirs[3].scale, *theirs[3].ratio] == pytest.approx([*named[3].scale, *named[3].ratio])
    with pytest.raises(BenchlibError, match="the step Upended"):
        Recipe.from_transform(v1.Compose([usual[0], Upended(), *FINISH]))


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_survives_a_results_file(name):
    import json

    assert Recipe(**json.loads(json.dumps(RECIPES[name].to_json()))) == RECIPES[name]


class Scenes(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"image": torch.full((3, 4, 4 + index % 2), index), "boxes": torch.rand(index % 3, 4)}


class Stream(IterableDataset):
    def __iter__(self):
        return ((torch.full((2,), number), number) for number in range(10))


def test_any_dataset_runs_as_it_is_with_its_collate_fn(tree):
    with benchlib.load(Scenes(), shuffle=True, batch_size=4, workers=2, collate_fn=list) as loader:
        items = [item for batch in loader for item in batch]
        assert sorted(int(item["image"].max()) for item in items) == list(range(10))
        assert (loader.backend, loader.steps[0]) == ("native", "Scenes: your code")
    with benchlib.load(
        Shifted(tree, v1.Compose([*EVALUATE, v1.ToTensor()])), shuffle=True, workers=0
    ) as loader:
        assert all_images(loader).min() > 1
    with pytest.raises(BenchlibError, match="cannot run a Scenes"):
        benchlib.load(Scenes(), shuffle=True, backend="hdf5")
    with pytest.raises(BenchlibError, match="image_size= has no effect"):
        benchlib.load(Scenes(), shuffle=True, image_size=8)


def test_native_hands_an_image_folders_samples_to_a_collate_fn(tree):
    folder = datasets.ImageFolder(tree, v1.Compose([*EVALUATE, *FINISH]))
    with benchlib.load(folder, backend="native", collate_fn=list, shuffle=False) as loader:
        (batch,) = loader
    assert [label for _, label in batch] == folder.targets
    assert (batch[5][0] - folder[5][0]).abs().mean() < 0.01


def test_a_stream_resumes():
    with benchlib.load(Stream(), batch_size=4, workers=0) as loader:
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        assert [labels.tolist() for _, labels in loader] == [[4, 5, 6, 7], [8, 9]]


def test_a_stream_that_does_not_share_itself_among_workers_comes_once_by_default():
    with benchlib.load(Stream(), batch_size=4) as loader:
        assert [label for _, labels in loader for label in labels.tolist()] == list(range(10))
