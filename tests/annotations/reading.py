"""Loads annotated sources as they are stored, and writes small ones."""

import json

import numpy as np
import torch
from PIL import Image

import benchlib
from tests.support import coded_picture

AS_STORED = {"recipe": "none", "dtype": "uint8", "shuffle": False, "workers": 0}


def samples_of(source, **options):
    """Every image with its target."""
    with benchlib.load(source, **AS_STORED | options) as loader:
        return [pair for images, targets, *_ in loader for pair in zip(images, targets, strict=True)]


def targets_of(source, **options):
    return [target for _, target in samples_of(source, **options)]


def assert_equal(one, other):
    assert type(one) is type(other)
    if isinstance(one, dict):
        assert one.keys() == other.keys()
        assert_equal([one[key] for key in one], [other[key] for key in one])
    elif isinstance(one, list | tuple):
        for pair in zip(one, other, strict=True):
            assert_equal(*pair)
    else:
        assert torch.equal(one, other) if torch.is_tensor(one) else one == other


def save(path, picture, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path, **options)
    return path


def mask(value, width=48, height=40, dtype=np.uint8):
    values = np.zeros((height, width), dtype)
    values[5:20, 8:30] = value
    return values


def write_coco(folder, boxes, size=(48, 40), name="a.json", **image_options):
    """One image with these boxes, and one without any."""
    for number in (1, 2):
        save(folder / f"{number}.jpg", coded_picture(number), **image_options)
    images = [{"id": n, "file_name": f"{n}.jpg", "width": size[0], "height": size[1]} for n in (1, 2)]
    objects = [{"id": n, "image_id": 1, "category_id": 3, "bbox": box} for n, box in enumerate(boxes)]
    content = {"images": images, "annotations": objects, "categories": [{"id": 3, "name": "cat"}]}
    (folder / name).write_text(json.dumps(content))
    return folder / name
