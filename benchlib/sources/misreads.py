"""Signs that a source was read otherwise than its owner meant."""

import re
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

from benchlib.errors import BenchlibError
from benchlib.sources.decode import has_16_bits
from benchlib.sources.image_files import ImageFiles
from benchlib.sources.samples import Samples, spread

_TABLES = (".csv", ".tsv", ".parquet", ".jsonl", ".xlsx")
_NO_CLASS_NAME = re.compile(
    r"(?<![a-z])(images?|imgs?|photos?|pictures?|jpe?gs?|pngs?|data|train|test)(?![a-z])", re.I
)
_MAY_HAVE_16_BITS = (".png", ".tif", ".tiff", ".pgm", ".ppm", ".pnm")
_FILES_LOOKED_AT = 64
_DARK = 64  # of 255, which is the most that 14 bits of 16 reach
_FEW_SAMPLES = 3  # fewer may well have a class each


def check_class_folders(files: ImageFiles, root: Path) -> None:
    """Folders such as images/ beside a table of labels are no classes."""
    tables = [
        str(path)
        for folder in {root, files.path}
        for path in sorted(folder.iterdir())
        if path.suffix.lower() in _TABLES
    ]
    containers = [name for name in files.classes if _NO_CLASS_NAME.search(name)]
    in_table = f" The labels may be in {', '.join(tables[:3])}. If so, give that as the source." * bool(
        tables
    )
    remedy = "Put the images in one folder per class, or pass unlabelled=True if they have none."
    if len(files.classes) == 1:
        below = {Path(files.relative_name(i)).parts[1:-1][:1] for i in spread(len(files), _FILES_LOOKED_AT)}
        if len(below) > 1:
            remedy = (
                f"If the folders in it are the classes, give {files.path / files.classes[0]} as the source."
            )
        finding = f"{files.path} has only one class, {files.classes[0]!r}.{in_table} {remedy}"
        if tables and containers:
            raise BenchlibError(finding)
        warnings.warn(finding, stacklevel=2)
    elif tables and 2 * len(containers) >= len(files.classes):
        warnings.warn(
            f"The classes of {files.path} are {', '.join(files.classes[:5])}.{in_table} {remedy}",
            stacklevel=2,
        )


def check_brightness(files: ImageFiles) -> None:
    """Cameras and microscopes store 10 to 14 bits in 16, and nothing in the file says so."""
    for index in spread(len(files), _FILES_LOOKED_AT).tolist():
        name = files.name(index)
        with suppress(Exception):  # a bad file is named when it is loaded
            if not (name.lower().endswith(_MAY_HAVE_16_BITS) and has_16_bits(files.file(index))):
                continue
            if not 0 < (brightest := np.asarray(files.image(index)).max()) <= _DARK:
                continue
            break
    else:
        return
    warnings.warn(
        f"{name} comes out nearly black, at most {brightest} of 255, because 16-bit images are scaled from "
        "0 to 65,535. If your images use only some of those bits, stretch them to that range or to 8 bits.",
        stacklevel=2,
    )


def check_labels(samples: Samples) -> None:
    """For a file, in which the wrong dataset or field may have been taken for the labels."""
    if samples.targets.kind != "class":
        return
    distinct, where = np.unique(samples.labels), f"The labels {samples.y} in {samples.path}"
    others = f" If they are the wrong ones, choose with y= from: {', '.join(samples.other_columns)}."
    if (
        len(samples) >= _FEW_SAMPLES
        and len(distinct) in (1, len(samples))
        and samples.classes != ["unlabelled"]
    ):
        finding = (
            "are all the same" if len(distinct) == 1 else "give each image a class of its own, as ids would"
        )
        warnings.warn(f"{where} {finding}.{others * bool(samples.other_columns)}", stacklevel=2)
    if distinct[0] < 0:
        count = np.count_nonzero(samples.labels < 0)
        warnings.warn(
            f"{where} are negative, and so in no class, for {count:,} images. They stay so.", stacklevel=2
        )
