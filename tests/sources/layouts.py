"""Writes one small dataset in any format. Each sample is a flat picture whose gray level is its number."""

import io
import json
import tarfile
import warnings
from typing import NamedTuple

import h5py
import numpy as np
import pandas as pd
from PIL import Image

import benchlib
from benchlib.data.formats.source import open_source
from tests.support import encoded, put


class Sample(NamedTuple):
    number: int
    split: str  # as it is spelt on disk
    label: str
    below: str = ""  # further folders inside its class
    name: str = "{}.png"

    @property
    def file(self):
        return f"{self.below}{self.name.format(self.number)}"


PETS = [
    *(Sample(n, "train", label) for n, label in enumerate(["ant", "bee", "cow", "cow"], 1)),
    *(Sample(n, "val", label) for n, label in enumerate(["ant", "cow", "cow"], 5)),
]


def picture(number):
    return encoded(Image.new("RGB", (8, 8), (number,) * 3), "PNG")


def write_files(root, *names):
    for number, name in enumerate(names, 1):
        put(root / name, picture(number))
    return root


def write_tar(path, members):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            data = data if isinstance(data, bytes) else data.encode()
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return put(path, content.getvalue())


def write_parquet(path, samples, **columns):
    images = [{"bytes": picture(sample.number), "path": f"{sample.number}.png"} for sample in samples]
    labels = {"label": [sample.label for sample in samples]}
    return put(path, pd.DataFrame({"image": images, **labels, **columns}).to_parquet())


def write_hdf5(path, samples, group="", **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "a") as file:
        file[f"{group}images"] = np.array([np.full((8, 8, 3), s.number, np.uint8) for s in samples])
        for name, cells in {"label": [sample.label for sample in samples], **columns}.items():
            file[group + name] = cells
    return path


def frame_of(samples, images):
    for sample in samples:
        put(images / sample.file, picture(sample.number))
    return pd.DataFrame({"file": [s.file for s in samples], "label": [s.label for s in samples]})


def by_split(samples):
    splits = dict.fromkeys(sample.split for sample in samples)
    return {split: [sample for sample in samples if sample.split == split] for split in splits}


def in_webdataset(samples):
    members = {}
    for sample in samples:
        members[sample.file] = picture(sample.number)
        members[f"{sample.file.rpartition('.')[0]}.json"] = json.dumps({"label": sample.label})
    return members


def in_folders(samples, pattern):
    return {pattern.format(**s._asdict(), file=s.file): picture(s.number) for s in samples}


def _tree(root, samples, pattern):
    for name, content in in_folders(samples, pattern).items():
        put(root / name.lstrip("/"), content)
    return root


def _each_split(write):
    """The source is then the folder that holds them."""

    def write_all(root, samples):
        for split, some in by_split(samples).items():
            write(root, split, some)
        return root

    return write_all


def _siblings(name, write):
    """The source is then each split's own file or folder."""

    def write_all(root, samples):
        paths = {split: root / name.format(split) for split in by_split(samples)}
        for split, some in by_split(samples).items():
            write(paths[split], some)
        return paths

    return write_all


def _table(path, samples):
    frame_of(samples, path.parent).to_csv(path, index=False)


def _one_table(root, samples):
    frame_of(samples, root / "images").assign(split=[s.split for s in samples]).to_csv(root / "labels.csv")
    return root / "labels.csv"


def _table_of_paths(root, samples):
    frame_of([s._replace(below=f"{s.split}/{s.below}") for s in samples], root).to_csv(root / "labels.csv")
    return root / "labels.csv"


def _converted(path, samples):
    """From a folder that knows no other split, so that the copy has only its own classes."""
    with warnings.catch_warnings(action="ignore"):  # of a single class
        alone = _tree(path.parent.with_name("originals") / str(samples[0].number), samples, "{label}/{file}")
        benchlib.convert(alone, path, size=None, workers=0, classes=sorted({s.label for s in samples}))


def _groups(root, samples):
    for split, some in by_split(samples).items():
        write_hdf5(root / "set.h5", some, f"{split}/")
    return root / "set.h5"


LAYOUTS = {
    "folders": lambda root, samples: _tree(root, samples, "{split}/{label}/{file}"),
    "wrapped folders": lambda root, samples: _tree(root, samples, "set/{split}/{split}/{label}/{file}"),
    "class before split": lambda root, samples: _tree(root, samples, "{label}/{split}/{file}"),
    "sibling folders": _siblings("seg_{}", lambda path, some: _tree(path, some, "{label}/{file}")),
    "one tar": lambda root, s: write_tar(root / "set.tar", in_folders(s, "./set/{split}/{label}/{file}")),
    "tars of folders": _each_split(
        lambda root, split, some: write_tar(root / f"{split}.tar", in_folders(some, "{label}/{file}"))
    ),
    "webdataset": _each_split(
        lambda root, split, some: write_tar(root / f"{split}-0.tar", in_webdataset(some))
    ),
    "sibling tars": _siblings("{}/000.tar", lambda path, some: write_tar(path, in_webdataset(some))),
    "one parquet": lambda root, s: write_parquet(root / "set.parquet", s, split=[one.split for one in s]),
    "parquet shards": _each_split(lambda root, split, s: write_parquet(root / f"data/{split}-0.parquet", s)),
    "sibling parquet": _siblings("pets_{}.parquet", write_parquet),
    "one table": _one_table,
    "table of paths": _table_of_paths,
    "sibling tables": _siblings("{}.csv", _table),
    "metadata": _each_split(
        lambda root, split, some: _table(root / split / "metadata.csv", [s._replace(below="") for s in some])
    ),
    "one hdf5": lambda root, s: write_hdf5(root / "set.h5", s, split=[one.split for one in s]),
    "hdf5 groups": _groups,
    "sibling hdf5": _siblings("{}.h5", write_hdf5),
    **{
        f"converted {kind}": _siblings(f"{{}}.{kind}", _converted)
        for kind in ("h5", "beton", "tar", "parquet", "litdata")
    },
}


def read(source, split=None, **options):
    """The label of each picture by its number, and the classes."""
    samples = open_source(source, split, **options).in_use()
    numbers = [int(samples.array(index)[0, 0, 0]) for index in range(len(samples))]
    assert len(set(numbers)) == len(numbers)
    return dict(zip(numbers, samples.labels.tolist(), strict=True)), samples.classes
