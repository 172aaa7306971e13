"""Writes small copies of the named datasets, each in its original format."""

import io
import pickle
import struct
import tarfile

import numpy as np
import scipy.io

COUNT = 20


def pixels_for(name, train):
    """Smooth, since some backends resample. The red or gray level names the sample."""
    side, channels = (28, 1) if "mnist" in name else (32, 3)
    pixels = np.empty((COUNT, side, side, channels), np.uint8)
    pixels[...] = np.linspace(30, 220, side)[None, :, None, None]
    pixels[..., 0] = (20 + 10 * np.arange(COUNT) + 5 * train)[:, None, None]
    pixels[..., 2:] = np.linspace(30, 220, side)[None, None, :, None]
    return pixels


def labels_for(name):
    return np.arange(COUNT) * (7 if name == "cifar100" else 3) % (100 if name == "cifar100" else 10)


def _write_idx(root, name, train):
    folder, stem = (
        root / {"mnist": "MNIST", "fashionmnist": "FashionMNIST"}[name] / "raw",
        "train" if train else "t10k",
    )
    folder.mkdir(parents=True, exist_ok=True)
    images = struct.pack(">4I", 2051, COUNT, 28, 28) + pixels_for(name, train).tobytes()
    (folder / f"{stem}-images-idx3-ubyte").write_bytes(images)
    labels = struct.pack(">2I", 2049, COUNT) + labels_for(name).astype(np.uint8).tobytes()
    (folder / f"{stem}-labels-idx1-ubyte").write_bytes(labels)


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


def _write_cifar(root, name):
    def batch(train, part=slice(None)):
        data = pixels_for(name, train).transpose(0, 3, 1, 2).reshape(COUNT, -1)[part]
        return {
            "data": data,
            "labels" if name == "cifar10" else "fine_labels": labels_for(name)[part].tolist(),
        }

    if name == "cifar10":
        folder, meta = "cifar-10-batches-py", {"batches.meta": {"label_names": [f"c{n}" for n in range(10)]}}
        files = {f"data_batch_{n + 1}": batch(True, slice(4 * n, 4 * n + 4)) for n in range(5)}
        files["test_batch"] = batch(False)
    else:
        folder, meta = "cifar-100-python", {"meta": {"fine_label_names": [f"c{n}" for n in range(100)]}}
        files = {"train": batch(True), "test": batch(False)}
    members = {f"{folder}/{file}": pickle.dumps(content) for file, content in (files | meta).items()}
    write_tar(root / f"cifar-{name[5:]}-python.tar.gz", members)


def write_small_datasets(root):
    root.mkdir(exist_ok=True)
    for train in (True, False):
        _write_idx(root, "mnist", train)
        _write_idx(root, "fashionmnist", train)
        digits = np.where(labels_for("svhn") == 0, 10, labels_for("svhn"))  # SVHN calls the digit 0 class 10
        content = {"X": pixels_for("svhn", train).transpose(1, 2, 3, 0), "y": digits[:, None]}
        scipy.io.savemat(root / f"{'train' if train else 'test'}_32x32.mat", content)
    _write_cifar(root, "cifar10")
    _write_cifar(root, "cifar100")
    return root
