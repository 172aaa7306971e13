"""Advice on a user's own Dataset and DataLoader. Their items take time by sleeping, so no speed is judged."""

import time

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    get_worker_info,
)
from torchvision import datasets, transforms

import benchlib
from benchlib import BenchlibError
from benchlib.advice.pasting import Paster
from benchlib.advice.remedies import SETTINGS, Native, Tuned
from benchlib.bench.measure import time_loader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Scenes(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        if get_worker_info() is None:  # so that workers win by more than any stall of the machine
            time.sleep(0.01)
        return torch.zeros(3, 4, 4 + index % 2), {"boxes": torch.rand(index % 3, 4), "id": index}


class Stream(IterableDataset):
    def __iter__(self):
        return ((torch.zeros(3, 4, 4), number) for number in range(200))


def as_tuples(items):
    return tuple(zip(*items, strict=True))


def pasted(code, **variables):
    exec(code, variables)
    return variables["loader"]


def ids_from(loader):
    return [target["id"] for _, targets in loader for target in targets]


@pytest.fixture(autouse=True)
def _few_settings(monkeypatch):
    monkeypatch.setattr("benchlib.advice.own_loader.SETTINGS", SETTINGS[:2])
    monkeypatch.setattr(
        "benchlib.advice.own_loader.cores_per_rank", lambda: 1
    )  # so that few counts are tried
    monkeypatch.setattr("benchlib.advice.recommend._SECONDS", 0.1)
    monkeypatch.setattr("benchlib.advice.recommend._FINAL_ROUNDS", 2)


def test_a_batch_that_is_a_list_of_images_is_counted_by_its_samples():
    for loader in (
        DataLoader(Scenes(), 10, collate_fn=as_tuples),
        DataLoader(Scenes(), batch_sampler=BatchSampler(range(400), 10, False), collate_fn=as_tuples),
    ):
        steps = []
        benchlib.measure(loader, repeats=1, seconds=0.1, step=steps.append)
        timing = time_loader(loader, 0.1, None)
        assert timing.images == 10 * len(timing.waits_s) > 0
        assert len(steps[0][0]) == 10


def test_recommend_keeps_the_sampler_and_collate_fn_and_its_code_runs(tmp_path):
    mine = DataLoader(Scenes(), 8, sampler=SubsetRandomSampler(range(0, 400, 2)), collate_fn=as_tuples)
    advice = benchlib.recommend(mine, results_dir=tmp_path)
    pick, yours = advice.table.iloc[0], advice.table.loc[0]
    assert (pick["workers"] > 0, pick["speedup_low"] > 1, yours["workers"]) == (True, True, 0)
    assert f"{pick['speedup']:.2f}x" in advice.why
    for loader in (pasted(advice.code, mine=mine, as_tuples=as_tuples), advice.load()):
        assert loader.num_workers == pick["workers"]
        assert sorted(ids_from(loader)) == list(range(0, 400, 2))
    assert advice.table.set_index("backend").loc["native", "status"] == "ok"
    assert len(benchlib.read_results(tmp_path)) == len(advice.table)


def test_diagnose_gives_a_dataset_a_remedy_only_if_it_is_too_slow(monkeypatch):
    scenes = Scenes()
    options = {"batch_size": 8, "workers": 0, "collate_fn": as_tuples, "progress": False}
    found = benchlib.diagnose(scenes, step=0.001, seconds=0.15, repeats=1, **options)
    assert found.advice.code in str(found)
    assert len(pasted(found.advice.code, scenes=scenes, as_tuples=as_tuples)) == 50

    monkeypatch.setattr("benchlib.advice.diagnosis_plots.PASS_MARK", 0)  # any loader keeps up
    assert benchlib.diagnose(DataLoader(Stream(), 2), step=0.05, seconds=0.1, repeats=1).advice is None


def test_every_setting_has_code_that_gives_the_same_samples():
    started = torch.zeros(()).share_memory_()
    mine = DataLoader(
        Scenes(), 8, True, num_workers=1, collate_fn=as_tuples, worker_init_fn=lambda _: started.add_(1)
    )
    remedy = Tuned(mine)
    for setting in SETTINGS:
        remedy = next(remedy.alternatives(setting), remedy)
    loader = pasted(remedy.code(Paster(mine)), mine=mine, as_tuples=as_tuples)
    assert (loader.persistent_workers, loader.prefetch_factor, loader.in_order) == (True, 4, False)
    assert sorted(ids_from(loader)) == list(range(400))
    assert (loader.worker_init_fn.__name__, started > 0) == ("limit_threads", True)


def test_settings_that_would_change_the_samples_are_not_tried():
    assert not list(Tuned(DataLoader(Stream(), 8)).alternatives("num_workers"))
    assert not list(Tuned(DataLoader(Scenes(), 8, num_workers=1)).alternatives("in_order"))


def test_native_is_verified_and_takes_the_image_folder_itself(varied_tree, tmp_path):
    steps = [transforms.Resize(20), transforms.CenterCrop(16), transforms.PILToTensor()]
    photos = datasets.ImageFolder(varied_tree, transforms.Compose(steps))
    row = (
        benchlib.recommend(photos, workers=1, batch_size=4, budget_s=2, results_dir=tmp_path)
        .table.set_index("backend")
        .loc["native"]
    )
    assert (row["status"], row["pixel_error"] < 1) == ("ok", True)
    theirs = DataLoader(photos, 130)
    ours = pasted(Native.like(theirs, 1).code(Paster(theirs)), photos=photos)
    for got, wanted in zip(*ours, *theirs, strict=True):
        assert (got.dtype, got.shape, got.stride()) == (wanted.dtype, wanted.shape, wanted.stride())
        assert (got.float() - wanted).abs().mean() < 1


def test_code_for_a_source_names_the_users_transform(varied_tree, tmp_path):
    mine = transforms.Compose([transforms.RandomResizedCrop(16), lambda picture: picture.rotate(90)])
    options = {"backend": ["native", "dali-cpu"], "encoding": [None], "workers": 1, "results_dir": tmp_path}
    advice = benchlib.recommend(varied_tree, transform=mine, budget_s=2, batch_size=4, **options)
    assert advice.table["status"].tolist() == ["ok", "skipped"]
    assert pasted(advice.code, benchlib=benchlib, mine=mine).steps[-1] == "<lambda>: your code"


def test_an_object_without_a_name_is_asked_for():
    code = Paster().call("load", "it's", {"transform": transforms.ToTensor()})
    assert code.splitlines() == [
        "# First set my_transform to the ToTensor that you gave.",
        'loader = load("it\'s", transform=my_transform)',
    ]


def test_options_without_effect_are_refused():
    with pytest.raises(BenchlibError, match="image_size= has no effect"):
        benchlib.recommend(Scenes(), image_size=8)
    with pytest.raises(BenchlibError, match="batch_size= is for a source"):
        benchlib.diagnose(DataLoader(Scenes()), batch_size=8)
