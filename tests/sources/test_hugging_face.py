import datasets
import numpy as np
import pytest
from PIL import Image

import benchlib
from benchlib import BenchlibError
from tests.support import CLASSES, COUNT, SMALL, epoch_of, label_of, stored


@pytest.fixture(params=["bytes", "paths"])
def table(request, tree):
    paths = sorted(tree.rglob("*.jpg"), key=lambda path: path.name)
    images = [{"bytes": path.read_bytes()} if request.param == "bytes" else str(path) for path in paths]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=CLASSES))
    return datasets.Dataset.from_dict({"image": images, "label": [*map(label_of, range(COUNT))]}, features)


def test_a_dataset_gives_its_own_rows(table):
    chosen = table.shuffle(seed=0).select(range(3, 15))
    images, labels = stored(chosen)
    assert labels == list(chosen["label"])
    assert all(np.array_equal(image, row["image"]) for image, row in zip(images, chosen, strict=True))
    with benchlib.load(chosen, recipe=SMALL) as loader:
        assert (loader.backend, loader.classes) == ("native", CLASSES)


def test_splits_in_memory_on_disk_and_converted(table, tmp_path):
    splits = datasets.DatasetDict(train=table.select(range(5, COUNT)), validation=table.select(range(5)))
    splits.save_to_disk(tmp_path / "saved")
    benchlib.convert(splits, tmp_path / "copy.h5", split="val")
    for source in (splits, tmp_path / "saved", tmp_path / "saved" / "validation", tmp_path / "copy.h5"):
        with benchlib.load(source, split="val", recipe=SMALL) as loader:
            assert (epoch_of(loader), loader.classes) == (list(range(5)), CLASSES)
    with benchlib.load(splits, recipe=SMALL, backend="pytorch", workers=1) as loader:
        assert sorted(epoch_of(loader)) == list(range(5, COUNT))
    assert benchlib.verify(splits, image_size=16)
    with pytest.raises(BenchlibError, match="has no split='test'"):
        benchlib.load(splits, split="test")


def test_text_labels_are_numbered_over_all_splits(table):
    named = table.remove_columns("label").add_column("kind", [CLASSES[label_of(n)] for n in range(COUNT)])
    splits = datasets.DatasetDict(train=named.select(range(20)), test=named.select(range(20, COUNT)))
    with benchlib.load(splits, split="test", y="kind", recipe=SMALL) as loader:
        assert epoch_of(loader) == [20, 21, 22]


def test_two_datasets_are_told_apart(table, tmp_path):
    train, val = table.select(range(5, COUNT)), table.select(range(5))
    with benchlib.load(train, recipe=SMALL), benchlib.load(val, split="val", recipe=SMALL) as loader:
        assert epoch_of(loader) == list(range(5))
    benchlib.convert(train, tmp_path / "copy.h5")
    with pytest.raises(BenchlibError, match="overwrite=True"):
        benchlib.convert(val, tmp_path / "copy.h5")


def test_with_a_collate_function_it_is_a_dataset(table):
    with benchlib.load(table, collate_fn=list, shuffle=False, workers=1) as loader:
        (rows,) = loader
    assert isinstance(rows[3]["image"], Image.Image)
    assert rows[3] == table[3]


def test_what_cannot_be_read_is_named(table):
    holed = table.add_item({"image": None, "label": 0})
    with pytest.raises(BenchlibError, match=f"row {COUNT} of the Dataset"):
        stored(holed)
    with pytest.warns(UserWarning, match=f"row {COUNT}"):
        assert len(stored(holed, on_error="skip")[1]) == COUNT
    with pytest.raises(BenchlibError, match="Choose with x="):
        benchlib.load(
            datasets.concatenate_datasets(
                [table, table.select_columns("image").rename_column("image", "b")], axis=1
            )
        )
    with pytest.raises(BenchlibError, match="has a transform"):
        benchlib.load(datasets.DatasetDict(train=table).with_transform(dict))
