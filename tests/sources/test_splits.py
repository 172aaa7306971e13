"""Which samples each split gets, and that no validation sample is trained on."""

import numpy as np
import pandas as pd
import pytest
import torch
from torchvision import datasets

import benchlib
from benchlib import BenchlibError
from benchlib.data.formats.source import open_source
from benchlib.data.split_words import side_of, sides_of
from tests.sources.layouts import (
    LAYOUTS,
    PETS,
    Sample,
    frame_of,
    in_folders,
    read,
    write_files,
    write_hdf5,
    write_parquet,
    write_tar,
)

MANY = [Sample(n, "", "ant" if n % 2 else "bee") for n in range(1, 41)]
PLAIN = {"recipe": "none", "dtype": "uint8", "workers": 0}


@pytest.fixture
def root(tmp_path):
    """pytest's own folder has `test` in its name."""
    (tmp_path / "pets").mkdir()
    return tmp_path / "pets"


@pytest.fixture
def photos(root):
    return LAYOUTS["folders"](root, MANY)


def numbers_from(loader):
    return [number for batch in loader for number in batch[0][:, 0, 0, 0].tolist()]


@pytest.mark.parametrize(
    ("name", "side"),
    [
        *[("seg_train", "train"), ("TrainingData", "train"), ("train2017", "train"), ("testset", "test")],
        *[("Validation", "val"), ("dev-00001", "dev"), ("myEval", "eval"), ("PublicTest", "test")],
        *[
            ("festival", ""),
            ("contest", ""),
            ("device", ""),
            ("strain", ""),
            ("invalid", ""),
            ("train_val", ""),
        ],
    ],
)
def test_split_words_count_as_whole_words(name, side):
    assert side_of(name) == side


def test_a_word_that_all_names_share_says_nothing():
    assert sides_of(["road-val-train-0", "road-val-val-0"]) == ["train", "val"]
    assert sides_of(["train_eval2", "test_eval2"]) == ["train", "test"]


@pytest.mark.parametrize("suffix", ["", "h5", "beton", "tar", "parquet", "litdata"])
@pytest.mark.parametrize("split", ["val", "test"])
def test_a_source_without_splits_has_no_val_or_test(photos, suffix, split):
    source = (
        benchlib.convert(photos, photos.parent / f"a.{suffix}", size=None, workers=0) if suffix else photos
    )
    with pytest.raises(BenchlibError, match=r"has no splits.*val_fraction.*split='all'"):
        benchlib.load(source, split=split)
    everything = numbers_from(benchlib.load(source, split="all", **PLAIN))
    assert everything == list(read(photos)[0])
    assert numbers_from(benchlib.load(source, split=split, subset=[0, 1], **PLAIN)) == everything[:2]


@pytest.mark.parametrize("layout", ["folders", "one tar", "one table", "parquet shards", "hdf5 groups"])
def test_val_and_test_never_stand_in_for_each_other(root, layout):
    with pytest.raises(BenchlibError, match="no split='test', only: train, val"):
        read(LAYOUTS[layout](root, PETS), "test")


def test_a_source_whose_name_says_test_is_evaluated_unless_a_split_is_given(root):
    LAYOUTS["folders"](root, [sample._replace(split=sample.split.replace("val", "test")) for sample in PETS])
    settings = benchlib.load(root / "test").settings
    assert (settings.split, settings.shuffle, settings.augment) == ("test", False, False)
    assert benchlib.load(root / "test", shuffle=True).settings.shuffle
    assert benchlib.load(root / "test", split="train").settings.augment
    for source, split in ((root / "test", "val"), (root / "train", "val"), (root / "train", "test")):
        with pytest.raises(BenchlibError, match=f"no split='{split}'"):
            benchlib.load(source, split=split)


def test_a_copy_remembers_its_split_and_is_not_written_under_anothers_name(root):
    LAYOUTS["folders"](root, PETS)
    copy = benchlib.convert(root, root.parent / "held.h5", split="val", size=None)
    assert (open_source(copy).split, read(copy, "val")[0]) == ("val", {5: 0, 6: 2, 7: 2})
    with pytest.raises(BenchlibError, match="named for val, but would get the train split"):
        benchlib.convert(root, root.parent / "val.h5")


def test_a_pattern_keeps_the_val_shards_out_of_training_and_a_list_must_say(root):
    LAYOUTS["webdataset"](root, PETS)
    assert list(read(root / "*.tar")[0]) == [1, 2, 3, 4]
    assert list(read(root / "*.tar", "val")[0]) == [5, 6, 7]
    with pytest.raises(BenchlibError, match="several splits: train, val"):
        read(sorted(root.iterdir()))


