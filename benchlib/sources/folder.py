"""One scan of a class-folder tree, which every backend shares so that all agree on files and labels."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image

from benchlib.errors import BenchlibError
from benchlib.progress import Bar
from benchlib.sources.image_files import ImageFiles
from benchlib.sources.options import SPLIT_FOLDERS, SPLIT_NAMES
from benchlib.sources.remote.path import RemotePath

_USUAL_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".gif")
# Pillow recognises these, but has no decoder of its own for them.
_UNREADABLE_KINDS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")


def visible_entries(folder: Any) -> list[Any]:
    """Each has a `name` and `is_dir()`."""
    try:
        with nullcontext(folder.iterdir()) if isinstance(folder, RemotePath) else os.scandir(folder) as found:
            visible: list[Any] = [
                e for e in found if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_FILES
            ]
    except OSError as error:
        raise BenchlibError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error
    return sorted(visible, key=lambda entry: entry.name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


@cache
def _pillow_extensions() -> tuple[str, ...]:
    """Without those of other packages' plugins, which a worker process might not have imported."""
    return tuple(
        extension
        for extension, kind in Image.registered_extensions().items()
        if kind == "MPO"
        or (
            kind in Image.OPEN
            and Image.OPEN[kind][0].__module__.startswith("PIL.")
            and kind not in _UNREADABLE_KINDS
        )
    )


def has_image_extension(name: str) -> bool:
    return name.lower().endswith(_USUAL_EXTENSIONS) or name.lower().endswith(_pillow_extensions())


def _is_image(entry: os.DirEntry[str]) -> bool:
    return has_image_extension(entry.name) and not _is_folder(entry)


def subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in visible_entries(folder) if _is_folder(entry)]


def _images_below(root: Path, name: str, above: frozenset[Path], others: Counter[str]) -> Iterator[str]:
    """The images in `root/name` at any depth. A link back to a folder `above` it is not followed.

    Other files are counted in `others`, by their extension.
    """
    real = (root / name).resolve()
    if real in above:
        return
    folders = []
    for entry in visible_entries(root / name):
        if _is_image(entry):
            yield os.path.join(name, entry.name)
        elif _is_folder(entry):
            folders.append(os.path.join(name, entry.name))
        else:
            others[os.path.splitext(entry.name)[1].lower() or "no extension"] += 1
    for folder in folders:
        yield from _images_below(root, folder, above | {real}, others)


def _files_text(counts: Counter[str]) -> str:
    kinds = ", ".join(f"{count:,} with {extension}" for extension, count in counts.most_common(5))
    return f"{counts.total():,} other file{'s' * (counts.total() > 1)} ({kinds})"


def _scanned(
    folder: Path, classes: list[str], present: Mapping[str, int], above: Iterable[Path], exif: bool
) -> tuple[ImageFiles, str]:
    """`present` has the label for each subfolder. Also returns what was passed over, in words."""
    others = Counter[str]()
    if isinstance(folder, RemotePath):
        folder.list_all()

    def files() -> Iterator[tuple[str, int]]:
        with Bar("Scanning", None, " files") as bar:
            for name, label in present.items():
                for file in _images_below(folder, name, frozenset(above), others):
                    bar.update()
                    yield file, label

    samples = ImageFiles(folder, files(), classes, exif=exif)
    if others and len(samples):
        warnings.warn(f"Taking the images in {folder}, and passing over {_files_text(others)}.", stacklevel=3)
    return samples, f", only {_files_text(others)}" if others else ""


def warn_if_all_are_training_images(root: Path, split: str) -> None:
    if split != "train" and not re.search("val|test", root.name, re.IGNORECASE):
        warnings.warn(
            f"{root} has no split folders, so split={split!r} gives the same images as split='train'. To "
            "evaluate on others, give val_fraction, or put them into train/ and val/.",
            stacklevel=3,
        )


def _splits(root: Path) -> dict[str, Path]:
    """The split folders by lower-case name. Empty when `root` holds classes, one of which may be "train"."""
    folders = subfolders(root)
    splits = {name.lower(): root / name for name in folders if name.lower() in SPLIT_NAMES}
    others = [name for name in folders if name.lower() not in SPLIT_NAMES]
    with_classes = [path for path in splits.values() if subfolders(path)]
    if not others or len(with_classes) > 1:
        return splits
    if not with_classes:
        return {}
    if not any(any(_images_below(root, name, frozenset(), Counter())) for name in others):
        return splits
    warnings.warn(
        f"Taking {with_classes[0]} for a class, since {others[0]} beside it is no split. "
        "If it is a split, give that folder as the source.",
        stacklevel=2,
    )
    return {}


def _split_folder(root: Path, splits: dict[str, Path], split: str) -> Path:
    folder = next((splits[name] for name in SPLIT_FOLDERS[split] if name in splits), None)
    if folder is None:
        found = ", ".join(path.name for path in splits.values())
        raise BenchlibError(f"{root} has no folder for split={split!r}, only: {found}. Choose another split.")
    return folder


def _folder_and_classes(root: Path, split: str) -> tuple[Path, list[str]]:
    splits = _splits(root)
    if not splits:
        warn_if_all_are_training_images(root, split)
        return root, subfolders(root)
    folder = _split_folder(root, splits, split)
    # Classes are numbered over all splits, so that one missing from val does not shift the others. A split
    # that shares none with train (such as val/images/) is not in class folders, and has no say.
    found_in = {path: set(subfolders(path)) for path in splits.values()}
    train = next((found_in[splits[name]] for name in SPLIT_FOLDERS["train"] if name in splits), None)
    related = {path: names for path, names in found_in.items() if not train or names & train}
    if folder not in related and found_in[folder]:
        raise BenchlibError(
            f"{folder} shares no class with the training folder, so its labels would mean nothing. "
            "Sort its images into the same class folders, or give it as the source."
        )
    return folder, sorted(set().union(*related.values()))


def scan(root: Path, split: str, *, exif: bool = True) -> ImageFiles:
    folder, classes = _folder_and_classes(root, split)
    here = set(subfolders(folder))
    present = {name: label for label, name in enumerate(classes) if name in here}
    above = {folder.resolve(), *folder.resolve().parents, root.resolve()}
    samples, passed_over = _scanned(folder, classes, present, above, exif)
    loose = sum(map(_is_image, visible_entries(folder)))
    if not len(samples):
        cause = (
            f"its {loose:,} images are not in class folders" if loose else f"it holds no images{passed_over}"
        )
        raise BenchlibError(
            f"Cannot load {folder}: {cause}. Put images in one folder per class, as in "
            f"{folder.name}/cat/1.jpg." + " To load them without labels, pass unlabelled=True." * bool(loose)
        )
    if loose:
        warnings.warn(f"Leaving out {loose:,} images in {folder} that are in no class folder.", stacklevel=2)
    return samples


def scan_unlabelled(root: Path, split: str, *, exif: bool = True) -> ImageFiles:
    """Every image of the split, at any depth, as one class."""
    splits = _splits(root)
    if not splits:
        warn_if_all_are_training_images(root, split)
    folder = _split_folder(root, splits, split) if splits else root
    samples, passed_over = _scanned(folder, ["unlabelled"], {"": 0}, folder.resolve().parents, exif)
    if not len(samples):
        raise BenchlibError(f"Cannot load {folder}: it holds no images{passed_over}.")
    return samples
