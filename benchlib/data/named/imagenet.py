"""Finds ImageNet's class folders, and unpacks its archives into them where there are none."""

from pathlib import Path

from torchvision.datasets import imagenet

from benchlib.base.cache import locked
from benchlib.base.errors import BenchlibError
from benchlib.base.system import atomic
from benchlib.data.named.small_datasets import LOCK_FILE
from benchlib.data.split_words import says_only_a_split, side_of


def _archives(root: Path, train: bool) -> list[Path]:
    return [root / imagenet.ARCHIVE_META[part][0] for part in (["train"] if train else ["val", "devkit"])]


def _split_folder(root: Path, train: bool) -> Path | None:
    """Returns a split's folder. ImageNet's test labels are not public, so `val` and `test` are one split."""
    folders = sorted(path for path in root.iterdir() if says_only_a_split(path.name)) if root.is_dir() else []
    wanted = ("train",) if train else ("val", "test")
    return next(
        (path for side in wanted for path in folders if side_of(path.name) == side and path.is_dir()), None
    )


def _home(root: Path, train: bool) -> Path | None:
    below = [path for path in root.iterdir() if path.name.lower() == "imagenet"] if root.is_dir() else []
    for folder in (*below, root):
        if _split_folder(folder, train) or all(path.is_file() for path in _archives(folder, train)):
            return folder
    return None


def on_disk(root: Path, train: bool) -> bool:
    return _home(root, train) is not None


def imagenet_folder(root: Path, train: bool) -> Path:
    """Returns the folder of one split, which lies in `root` or in imagenet/ within it."""
    home, split = _home(root, train), "train" if train else "val"
    if home is None:
        raise BenchlibError(
            f"ImageNet is not in {root}, and cannot be downloaded without an account at image-net.org. Put "
            f"its class folders in {root / split}, or these files in place:"
            + "".join(f"\n  {path}" for path in _archives(root, train))
        )
    if not _split_folder(home, train):
        with locked(home / LOCK_FILE):
            if not _split_folder(home, train):
                _unpack(home, split)
    return _split_folder(home, train) or home / split


def _unpack(home: Path, split: str) -> None:
    print(f"benchlib: unpacking ImageNet into {home / split}, once")
    try:
        with atomic(home / split) as unfinished:  # half a folder must never pass for the dataset
            if split == "train":
                imagenet.parse_train_archive(home, folder=unfinished.name)
            else:
                imagenet.parse_devkit_archive(home)
                imagenet.parse_val_archive(home, folder=unfinished.name)
    except RuntimeError as error:
        raise BenchlibError(f"Cannot unpack ImageNet: {error}") from error
