"""What a training loop asks of a loader beyond batches, on every backend."""

import json
import pickle
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, WeightedRandomSampler
from torchvision import datasets, transforms

import benchlib
from benchlib import BenchlibError, Recipe
from tests.backends.test_contract import CASES, load
from tests.support import COUNT, SMALL, all_images, epoch_of, label_of, require_backend, samples_in

pytestmark = pytest.mark.filterwarnings("ignore:.*each image costs a whole chunk")
LOADERS = {
    **{
        name: CASES[name]
        for name in ("pytorch-fast", "hdf5", "hdf5-chunk-aware", "ffcv", "dali-cpu", "native")
    },
    **{name: CASES[name] for name in ("native-chunk-aware", "native-tar", "native-parquet")},
    "native-preshuffled": {"backend": "native", "format": "hdf5", "size": 32, "preshuffle": True},
}


@pytest.fixture(scope="module", params=[pytest.param(n, marks=pytest.mark.xdist_group(n)) for n in LOADERS])
def case(request):
    require_backend(LOADERS[request.param]["backend"])
    return {**LOADERS[request.param], "workers": 1}


def test_a_subset_with_its_indices_and_names(tree, case):
    chosen = [20, 3, 4, 11, 12, 0, 22]
    with load(tree, case, subset=chosen, with_index=True) as loader:
        assert (len(loader), len(loader.dataset), len(loader.sampler), len(loader.names)) == (2, 7, 7, COUNT)
        promised, seen = [sorted(chosen)[place] for place in loader.sampler], []
        for images, labels, indices in loader:
            assert samples_in(images) == indices.tolist()
            assert labels.tolist() == [label_of(index) for index in indices.tolist()]
            seen += indices.tolist()
        assert (seen, sorted(seen)) == (promised, sorted(chosen))
        assert [Path(loader.names[index]).stem for index in seen] == [f"{index:02}" for index in seen]


def test_balanced_sampling_draws_classes_equally_often_and_augments_repeats_apart(tree, case):
    mask = np.isin(np.arange(COUNT), [0, 8, 9, *range(16, 22)])
    with load(tree, case, subset=mask, sampling="balanced") as loader:
        seen, images = epoch_of(loader), all_images(loader)
        assert Counter(map(label_of, seen)) == {0: 3, 1: 3, 2: 3}
        assert mask[seen].all()
        assert len(images.unique(dim=0)) == 9


def test_a_state_resumes_in_mid_epoch_and_a_pickle_goes_on_with_the_next(tree, case):
    with load(tree, case) as loader:
        loader.set_epoch(2)
        batches = iter(loader)
        for _ in islice(batches, 2):
            state = json.loads(json.dumps(loader.state_dict()))
        rest = all_images(batches)
        with pickle.loads(pickle.dumps(loader)) as copy:
            following = all_images(loader)
            assert torch.equal(all_images(copy), following)
            copy.load_state_dict(state)
            assert torch.equal(all_images(copy), rest)
            assert torch.equal(all_images(copy), following)
            with pytest.raises(BenchlibError, match="seed=1"):
                copy.load_state_dict(state | {"seed": 1})

        assert (loader.batch_size, loader.num_workers, loader.drop_last) == (4, 1, False)
        image, label = loader.dataset[9]
        assert (samples_in(image[None]), label) == ([9], label_of(9))
        with pytest.warns(UserWarning, match="batch_size on a loader has no effect"):
            loader.batch_size = 8
        assert (loader.batch_size, len(loader)) == (4, 6)


def test_an_image_folder_keeps_its_samples_transforms_and_sampler(tree, case):
    parts = [
        transforms.RandomResizedCrop(16),
        transforms.ToTensor(),
        transforms.Normalize(SMALL.mean, SMALL.std),
    ]
    folder = datasets.ImageFolder(tree, transforms.Compose(parts), lambda label: label + 10)
    chosen, case = [21, 2, 2, 9, 15], {**case, "fit": "crop"} if case.get("size") else case
    with benchlib.load(dataset := Subset(folder, chosen), shuffle=False, with_index=True, **case) as loader:
        ((images, labels, indices),) = loader
        order = indices.argsort()
        assert (samples_in(images[order]), indices[order].tolist()) == (chosen, [0, 1, 2, 3, 4])
        assert labels[order].tolist() == [10 + label_of(sample) for sample in chosen]
        assert images.view(5, -1).shape == (5, 3 * 16 * 16)  # as ToTensor lays it out
        assert loader.dataset is dataset
    sampler = WeightedRandomSampler([sample in (3, 17) for sample in range(COUNT)], 30)
    with benchlib.load(folder, sampler=sampler, **case) as loader:
        seen = samples_in(all_images(loader))
        assert (len(seen), set(seen)) == (30, {3, 17})


@pytest.mark.parametrize("mixing", [{"mixup": 1}, {"cutmix": 1}])
def test_mixed_labels_are_the_shares_of_the_pixels(tree, case, mixing):
    with load(tree, case, recipe=Recipe(size=16, **mixing), dtype="uint8", with_index=True) as loader:
        shares = []
        for images, labels, indices in loader:
            assert (labels.dtype, labels.shape) == (torch.float32, (len(images), 3))
            own, other = indices.float(), indices.roll(1).float()
            kept = (((images[:, 0].float().mean((1, 2)) - 15) / 10 - other) / (own - other))[:, None]
            one_hot = torch.eye(3)[[label_of(index) for index in indices.tolist()]]
            assert (kept * one_hot + (1 - kept) * one_hot.roll(1, 0) - labels).abs().max() < 0.12
            shares.append(labels.max(1).values.min())
        assert min(shares) < 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subset": [1, 23]}, "index 23"),
        ({"subset": [1, 1]}, "twice"),
        ({"subset": []}, "no samples"),
        ({"subset": [True, False]}, "2 booleans"),
        ({"subset": [0.5]}, "not valid"),
        ({"sampling": "histogram"}, "Use sampling='balanced'"),
        ({"sampling": "balanced", "split": "all"}, "needs shuffle=True"),
        ({"bins": 3}, "no effect"),
        ({"sampler": [0], "shuffle": True}, "Leave out shuffle"),
        ({"workers": 1, "num_workers": 2}, "mean the same"),
    ],
)
def test_a_selection_that_makes_no_sense_is_refused(tree, options, message):
    with pytest.raises(BenchlibError, match=message):
        benchlib.load(tree, backend="native", **options)
