"""Which column holds the labels, what kind they are, and how classes are numbered."""

import json
import os
import unicodedata

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest

import benchlib
from benchlib import BenchlibError
from benchlib.data import tag_rows
from tests.sources.layouts import (
    LAYOUTS,
    PETS,
    Sample,
    frame_of,
    in_folders,
    in_webdataset,
    picture,
    read,
    write_files,
    write_hdf5,
    write_parquet,
    write_tar,
)
from tests.support import put, stored

TRAIN = PETS[:4]
RIGHT = {1: 0, 2: 1, 3: 2, 4: 2}, ["ant", "bee", "cow"]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "pets").mkdir()
    return tmp_path / "pets"


def table_with(root, cells, column="label", name="labels.csv"):
    write_files(root, *(f"{n}.png" for n in range(1, len(cells) + 1)))
    rows = [f"{n}.png,{cell}" for n, cell in enumerate(cells, 1)]
    return put(root / name, "\n".join([f"file,{column}", *rows]).encode())


@pytest.mark.parametrize("layout", ["folders", "one table", "parquet shards", "one hdf5", "one tar"])
def test_classes_fix_the_numbers_and_a_label_outside_them_is_refused(root, layout):
    source = LAYOUTS[layout](root, PETS)
    assert read(source, "val", classes=["cow", "eel", "ant"]) == ({5: 2, 6: 0, 7: 0}, ["cow", "eel", "ant"])
    with pytest.raises(BenchlibError, match="'bee', which is not among classes="):
        read(source, classes=["cow", "ant"])


def test_frames_that_would_number_a_label_differently_are_refused(root):
    frame = frame_of([sample._replace(label=f"{sample.label}s") for sample in PETS], root)
    train = benchlib.load(frame[:4], root=root)
    with pytest.raises(BenchlibError, match=r"'cows' would be 1 here, but is 2 .* classes="):
        benchlib.load(frame[4:], root=root, split="val")
    ((_, labels),) = benchlib.load(frame[4:], root=root, split="val", classes=train.classes)
    assert labels.tolist() == [0, 2, 2]


def test_the_kind_of_target_is_that_of_all_splits(root):
    table_with(root, ["1", "2.5", "3"], name="train.csv")
    assert read(table_with(root, ["1", "2"], name="val.csv")) == ({1: 1.0, 2: 2.0}, [])
    table_with(root, ["1", "x", "y"], name="train.csv")
    assert read(table_with(root, ["1", "1"], name="val.csv"))[1] == ["1", "x", "y"]
    table_with(root, ["old wet", "far"], name="train.csv")
    assert read(table_with(root, ["wet"], name="val.csv"), target="multilabel")[0] == {1: [0, 0, 1]}


def test_other_datasets_beside_a_file_have_no_say(root):
    for size, labels in (("10", "ab"), ("100", "abcd")):
        for split in ("train", "val"):
            table_with(root, labels, name=f"{split}_{size}.csv")
    assert read(root / "val_10.csv")[1] == ["a", "b"]


def test_names_that_are_not_utf_8_stay_distinct(root):
    names = [os.fsdecode(name) for name in (b"caf\xe8", b"caf\xe9")]
    samples = [Sample(n, "", names[n % 2], name=os.fsdecode(b"\xff{}.png")) for n in range(1, 7)]
    folder = LAYOUTS["folders"](root, samples)
    tar = write_tar(root.with_suffix(".tar"), in_folders(samples, "{label}/{file}"))
    frame = pd.DataFrame(
        [(f"{s.label}/{s.file}", s.label) for s in samples], columns=["file", "label"], dtype=object
    )
    wanted = {n: n % 2 for n in range(1, 7)}, names
    assert read(folder) == read(tar) == read(frame, root=folder) == wanted
    assert sorted(stored(tar, "webdataset")[1]) == [0, 0, 0, 1, 1, 1]


def test_a_table_finds_files_in_another_unicode_form_and_by_a_spreadsheets_number(root):
    write_files(
        root, *(unicodedata.normalize("NFD", name) for name in ("\u00e9t\u00e9/cr\u00e8me.png", "007.png"))
    )
    put(root / "a.csv", "file,label\n\u00e9t\u00e9/cr\u00e8me.png,a\n7.0,b\n".encode())
    assert read(root / "a.csv")[0] == {1: 0, 2: 1}


@pytest.mark.parametrize("text", ["file,label\n{}", "file,label,\n{}", "file,label,,\n{}"])
@pytest.mark.parametrize("ending", ["", ","])
def test_trailing_commas_make_no_difference(root, text, ending):
    frame_of(TRAIN, root)
    rows = "".join(f"{sample.file},{sample.label}{ending}\n" for sample in TRAIN)
    assert read(put(root / "a.csv", text.format(rows).encode())) == RIGHT


