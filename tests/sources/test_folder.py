import os
import shutil

import pytest
from torchvision.datasets import ImageFolder

from benchlib import BenchlibError
from benchlib.data.fingerprint import fingerprint_of
from benchlib.data.formats.source import open_source
from tests.support import coded_picture, real_data


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        coded_picture(0).save(root / name, "JPEG")
    return root


def listing(files):
    return [(files.relative_name(i), files.classes[files.labels[i]]) for i in range(len(files))]


def test_agrees_with_torchvision_on_real_data():
    root = real_data("cifar100")
    ours, theirs = open_source(root, "train"), ImageFolder(root / "train")
    assert ours.classes == theirs.classes
    assert [(ours.name(i), ours.labels[i]) for i in range(len(ours))] == theirs.samples


def test_junk_is_neither_class_nor_image(tmp_path):
    make(
        tmp_path,
        "a/1.JPG",
        "a/deep/2.png",
        "a/._1.jpg",
        "a/notes.txt",
        ".ipynb_checkpoints/3.jpg",
        "__MACOSX/a/4.jpg",
    )
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    files = open_source(tmp_path, "train")
    assert files.classes == ["a"]
    assert listing(files) == [("a/1.JPG", "a"), ("a/deep/2.png", "a")]


@pytest.mark.parametrize(("name", "split"), [("val", "val"), ("Valid", "val"), ("testing", "test")])
def test_a_class_missing_from_a_split_keeps_the_numbering(tmp_path, name, split):
    make(tmp_path, "Train/a/1.jpg", "Train/b/1.jpg", f"{name}/b/2.jpg")
    files = open_source(tmp_path, split)
    assert files.classes == open_source(tmp_path, "train").classes == ["a", "b"]
    assert files.labels.tolist() == [1]


def test_val_and_test_are_kept_apart(tmp_path):
    make(tmp_path, "train/a/1.jpg", "val/a/2.jpg", "test/a/3.jpg")
    assert [listing(open_source(tmp_path, split))[0][0] for split in ("val", "test")] == [
        "a/2.jpg",
        "a/3.jpg",
    ]


def test_a_class_may_be_called_train(tmp_path):
    assert open_source(make(tmp_path, "bus/1.jpg", "train/2.jpg"), "train").classes == ["bus", "train"]


def test_a_split_without_class_folders_does_not_shift_the_labels(tmp_path):
    make(tmp_path, "train/n1/1.jpg", "train/n2/1.jpg", "val/images/2.jpg")
    assert open_source(tmp_path, "train").classes == ["n1", "n2"]
    with pytest.raises(BenchlibError, match="shares no class"):
        open_source(tmp_path, "val")


@pytest.mark.parametrize(
    ("names", "split", "message"),
    [
        (["1.jpg", "2.jpg"], "train", "2 images are not in class folders"),
        (["train/1.jpg", "val/2.jpg"], "train", "not in class folders"),
        (["a/notes.txt"], "train", "holds no images"),
        (["train/a/1.jpg"], "val", "no split='val', only: train"),
    ],
)
def test_an_unusable_tree_says_why(tmp_path, names, split, message):
    with pytest.raises(BenchlibError, match=message):
        open_source(make(tmp_path, *names), split)


def test_a_copy_keeps_the_fingerprint_and_an_edit_changes_the_stamp(tree, tmp_path):
    copy = shutil.copytree(tree, tmp_path / "copy")
    before = open_source(copy, "train")
    assert fingerprint_of(before) == fingerprint_of(open_source(tree, "train"))
    assert before.stamp == open_source(copy, "train").stamp

    file = copy / before.relative_name(3)
    stat, data = file.stat(), bytearray(file.read_bytes())
    data[-20] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # same size, same date
    assert open_source(copy, "train").stamp != before.stamp
    assert fingerprint_of(open_source(copy, "train")) != fingerprint_of(open_source(tree, "train"))
