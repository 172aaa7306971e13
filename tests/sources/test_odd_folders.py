"""Folders that would be misread, or read in part, say so."""

import os
import warnings

import pytest

import benchlib
from benchlib import BenchlibError
from benchlib.cli.main import main
from benchlib.data.formats.source import open_source
from tests.support import coded_picture, encoded, put, stored

JPEG = encoded(coded_picture(3))


def folder_of(root, *names):
    for name in names:
        put(root / name, JPEG)
    return root


def warnings_of(source, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        open_source(source, **options)
    return "\n".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("backend", ["pytorch", "dali-cpu", "native"])
def test_every_extension_that_pillow_reads_is_taken(tmp_path, backend):
    folder_of(tmp_path, "a/1.jfif", "a/2.JPE", "b/3.jpg", "b/4.mpo")
    put(tmp_path / "b" / "5.tga", encoded(coded_picture(3), "TGA"))
    assert stored(tmp_path, backend)[1] == [0, 0, 1, 1, 1]


def test_other_files_are_counted(tmp_path):
    folder_of(tmp_path, "a/1.jpg", "b/2.jpg", "b/Thumbs.db", "b/.DS_Store", "README.md")
    assert warnings_of(tmp_path) == ""
    folder_of(tmp_path, "a/1.json", "a/deep/2.JSON", "b/3.h5")
    assert "3 other files (2 with .json, 1 with .h5)" in warnings_of(tmp_path)
    with pytest.raises(BenchlibError, match=r"no images, only 1 other file \(1 with \.npy\)"):
        open_source(folder_of(tmp_path / "scans", "a/1.npy"))


def test_a_folder_of_images_beside_a_table_is_no_class(tmp_path):
    folder_of(tmp_path, "images/1.jpg", "images/2.jpg", "train.csv")
    with pytest.raises(BenchlibError, match=r"images, which look like no classes.*train\.csv"):
        benchlib.load(tmp_path)
    with pytest.raises(BenchlibError, match=r"train\.csv"):
        benchlib.convert(tmp_path, tmp_path / "a.h5")
    assert stored(tmp_path, unlabelled=True)[1] == [0, 0]
    (tmp_path / "images").rename(tmp_path / "train_images")
    with pytest.raises(BenchlibError, match=r"not in class folders.*train\.csv"):
        benchlib.load(folder_of(tmp_path, "test_images/3.jpg"))


def test_one_class_loads_with_a_warning(tmp_path):
    assert "only one class, 'cats'" in warnings_of(folder_of(tmp_path / "a", "cats/1.jpg", "notes.csv"))
    nested = folder_of(tmp_path / "b", "pets/cat/1.jpg", "pets/dog/2.jpg")
    assert open_source(nested).classes == ["cat", "dog"]
    assert warnings_of(folder_of(tmp_path / "c", "cat/1.jpg", "dog/2.jpg", "notes.csv")) == ""


def test_a_name_that_is_not_utf_8_can_be_printed(tmp_path, capsys):
    folder = folder_of(tmp_path / os.fsdecode(b"caf\xe9"), "a/1.jpg", "b/1.jpg")
    assert main(["convert", str(folder), str(folder / "a.h5")]) == 0
    assert capsys.readouterr().out.endswith("caf\\udce9/a.h5\n")
    put(folder / "a" / os.fsdecode(b"\xff.jpg"), b"junk")
    with pytest.raises(BenchlibError, match=r"Cannot decode .*caf\\udce9/a/\\udcff\.jpg"):
        stored(folder)