@pytest.mark.parametrize(
    ("column", "cells", "message"),
    [
        ("label", [f"a photo of {n} birds on a wire" for n in range(6)], "look like captions"),
        ("label", ["masks/1.png", "masks/1.png", "masks/2.png"], "the names of files"),
        ("label", [f"{n}.5 kg" for n in range(6)], "look like measurements"),
        ("label", ["ant", "bee", "Ant", "bee"], "'ant' and 'Ant'"),
        ("hash", [f"x{n}" for n in range(12)], "look like ids"),
        ("label", ["None", "1", "2"], "the word None"),
        ("label", [23, 45, 31, 67, 52, 38], "from 23 to 67.*target='float'"),
        ("age", [0, 1, 2, 3], "target='float'"),
        ("class", [139998, 140000, 140003] * 2, r"classes=\[\.\.\.\]"),
        ("label", ['"ant', "bee", 'cow"', "cow"], "row 2 .* opens a quote"),
    ],
)
def test_cells_that_are_no_classes_are_refused(root, column, cells, message):
    with pytest.raises(BenchlibError, match=message):
        read(table_with(root, cells, column))


@pytest.mark.parametrize(
    ("cells", "options", "labels", "classes"),
    [
        (["None", "1", "2"], {"target": "class"}, [2, 0, 1], ["1", "2", "None"]),
        (["ant", "Ant"], {"target": "class"}, [1, 0], ["Ant", "ant"]),
        (['"1,200.5"', '"3,000"', "950"], {}, [1200.5, 3000, 950], []),
        ([140003, 139998], {"classes": [139998, 140003]}, [1, 0], ["139998", "140003"]),
        ([1, 0], {"classes": ["ant", "bee", "cow"]}, [1, 0], ["ant", "bee", "cow"]),
        ([3, 1], {}, [3, 1], ["0", "1", "2", "3"]),
    ],
)
def test_cells_that_can_be_read_one_way(root, cells, options, labels, classes):
    found, names = read(table_with(root, cells), **options)
    assert (list(found.values()), names) == (labels, classes)


def test_two_label_columns_are_refused_unless_they_say_the_same(root):
    assert (
        read(write_parquet(root / "a.parquet", TRAIN, label_id=[7, 8, 9, 9], label_source=[0, 1, 0, 1]))
        == RIGHT
    )
    for source in (
        write_parquet(root / "b.parquet", TRAIN, category=["x", "x", "y", "y"]),
        write_hdf5(root / "b.h5", TRAIN, category=[0, 0, 1, 1]),
    ):
        with pytest.raises(BenchlibError, match=r"Several columns .* y= from: .*category"):
            read(source)
        assert read(source, y="label") == RIGHT


def test_a_metadata_file_that_contradicts_the_folders_is_refused(root):
    batches = [sample._replace(below=f"00{sample.number % 2}/") for sample in TRAIN]
    frame_of(batches, root).to_json(root / "metadata.jsonl", orient="records", lines=True)
    with pytest.raises(BenchlibError, match=r"contradicts the folders.* y='label' or y='folder'"):
        read(root)
    assert (read(root, y="label"), read(root, y="folder")[1]) == (RIGHT, ["000", "001"])


def test_a_metadata_files_split_column_counts_among_class_folders(root):
    frame = frame_of([sample._replace(below=f"{sample.label}/") for sample in PETS], root)
    frame[["file"]].assign(split=[sample.split for sample in PETS]).to_csv(root / "metadata.csv")
    assert read(root) == RIGHT


def test_a_row_for_each_label(root):
    write_files(root, "1.png", "2.png")
    table = put(root / "a.csv", b"file,label\n1.png,sea lion\n1.png,old\n2.png,old\n")
    assert read(table, target="multilabel") == ({1: [1, 1], 2: [1, 0]}, ["old", "sea lion"])
    with pytest.raises(BenchlibError, match=r"row 3 .* target='multilabel'"):
        read(table)


def test_a_roboflow_export(root):
    for split, samples in (("train", TRAIN), ("valid", PETS[4:])):
        frame = frame_of(samples, root / split)
        frame[["file"]].join(pd.get_dummies(frame["label"], dtype=int)).to_csv(
            root / split / "_classes.csv", index=False
        )
    assert read(root) == RIGHT
    assert read(root / "valid" / "_classes.csv", "val") == ({5: 0, 6: 2, 7: 2}, RIGHT[1])