def test_a_column_comes_before_a_folder_and_a_folder_before_a_name(root):
    write_parquet(root / "a/train-0.parquet", PETS, split=[sample.split for sample in PETS])
    write_parquet(root / "a/test-0.parquet", [Sample(9, "", "ant")])
    assert [list(read(root / "a", split)[0]) for split in ("train", "val", "test")] == [
        [1, 2, 3, 4],
        [5, 6, 7],
        [9],
    ]
    write_parquet(root / "b/train/train-0.parquet", PETS[:4])
    write_parquet(root / "b/val/train-0.parquet", PETS[4:])
    assert list(read(root / "b", "val")[0]) == list(read(root / "b/val")[0]) == [5, 6, 7]


def test_tables_that_split_the_training_folder_anew_are_taken_as_they_are(root):
    frame = frame_of([sample._replace(below="train/") for sample in PETS], root)
    frame[:4].to_csv(root / "train.csv")
    frame[4:].to_csv(root / "val.csv")
    assert read(root / "val.csv", "val")[0] == {5: 0, 6: 2, 7: 2}


def test_a_folder_called_dev_does_not_make_its_files_validation_data(tmp_path):
    assert open_source(write_hdf5(tmp_path / "dev" / "pets.h5", PETS)).split == "train"
    assert open_source(write_hdf5(tmp_path / "dev" / "train.h5", PETS)).split == "train"


@pytest.mark.parametrize("in_tar", [False, True])
@pytest.mark.parametrize(
    ("names", "stray"),
    [
        (["train/a/1.png", "val/a/2.png", "extra/a/3.png"], "extra"),
        (["train/a/1.png", "train/b/2.png", "holdout/a/3.png"], "holdout"),
    ],
)
def test_no_sample_is_left_out_of_every_split(root, names, stray, in_tar):
    source = write_files(root, *names)
    if in_tar:
        source = write_tar(root.with_suffix(".tar"), {name: (root / name).read_bytes() for name in names})
    with pytest.raises(BenchlibError, match=f"none of them has .*{stray}"):
        read(source)


def test_a_stray_shard_is_named_and_two_validation_sides_are_refused(root):
    for name in ("train-0", "extra-0"):
        write_parquet(root / f"{name}.parquet", PETS[:4] if name == "train-0" else PETS[4:])
    with pytest.raises(BenchlibError, match=r"extra-0\.parquet"):
        read(root)
    assert len(read(root, "all")[0]) == 7
    (root / "extra-0.parquet").rename(root / "dev-0.parquet")
    write_parquet(root / "eval-0.parquet", [Sample(9, "", "ant")])
    with pytest.raises(BenchlibError, match="both dev and eval"):
        read(root, "val")


def test_classes_may_be_named_like_splits(root):
    names = ["bullet_train/1.png", "bus/2.png", "test_tube/3.png", "train/4.png"]
    assert read(write_files(root, *names))[1] == [name.partition("/")[0] for name in names]
    nested = write_files(root.with_name("nested"), "bus/day/1.png", "train/day/2.png")
    assert read(nested, classes=["bus", "train"])[0] == {1: 0, 2: 1}


def test_an_image_in_two_splits_is_refused(root):
    frame = frame_of([*PETS, PETS[0]], root).assign(split=[*(sample.split for sample in PETS), "val"])
    with pytest.raises(BenchlibError, match=r"row 7 .* the splits overlap"):
        read(frame, root=root)


@pytest.mark.parametrize("suffix", ["h5", "beton", "tar", "parquet", "litdata", "folders.tar"])
def test_a_copy_keeps_each_samples_side(photos, suffix):
    if suffix == "folders.tar":
        copy = write_tar(photos.parent / suffix, in_folders(MANY[::-1], "pets/{label}/{file}"))
    else:
        shards = 3 if suffix in ("tar", "parquet") else None
        copy = benchlib.convert(
            photos, photos.parent / f"a.{suffix}", size=None, shuffle=True, shards=shards, workers=0
        )
    for split in ("train", "val"):
        assert read(copy, split, val_fraction=0.4) == read(photos, split, val_fraction=0.4)


