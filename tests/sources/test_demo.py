import numpy as np
from PIL import Image

from benchlib.data.formats.source import open_source
from benchlib.data.named import demo


def generate(cache, monkeypatch):
    monkeypatch.setenv("BENCHLIB_CACHE", str(cache))
    monkeypatch.setattr(demo, "PER_CLASS", {"train": 6, "val": 1})
    return demo.demo_folder()


def test_the_demo_set_is_deterministic_and_resembles_imagenet(tmp_path, monkeypatch):
    one, other = (open_source(generate(tmp_path / name, monkeypatch), "train") for name in "ab")
    files = [one.encoded(i) for i in range(len(one))]
    assert files == [other.encoded(i) for i in range(len(other))]
    assert len(set(files)) == 60
    assert 95_000 < np.mean([len(file) for file in files]) < 130_000
    assert np.median([Image.open(one.name(i)).size for i in range(60)], axis=0).tolist() == [500, 375]

    val = open_source(one.path.parent, "val")
    assert val.classes == one.classes == sorted(demo.PHOTOS)
    assert not {val.encoded(i) for i in range(10)} & set(files)