def test_files_about_the_whole_set_are_no_samples_and_any_json_member_gives_columns(root):
    members = {name.replace(".json", ".info.json"): content for name, content in in_webdataset(TRAIN).items()}
    assert read(write_tar(root / "a.tar", {"README.txt": "pets", **members})) == RIGHT
    assert read(write_tar(root / "b.tar", {"info.json": "{}", **in_webdataset(TRAIN)})) == RIGHT
    captions = {f"{sample.label}/{sample.number}.txt": f"no. {sample.number}" for sample in TRAIN}
    assert read(write_tar(root / "c.tar", in_folders(TRAIN, "{label}/{file}") | captions)) == RIGHT


def test_a_split_in_the_json_counts_beside_cls(root):
    members = {}
    for n, split, _, _, _ in PETS:
        members |= {f"{n}.png": picture(n), f"{n}.cls": str(n % 2), f"{n}.json": json.dumps({"split": split})}
    assert read(write_tar(root / "a.tar", members), "val")[0] == {5: 1, 6: 0, 7: 1}


def test_folders_of_shards_as_tools_leave_them(root):
    for shard, samples in enumerate((TRAIN[:2], TRAIN[2:])):
        write_tar(root / f"downloaded/0{shard}.tar", in_webdataset(samples))
        put(root / f"downloaded/0{shard}.parquet", pd.DataFrame({"status": ["success"]}).to_parquet())
    write_parquet(root / "repository/default/train-00000-of-00001.parquet", TRAIN)
    write_files(root / "repository", "figure.png", "assets/logo.png")
    assert read(root / "downloaded") == read(root / "repository") == RIGHT
    write_parquet(root / "repository/small/train-00000-of-00001.parquet", TRAIN)
    with pytest.raises(BenchlibError, match="a training split in each of default, small"):
        read(root / "repository")


def test_parquet_that_holds_only_paths(root):
    frame = frame_of(TRAIN, root)
    image = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
    images = pyarrow.array([{"path": name} for name in frame["file"]], image)
    pyarrow.parquet.write_table(pyarrow.table({"image": images, "label": frame["label"]}), root / "a.parquet")
    assert read(root / "a.parquet") == RIGHT


def test_images_and_masks_are_no_classes(root):
    with pytest.raises(BenchlibError, match="images, masks, which look like no classes"):
        read(write_files(root, "images/1.png", "masks/1.png"))


def test_labels_in_a_second_file_are_numbered_with_the_other_splits(root):
    for split, samples in (("train", TRAIN), ("val", PETS[4:])):
        np.save(root / f"x_{split}.npy", [np.full((8, 8, 3), sample.number, np.uint8) for sample in samples])
        np.save(root / f"y_{split}.npy", [sample.label for sample in samples])
    assert read(root / "x_val.npy", y="y_val.npy") == ({5: 0, 6: 2, 7: 2}, RIGHT[1])


@pytest.mark.parametrize("name", ["a.h5", "a.beton", "a.tar", "a.parquet", "a.litdata"])
def test_tags_that_are_held_sparsely_convert_and_verify_like_any(varied_tree, tmp_path, monkeypatch, name):
    files = sorted(varied_tree.glob("*/*"))[::4]
    rows = [f"{file},t{(n + more) % 9}" for more in (0, 2) for n, file in enumerate(files)]
    (table := tmp_path / "a.csv").write_text("\n".join(["image,label", *rows]))
    expected = benchlib.load(table, target="multilabel").dataset.targets
    monkeypatch.setattr(tag_rows, "_MOST_DENSE_BYTES", 0)
    copy = benchlib.convert(table, tmp_path / name, target="multilabel", size=8, workers=0)
    for source in (table, copy):
        with benchlib.load(source, target="multilabel", shuffle=False, image_size=8, workers=0) as loader:
            assert isinstance(loader.dataset.targets, tag_rows.TagRows)
            assert next(iter(loader))[1].tolist() == expected.tolist()
    assert benchlib.verify(copy, image_size=8, batch_size=8, workers=0, split="all").problems == ()


@pytest.mark.parametrize("separator", ["\xa0", "\u202f", "'"])
def test_thousands_may_be_grouped_as_in_france_and_switzerland(tree, tmp_path, separator):
    rows = [f"{file};1{separator}00{number},5" for number, file in enumerate(sorted(tree.glob("*/*"))[:3])]
    (tmp_path / "a.csv").write_text("\n".join(["image;mass", *rows]))
    assert benchlib.load(tmp_path / "a.csv").dataset.targets.tolist() == [1000.5, 1001.5, 1002.5]