def test_val_fraction_on_the_validation_loader_alone_is_refused(photos):
    with benchlib.load(photos):
        pass
    for source in (photos, datasets.ImageFolder(photos)):
        with pytest.raises(BenchlibError, match=r"training loader .* has val_fraction=None"):
            benchlib.load(source, split="val", val_fraction=0.3)
    for fraction in (0.3, 0.2, 0.4):  # a sweep, in which the earlier loaders are still open
        train = benchlib.load(photos, val_fraction=fraction, **PLAIN)
        val = benchlib.load(photos, split="val", val_fraction=fraction, **PLAIN)
        assert sorted(numbers_from(train) + numbers_from(val)) == list(range(1, 41))
    with pytest.raises(BenchlibError, match=r"has val_fraction=0\.4"):
        benchlib.load(photos, split="val", val_fraction=0.5)
    assert len(benchlib.load(photos).dataset) == 40  # to train on everything in the end


def test_that_is_refused_in_the_other_order_too(photos):
    with (
        benchlib.load(photos, split="val", val_fraction=0.3),
        pytest.raises(BenchlibError, match="val_fraction"),
    ):
        benchlib.load(photos)


def test_one_frame_is_refused_as_both_train_and_val_but_folds_work(root):
    frame = frame_of(MANY, root)
    halves = frame[:20], frame[20:]
    for train, val in (halves, halves[::-1], halves):
        loaders = [benchlib.load(train, root=root), benchlib.load(val, root=root, split="val")]
    for fold in (range(20), range(20, 40)):
        rest = sorted({*range(40)} - {*fold})
        loaders = [
            benchlib.load(frame, root=root, subset=rest),
            benchlib.load(frame, root=root, split="val", subset=fold),
        ]
    loaders.append(benchlib.load(frame, root=root))
    with pytest.raises(BenchlibError, match="given whole for training and for validation"):
        benchlib.load(frame.copy(), root=root, split="val")
    assert len(benchlib.load(frame, root=root, split="all").dataset) == 40


@pytest.mark.parametrize("backend", ["native", "pytorch", "hdf5"])
def test_subset_and_with_index_count_the_rows_that_were_given(root, backend):
    frame = frame_of(MANY[:10], root).assign(split=["val"] * 2 + ["train"] * 8)
    (root / "4.png").unlink()
    (root / "6.png").write_bytes(b"no image")
    options = {"root": root, "on_error": "skip", "with_index": True, "backend": backend, "shuffle": False}
    with pytest.warns(UserWarning, match="Leaving out"):
        loader = benchlib.load(frame, subset=range(1, 8), **options, **PLAIN)
    ((images, _, rows),) = loader
    assert (rows.tolist(), images[:, 0, 0, 0].tolist()) == ([2, 4, 6, 7], [3, 5, 7, 8])
    assert [loader.names[row] for row in rows] == [str(root / name) for name in frame["file"][rows.tolist()]]
    with (
        pytest.warns(UserWarning, match="Leaving out"),
        pytest.raises(BenchlibError, match="sampler's indices"),
    ):
        benchlib.load(frame, root=root, on_error="skip", sampler=[0, 1])


def test_regression_heeds_a_split_column_and_the_training_tables_order_of_columns(root):
    frame = pd.DataFrame({"a": range(6), "b": range(10, 16), "y": np.arange(6) / 2})
    frame.assign(split=["train"] * 4 + ["test"] * 2).to_csv(root / "whole.csv", index=False)
    frame[:4].to_csv(root / "first.csv", index=False)
    frame[["y", "b", "a"]][4:].to_csv(root / "second.csv", index=False)
    for train, test in (("whole", "whole"), ("first", "second")):
        loaders = benchlib.load_regression(root / f"{train}.csv", test=root / f"{test}.csv", y="y")
        inputs = [sorted(torch.cat([x for x, _ in loader]).tolist()) for loader in loaders]
        assert inputs == [frame[["a", "b"]][:4].values.tolist(), [[4, 14], [5, 15]]]
    with pytest.raises(BenchlibError, match="no split='val', only: test, train"):
        benchlib.load_regression(root / "whole.csv", y="y", split="val")
    with pytest.raises(BenchlibError, match="has no splits"):
        benchlib.load_regression(root / "first.csv", y="y", split="test")
    with pytest.raises(BenchlibError, match="training data itself"):
        benchlib.load_regression(root / "first.csv", test=root / "first.csv", y="y")


def test_regression_in_hdf5_has_splits_too(root):
    path = write_hdf5(root / "rows.h5", MANY, y=np.arange(40.0), split=["train"] * 30 + ["test"] * 10)
    sides = [
        benchlib.RegressionDataset(path, x="y", y="y", split=split, val_fraction=0.3).targets.tolist()
        for split in ("train", "val")
    ]
    assert (sorted(sides[0] + sides[1]), all(sides)) == (list(range(30)), True)
    assert benchlib.RegressionDataset(path, x="y", y="y", split="test").targets.tolist() == list(
        range(30, 40)
    )
