"""Reads the five small named datasets through torchvision, and downloads them where they are absent."""

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torchvision import datasets
from torchvision.datasets.utils import download_url, extract_archive

from benchlib.base.cache import locked
from benchlib.base.errors import BenchlibError
from benchlib.base.system import scratch
from benchlib.data.arrays import Arrays
from benchlib.data.named.catalogue import DATASETS
from benchlib.data.named.cifar import read_cifar
from benchlib.data.targets import Targets

_DOWNLOAD_TIMEOUT_S = 30

LOCK_FILE = ".benchlib.lock"


@dataclass(frozen=True)
class _Download:
    file: Path
    urls: list[str]
    md5: str
    gives: list[Path]  # what torchvision reads, which is the file itself unless that is an archive

    @property
    def unpacked(self) -> bool:
        return all(path.is_file() for path in self.gives)


def _torchvision_class(name: str) -> Any:
    return getattr(datasets, DATASETS[name].name)


def _downloads(name: str, root: Path, train: bool) -> list[_Download]:
    """Returns the files that one split needs."""
    kind = _torchvision_class(name)
    if name == "svhn":
        url, file, md5 = kind.split_list["train" if train else "test"]
        return [_Download(root / file, [url], md5, [root / file])]
    if name.startswith("cifar"):
        parts = [file for file, _ in (kind.train_list if train else kind.test_list)] + [kind.meta["filename"]]
        gives = [root / kind.base_folder / part for part in parts]
        return [_Download(root / kind.filename, [kind.url], kind.tgz_md5, gives)]
    raw = root / kind.__name__ / "raw"
    return [
        _Download(raw / file, [mirror + file for mirror in kind.mirrors], md5, [raw / Path(file).stem])
        for file, md5 in kind.resources
        if file.startswith("train") == train
    ]


def on_disk(name: str, root: Path, train: bool) -> bool:
    return all(part.unpacked or part.file.is_file() for part in _downloads(name, root, train))


def _fetch(part: _Download) -> str | None:
    """Returns what went wrong."""
    problem, before = None, socket.getdefaulttimeout()
    part.file.parent.mkdir(parents=True, exist_ok=True)
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_S)  # torchvision would wait for ever behind a firewall
    try:
        for url in part.urls:
            try:
                with scratch(part.file) as unfinished:
                    download_url(url, unfinished.parent, unfinished.name, part.md5)
                    unfinished.replace(part.file)
                return None
            except Exception as error:  # urllib, http and torchvision each have their own
                problem = str(error)
    finally:
        socket.setdefaulttimeout(before)
    return problem


def _unpack(part: _Download) -> None:
    with scratch(part.file) as folder:
        folder.mkdir()
        try:
            extract_archive(part.file, folder)
        except Exception as error:
            raise BenchlibError(f"Cannot unpack {part.file}: {error}. Download it again.") from error
        for file in [path for path in folder.rglob("*") if path.is_file()]:
            dest = part.file.parent / file.relative_to(folder)
            dest.parent.mkdir(exist_ok=True)
            if not dest.exists():
                file.replace(dest)


def _prepare(name: str, root: Path, parts: list[_Download]) -> None:
    with locked(root / LOCK_FILE):
        absent = [part for part in parts if not part.unpacked and not part.file.is_file()]
        if problem := next(filter(None, map(_fetch, absent)), None):
            wanted = "".join(f"\n  {p.file}  from  {p.urls[0]}" for p in absent if not p.file.is_file())
            raise BenchlibError(
                f"{DATASETS[name].name} is not in {root}, and downloading it failed ({problem}). "
                f"Put these files in place, or give the root= that has them:{wanted}"
            )
        for part in parts:
            if not part.unpacked:
                _unpack(part)


def _read(name: str, root: Path, train: bool) -> tuple[np.ndarray, np.ndarray, list[str]]:
    # Downloads are checked against torchvision's checksums. Files that are already there are the user's
    # own, such as a subset or a single split, and are taken as they are.
    kind = _torchvision_class(name)
    unchecked: dict[str, Any] = dict.fromkeys(("_check_integrity", "_check_exists"), lambda self: True)
    if name.startswith("cifar"):
        return read_cifar(root / kind.base_folder, kind.train_list if train else kind.test_list, kind.meta)
    reader = type(kind.__name__, (kind,), unchecked)
    if name == "svhn":
        data = reader(root, split="train" if train else "test")
        return np.moveaxis(data.data, 1, -1), np.atleast_1d(data.labels), [str(digit) for digit in range(10)]
    data = reader(root, train=train)
    pixels = np.asarray(data.data)
    return pixels.reshape(*pixels.shape[:3], -1), np.asarray(data.targets), list(data.classes)


def open_small(name: str, root: Path, train: bool) -> Arrays:
    parts = _downloads(name, root, train)
    if not all(part.unpacked for part in parts):
        _prepare(name, root, parts)
    where = ", ".join(str(path) for part in parts for path in part.gives)
    try:
        pixels, labels, classes = _read(name, root, train)
        if not 0 < len(pixels) == len(labels):
            raise ValueError(f"there are {len(pixels):,} images and {len(labels):,} labels")
        if pixels.dtype != np.uint8 or labels.min() < 0 or labels.max() >= len(classes):
            raise ValueError("the pixels or labels are out of range")
    except Exception as error:  # a damaged pickle or MATLAB file can raise anything
        raise BenchlibError(
            f"Cannot read {DATASETS[name].name} from {where}: {error or type(error).__name__}. "
            "Delete what is damaged, to have it downloaded again."
        ) from error
    return Arrays(root / DATASETS[name].name, pixels, Targets.of_classes(labels, classes))


def known_classes(name: str) -> list[str]:
    """Class names where the dataset's own files are absent."""
    listed = getattr(_torchvision_class(name), "classes", None)
    return list(listed or map(str, range(DATASETS[name].classes)))
