"""One scan of a class-folder tree, which every backend shares so that all agree on files and labels."""

import os
import re
import warnings
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from benchlib.errors import BenchlibError
from benchlib.progress import Bar
from benchlib.sources.decode import BadImage, decode
from benchlib.sources.local_files import changed
from benchlib.sources.samples import Samples, digest, spread

_USUAL_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp", ".gif")
# Pillow recognises these, but has no decoder of its own for them.
_UNREADABLE_KINDS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")

# The folders that serve each split, best first.
SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "test", "testing"),
    "test": ("test", "testing", "val", "valid", "validation"),
}
_SPLIT_NAMES = {name for names in SPLIT_FOLDERS.values() for name in names}


class ImageFiles(Samples):
    """Image files under `path`. Names are packed in arrays, so forked workers share rather than copy them."""

    format = "files"
    reads = "original files"

    def __init__(
        self,
        path: Path,
        files: Iterable[tuple[str, int]],
        classes: list[str],
        *,
        exif: bool = True,
        channels: int = 3,
    ) -> None:
        """`files` gives each file's name below `path`, and its label."""
        self.path, self.classes, self.exif, self.channels = path, classes, exif, channels
        names, ends, labels, stats = bytearray(), array("q", [0]), array("q"), array("q")
        for name, label in files:
            names += os.fsencode(name)
            ends.append(len(names))
            labels.append(label)
            try:
                stat = os.stat(os.path.join(path, name))
                stats.extend((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
            except OSError:  # a dangling link stays in, to be named or skipped like any unreadable file
                stats.extend((0, 0, 0))
        self.names, self.name_ends = bytes(names), np.array(ends)
        self.labels = np.array(labels, dtype=np.int64)
        self.disk_bytes = sum(stats[::3])
        self._versions = np.array(stats[::3]) + np.array(stats[1::3])
        # Copies of TIFFs from version 0.1.0 may hold misread pixels, and must not be found in the cache.
        rules = ["TIFF rules 2"] * (b".tif" in self.names.lower())
        self.stamp = digest(str(path), self.names, self.labels, stats.tobytes(), classes, exif, *rules)

    def relative_name(self, index: int) -> str:
        return os.fsdecode(self.names[self.name_ends[index] : self.name_ends[index + 1]])

    def name(self, index: int) -> str:
        return os.path.join(self.path, self.relative_name(index))

    def files(self) -> Iterator[str]:
        return map(self.name, range(len(self)))

    def encoded(self, index: int) -> bytes:
        try:
            with open(self.name(index), "rb") as file:
                return file.read()
        except OSError as error:
            raise BadImage(
                f"Cannot read {self.name(index)}: {error.strerror}. Restore or remove it."
            ) from error

    def image(self, index: int) -> Image.Image:
        return decode(self.encoded(index), self.name(index), exif=self.exif, channels=self.channels)

    def check_as_scanned(self, indices: np.ndarray) -> None:
        """For a decoder that must be given only files that were checked."""
        for index in indices.tolist():
            with suppress(OSError):  # the reader will name it
                stat = os.stat(self.name(index))
                if stat.st_size + stat.st_mtime_ns != self._versions[index]:
                    raise changed(self.name(index))

    def _only(self, indices: Iterable[int]) -> "ImageFiles":
        kept = ((self.relative_name(index), int(self.labels[index])) for index in indices)
        return ImageFiles(self.path, kept, self.classes, exif=self.exif, channels=self.channels)

    def sample(self, count: int) -> "ImageFiles":
        return self._only(spread(len(self), count).tolist())

    def without(self, bad: Iterable[int]) -> "ImageFiles":
        gone = set(bad)
        rest = self._only(index for index in range(len(self)) if index not in gone)
        rest.skipped = tuple(self.name(index) for index in sorted(gone))
        return rest


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            visible = [e for e in found if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_FILES]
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


def _is_image(entry: os.DirEntry[str]) -> bool:
    name = entry.name.lower()
    return (name.endswith(_USUAL_EXTENSIONS) or name.endswith(_pillow_extensions())) and not _is_folder(entry)


def _subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in _entries(folder) if _is_folder(entry)]


def _images_below(root: Path, name: str, above: frozenset[Path], others: Counter[str]) -> Iterator[str]:
    """The images in `root/name` at any depth. A link back to a folder `above` it is not followed.

    Other files are counted in `others`, by their extension.
    """
    real = (root / name).resolve()
    if real in above:
        return
    folders = []
    for entry in _entries(root / name):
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


def _warn_if_all_are_training_images(root: Path, split: str) -> None:
    if split != "train" and not re.search("val|test", root.name, re.IGNORECASE):
        warnings.warn(
            f"{root} has no split folders, so split={split!r} gives the same images as split='train'. To "
            "evaluate on others, put them into train/ and val/.",
            stacklevel=3,
        )


def _splits(root: Path) -> dict[str, Path]:
    """The split folders by lower-case name. Empty when `root` holds classes, one of which may be "train"."""
    folders = _subfolders(root)
    splits = {name.lower(): root / name for name in folders if name.lower() in _SPLIT_NAMES}
    others = [name for name in folders if name.lower() not in _SPLIT_NAMES]
    with_classes = [path for path in splits.values() if _subfolders(path)]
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
        _warn_if_all_are_training_images(root, split)
        return root, _subfolders(root)
    folder = _split_folder(root, splits, split)
    # Classes are numbered over all splits, so that one missing from val does not shift the others. A split
    # that shares none with train (such as val/images/) is not in class folders, and has no say.
    found_in = {path: set(_subfolders(path)) for path in splits.values()}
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
    here = set(_subfolders(folder))
    present = {name: label for label, name in enumerate(classes) if name in here}
    above = {folder.resolve(), *folder.resolve().parents, root.resolve()}
    samples, passed_over = _scanned(folder, classes, present, above, exif)
    loose = sum(map(_is_image, _entries(folder)))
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
        _warn_if_all_are_training_images(root, split)
    folder = _split_folder(root, splits, split) if splits else root
    samples, passed_over = _scanned(folder, ["unlabelled"], {"": 0}, folder.resolve().parents, exif)
    if not len(samples):
        raise BenchlibError(f"Cannot load {folder}: it holds no images{passed_over}.")
    return samples
