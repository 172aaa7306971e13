"""Images whose names and targets are in a table."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import benchlib
from benchlib import BenchlibError
from tests.support import (
    CLASSES,
    COUNT,
    CPU_BACKENDS,
    SMALL,
    coded_picture,
    label_of,
    require_backend,
    samples_in,
)

TAGS = ["far", "old", "wet"]
FRAME = pd.DataFrame(
    {
        "image_id": [f"{sample:05}" for sample in range(COUNT)],
        "species": [CLASSES[label_of(sample)] for sample in range(COUNT)],
        "weight": [0.125 + sample**2 for sample in range(COUNT)],
        "age": [sample % 5 for sample in range(COUNT)],
        "tags": [" ".join(TAGS[: 1 + sample % 3]) for sample in range(COUNT)],
        "patient": [f"p{sample // 3}" for sample in range(COUNT)],
    }
)
CLEAN = FRAME.to_csv(index=False)
TARGETS = {
    "class": ({}, torch.tensor([*map(label_of, range(COUNT))])),
    "float": ({"y": "weight"}, torch.tensor(FRAME["weight"]).float()),
    "whole floats": ({"y": "age", "target": "float"}, torch.tensor(FRAME["age"]).float()),
    "floats": ({"y": ["age", "weight"]}, torch.tensor(FRAME[["age", "weight"]].to_numpy()).float()),
    "one in a list": ({"y": ["age"]}, torch.tensor(FRAME[["age"]].to_numpy()).float()),
    "tags": ({"y": "tags", "target": "multilabel"}, torch.ones(3, 3).tril()[torch.arange(COUNT) % 3]),
}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table") / "images"
    folder.mkdir()
    for sample in range(COUNT):
        coded_picture(sample).save(folder / f"{sample:05}.{'jpg' if sample % 4 else 'png'}", quality=98)
    (folder.parent / "train.csv").write_text(CLEAN)
    return folder


def loaded(source, **options):
    """The samples in their order, and their labels."""
    with benchlib.load(source, **{"recipe": SMALL, "workers": 1, "batch_size": 10, **options}) as loader:
        batches = list(loader)
    samples = torch.tensor([sample for batch, _ in batches for sample in samples_in(batch)])
    return samples.sort().values.tolist(), torch.cat([labels for _, labels in batches])[samples.argsort()]


def check(source, wanted, **options):
    samples, labels = loaded(source, **options)
    assert (samples, labels.dtype) == (list(range(COUNT)), wanted.dtype)
    assert torch.equal(labels, wanted)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("kind", TARGETS)
def test_every_target_through_every_backend(images, backend, kind):
    require_backend(backend)
    options, wanted = TARGETS[kind]
    check(images.parent / "train.csv", wanted, backend=backend, **options)


@pytest.mark.parametrize("suffix", ["h5", "beton", "tar", "parquet"])
@pytest.mark.parametrize("kind", TARGETS)
def test_every_target_through_every_format(images, tmp_path, suffix, kind):
    options, wanted = TARGETS[kind]
    path = benchlib.convert(FRAME, tmp_path / f"a.{suffix}", root=images, size=None, shuffle=True, **options)
    check(path, wanted)
    assert benchlib.load(path).classes == {"class": CLASSES, "tags": TAGS}.get(kind, [])


SAVED = {
    "semicolons.csv": FRAME.to_csv(index=False, sep=";", decimal=","),
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t"),
    "tabs.csv": FRAME.to_csv(index=False, sep="\t"),
    "mark.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "case.csv": FRAME.rename(columns=lambda name: f" {name.upper()} ").to_csv(index=False),
    "empty rows.csv": "\n" + CLEAN.replace("\n00007", "\n\n,,,,,\n00007") + ",,,,,\n\n",
    "title.csv": "Animals of 2024, final\n\n" + CLEAN,
    "padded title.csv": "sep=;\nAnimals;;;;;\n;;;;;\n" + FRAME.to_csv(index=False, sep=";", decimal=","),
    "index.csv": FRAME.to_csv(),
    "spaces.csv": CLEAN.replace(",", ", "),
    "zeros dropped.csv": FRAME.assign(image_id=range(COUNT)).to_csv(index=False),
    "lines.jsonl": "".join(json.dumps(row) + "\n" for row in FRAME.to_dict("records")),
    "table.parquet": None,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_gives_what_a_clean_one_gives(images, tmp_path, name):
    FRAME.to_parquet(tmp_path / name) if SAVED[name] is None else (tmp_path / name).write_bytes(
        SAVED[name].encode()
    )
    for kind in ("class", "floats", "tags"):
        check(tmp_path / name, TARGETS[kind][1], root=images, **TARGETS[kind][0])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("species", "kind"), {"y": None}, "Several columns could be the target.*kind, weight"),
        (CLEAN, {"y": "colour"}, "No column is called 'colour'.*species"),
        (CLEAN.replace("00007,", "00077,"), {}, r"row 9 of .*t\.csv names '00077'"),
        (CLEAN.replace("00007,Zebra", "00007,"), {}, "row 9 of .* has no target"),
        (CLEAN.replace("49.125", "NA"), {"y": "weight"}, "row 9 of .* has no target"),
        (CLEAN.replace("49.125", "49 g"), {"y": "weight"}, "row 9 of .* is '49 g', which is no number"),
        (CLEAN.replace("49.125", "49,125"), {}, "line 9"),
        (CLEAN.partition("\n")[2].replace(",", ".jpg,", 1), {}, "no header"),
        (CLEAN.partition("\n")[0], {}, "no rows"),
        ("", {}, "no header"),
        ('image_id,y\n00001,"1,250"\n00002,"3,500"\n', {"y": "y"}, "decimals or thousands"),
        (CLEAN, {"y": "weight", "target": "class"}, "not whole"),
        (CLEAN, {"y": ["age", "weight"], "target": "multilabel"}, "only 0 and 1"),
        (CLEAN.replace("age", "species"), {}, "Several columns are called"),
        (CLEAN, {"group": "patient"}, "Add val_fraction"),
    ],
)
def test_what_is_wrong_or_unclear_is_named(images, tmp_path, text, options, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(BenchlibError, match=message):
        benchlib.load(tmp_path / "t.csv", root=images, **{"y": "species", **options})


def test_text_that_is_not_utf_8_is_refused(images, tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN, "utf-16")
    with pytest.raises(BenchlibError, match="Save it as UTF-8"):
        benchlib.load(tmp_path / "t.csv", root=images, y="species")


def test_bad_rows_can_be_skipped_and_are_listed(images):
    frame = FRAME.assign(weight=FRAME["weight"].where(FRAME.index != 3)).replace("00009", "gone")
    with pytest.warns(UserWarning, match="row 3 of the DataFrame has no target; row 9 .* 'gone'"):
        assert len(benchlib.load(frame, root=images, y="weight", on_error="skip").skipped) == 2
    with pytest.warns(UserWarning, match="Leaving out"):
        assert loaded(frame, root=images, y="weight", on_error="skip")[0] == sorted({*range(COUNT)} - {3, 9})


def test_a_folder_with_metadata_numbers_its_classes_over_all_splits(images, tmp_path):
    names = sorted(path.name for path in images.iterdir())
    frame = pd.DataFrame({"file_name": names, "label": FRAME["species"]})
    for split, rows in (("train", frame), ("validation", frame[10:])):
        rows.to_csv(shutil.copytree(images, tmp_path / split) / "metadata.csv", index=False)
    check(tmp_path, TARGETS["class"][1])
    assert torch.equal(loaded(tmp_path, split="val")[1], TARGETS["class"][1][10:])


def test_class_folders_keep_their_labels_beside_a_metadata_file(tree, tmp_path):
    folder = shutil.copytree(tree, tmp_path / "tree")
    files = sorted(folder.glob("*/*"), key=lambda path: path.name)
    FRAME.assign(image_id=[path.relative_to(folder) for path in files]).to_csv(folder / "metadata.csv")
    check(folder, TARGETS["class"][1])
    check(folder, TARGETS["float"][1], y="weight")


def test_a_split_column_is_heeded(images):
    frame = FRAME[["image_id", "species"]].assign(Split=["train"] * 20 + ["Valid"] * 3)
    assert loaded(frame, root=images)[0] == list(range(20))
    assert loaded(frame, root=images, split="val")[1].tolist() == [2] * 3


@pytest.mark.parametrize("group", [None, "patient"])
def test_a_carved_split_shares_nothing_and_keeps_its_sides_as_the_set_grows(images, group):
    options = {"root": images, "y": "species", "val_fraction": 0.3, "group": group}
    train, val = (loaded(FRAME, split=split, **options)[0] for split in ("train", "val"))
    assert sorted(train + val) == list(range(COUNT))
    assert loaded(FRAME[::-1][:20], split="val", **options)[0] == [sample for sample in val if sample >= 3]
    assert bool({sample // 3 for sample in train} & {sample // 3 for sample in val}) == (group is None)


@pytest.mark.parametrize(
    ("suffix", "backend"), [("", "pytorch"), ("h5", "hdf5"), ("h5", "ffcv"), ("parquet", "native")]
)
def test_any_source_can_be_carved(tree, tmp_path, suffix, backend):
    require_backend(backend)
    source = benchlib.convert(tree, tmp_path / f"a.{suffix}", size=32) if suffix else tree
    train, val = (
        loaded(source, split=split, val_fraction=0.3, backend=backend)[0] for split in ("train", "val")
    )
    assert (sorted(train + val), 2 < len(val) < 12) == (list(range(COUNT)), True)
    assert loaded(benchlib.convert(source, tmp_path / "val.tar", split="val", val_fraction=0.3))[0] == val


def test_histogram_sampling_flattens_a_float_target(images):
    labels = loaded(FRAME, root=images, y="weight", sampling="histogram", bins=2, draws=600)[1]
    assert (labels > 242).float().mean() == pytest.approx(0.5, abs=0.07)
    assert np.mean(FRAME["weight"] > 242) < 0.31


def test_a_benchmark_takes_several_columns_as_one_target_and_its_code_runs(images, tmp_path):
    from benchlib.results.summary import code_for_fastest

    options = {
        "y": ["age", "weight"],
        "val_fraction": 0.3,
        "image_size": 16,
        "workers": 1,
        "encoding": "jpeg",
    }
    source = str(images.parent / "train.csv")
    table = benchlib.run(source, backend="native", repeats=1, seconds=0.05, results_dir=tmp_path, **options)
    assert table["status"].tolist() == ["ok"]
    assert next(iter(eval(code_for_fastest(table, source))))[1].shape[1] == 2


def test_regression_takes_the_same_tables(tmp_path):
    (tmp_path / "t.csv").write_text(SAVED["padded title.csv"])
    for source in (tmp_path / "t.csv", FRAME):
        ((x, y),) = benchlib.load_regression(source, x=["AGE", "image_id"], y="weight", sampling="sequential")
        assert (x[:, 1].tolist(), y.tolist()) == (list(range(COUNT)), FRAME["weight"].tolist())
    with pytest.raises(BenchlibError, match=r"species in row 5 of .* 'Zebra', which is no number"):
        benchlib.load_regression(tmp_path / "t.csv", y="weight")
    with pytest.raises(BenchlibError, match="the first in row 0 of the DataFrame"):
        benchlib.load_regression(FRAME[["age"]].assign(weight=None), y="weight")
