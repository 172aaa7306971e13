"""Masks that are image files: which belongs to which image, and the class numbers in one."""

import glob
import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath

import numpy as np

from benchlib.base.errors import BadImage, BenchlibError, listed
from benchlib.data.class_names import plain_spelling
from benchlib.data.decoding.decode import naming_errors, open_image
from benchlib.data.folder import has_image_extension, walk
from benchlib.data.split_words import sides_in

_ENDING = re.compile(r"[_.\- ][^\W\d_][^\W_]*$")  # as in aachen_000000_leftImg8bit
_SEPARATORS = "_.- "


def files_in(masks: str) -> list[str]:
    """Returns the path of each image in a folder, or that a pattern matches."""
    given = Path(masks).expanduser().absolute()
    if given.is_dir():
        found = [
            os.path.join(given, *path, name) for path, contents in walk(given) for name in contents.images
        ]
    else:
        found = [name for name in sorted(glob.glob(str(given), recursive=True)) if has_image_extension(name)]
    if not found:
        raise BenchlibError(
            f"masks={masks!r} has no images. Give their folder, a pattern, or a table's column."
        )
    return found


def _stem(path: str) -> str:
    return plain_spelling(os.path.splitext(os.path.basename(path))[0])


def _nearest(image: str, masks: Sequence[str]) -> list[str]:
    """Returns the masks whose folders are most like the image's, by their last names and their split."""
    folders = PurePath(image).parts[-2::-1]

    def likeness(mask: str) -> tuple[int, bool]:
        own = PurePath(mask).parts[-2::-1]
        shared = next((n for n, pair in enumerate(zip(own, folders, strict=False)) if pair[0] != pair[1]), 0)
        return shared, bool(set(sides_in("/".join(own[:2]))) & set(sides_in("/".join(folders[:2]))))

    best = max(map(likeness, masks))
    return [mask for mask in masks if likeness(mask) == best]


def paired(images: Sequence[str], masks: Sequence[str]) -> list[str | None]:
    """Returns each image's mask: the one with its name, or else with its name and an ending such as _mask."""
    by_stem = defaultdict[str, list[str]](list)
    for mask in masks:
        by_stem[_stem(mask)].append(mask)
    in_order, stems = sorted(by_stem), [*map(_stem, images)]
    own_stems = set(stems)
    endings = {match[0] if (match := _ENDING.search(stem)) else "" for stem in stems}
    shared_ending = endings.pop() if len(endings) == 1 else ""

    def starting_with(start: str) -> list[str]:
        found, place = [], bisect_left(in_order, start)
        while place < len(in_order) and (stem := in_order[place]).startswith(start):
            rest, place = stem[len(start) :], place + 1
            # img_1_2 is another image's, and img_1_mask is this one's.
            if not rest or (rest[0] in _SEPARATORS and rest[1:2].isalpha() and stem not in own_stems):
                found += by_stem[stem]
        return found

    result: list[str | None] = []
    for image, stem in zip(images, stems, strict=True):
        found = by_stem.get(stem) or starting_with(stem) or starting_with(stem.removesuffix(shared_ending))
        if len(found := _nearest(image, found) if len(found) > 1 else found) > 1:
            raise BenchlibError(
                f"Several masks fit {image}: {listed(found, 3)}. Give masks= a pattern that has just one, "
                "such as 'masks/**/*_labels.png'."
            )
        result.append(found[0] if found else None)
    return result


def check_no_mask_is_shared(images: Sequence[str], masks: Sequence[str | None]) -> None:
    owners: dict[str, str] = {}
    for image, mask in zip(images, masks, strict=True):
        if mask and (other := owners.setdefault(mask, image)) != image:
            raise BenchlibError(f"{mask} fits both {other} and {image}. Give each image a mask of its own.")


def _by_palette(colours: np.ndarray, palette: Sequence[Sequence[int]], name: str) -> np.ndarray:
    known, pixels = (np.asarray(values, np.int32) @ (1 << 16, 1 << 8, 1) for values in (palette, colours))
    order = np.argsort(known, kind="stable")
    classes = order[known[order].searchsorted(pixels).clip(max=len(known) - 1)]
    if (unknown := known[classes] != pixels).any():
        colour = tuple(colours[unknown][0].tolist())
        raise BadImage(
            f"{name} has the colour {colour}, which is not in the palette. Add it, or mend the mask."
        )
    return classes.astype(np.uint8 if len(known) <= 256 else np.int32)


def classes_in(data: bytes, name: str, palette: Sequence[Sequence[int]] | None) -> np.ndarray:
    """Returns the class numbers in a mask's file, as (H, W) of uint8 or int32."""
    with naming_errors(name, data):
        image = open_image(data)
        if image.format in ("JPEG", "MPO"):
            raise ValueError("it is a JPEG, which blends the classes at their edges. Save masks as PNG")
        if image.mode == "F":
            raise ValueError("it holds floats. Save masks as whole numbers")
        values = np.asarray(image.convert("RGB") if palette else image)
    if palette:
        return _by_palette(values, palette, name)
    if values.ndim == 3:
        colours = values[..., :3] if values.shape[2] >= 3 else values[..., :1]
        if (colours != colours[..., :1]).any():
            raise BenchlibError(
                f"{name} is a mask in colours. Give each class's RGB, as in palette=[(0, 0, 0), ...]."
            )
        values = values[..., 0]
    return np.array(values, np.uint8 if values.dtype.itemsize == 1 else np.int32)
