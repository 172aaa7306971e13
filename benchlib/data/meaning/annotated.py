"""Decides a listing's masks, objects or captions, where those are the target."""

import os
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data import mask_files
from benchlib.data.annotated_files import stamp_of_files
from benchlib.data.annotations.cells import (
    CAPTIONS,
    MASK_FILES,
    OBJECTS,
    Annotations,
    CachedCells,
    FileCells,
    PackedCells,
    captions_cell,
)
from benchlib.data.annotations.kinds import ANNOTATED_KINDS, kinds_read_from
from benchlib.data.image_files import ImageFiles
from benchlib.data.meaning.label_column import only_other_column, words_of
from benchlib.data.meaning.listed import Listed
from benchlib.data.meaning.repeated_images import check_splits_apart
from benchlib.data.targets import Targets

_CAPTION_WORDS = {"txt", "text", "caption", "captions", "title", "sentence", "sentences", "prompt"}
NOUNS = {MASK_FILES: "mask", OBJECTS: "annotation", CAPTIONS: "caption"}


def annotated_kind(one: Listed) -> str | None:
    """Returns the kind of target, if it is one of the annotated kinds."""
    options, stored = one.options, one.listing.annotations
    if options.unlabelled or options.annotated_kind or stored is None:
        return options.annotated_kind
    if options.target:
        raise BenchlibError(f"{one.columns.where} has {stored.holds}, and no target={options.target!r}.")
    recorded = one.listing.samples.record.get("target") if one.listing.samples else None
    return recorded if recorded in ANNOTATED_KINDS else kinds_read_from(stored.holds)[0]


def _local_files(one: Listed, wanted: str) -> ImageFiles:
    samples = one.listing.samples
    if not isinstance(samples, ImageFiles) or samples.is_remote:
        one.columns.refuse(
            f"Nothing says which column has the {wanted}", "masks" if wanted == "masks" else "y"
        )
    return samples


def _masks_by_name(one: Listed, given: str) -> tuple[Annotations, np.ndarray]:
    """Returns the masks that share the images' names, and which of the images are no masks themselves."""
    files = _local_files(one, "masks")
    images, every = [*files.files()], mask_files.files_in(given)
    real = cache(os.path.realpath)
    as_listed = {os.path.join(real(folder), name) for folder, name in map(os.path.split, every)}
    are_images = np.array([image not in as_listed for image in images])
    if not are_images.any():
        raise BenchlibError(f"masks={given!r} takes every image in {files.path} for a mask. Give a pattern.")
    own = [image for image, is_image in zip(images, are_images, strict=True) if is_image]
    mask_files.check_no_mask_is_shared(own, found := mask_files.paired(own, every))
    of_image = dict(zip(own, found, strict=True))
    names = [of_image.get(image) for image in images]
    cells = ImageFiles.named(
        Path(files.path.anchor), [n or "" for n in names], Targets.unlabelled(len(names))
    )
    return Annotations(MASK_FILES, FileCells(cells), is_missing=np.array([not n for n in names])), are_images


def _captions_in_files(one: Listed) -> Annotations:
    """Reads captions from text files. Each line of the text file beside an image is a caption."""
    samples = _local_files(one, "captions")
    files = [os.path.splitext(image)[0] + ".txt" for image in samples.files()]

    def read() -> tuple[list[bytes], dict[str, list[bool]]]:
        cells = []
        for file in map(Path, files):
            try:
                text = file.read_text("utf-8-sig") if file.exists() else ""
            except UnicodeDecodeError:
                raise BenchlibError(f"{file} is not UTF-8. Save it as that.") from None
            cells.append(captions_cell(text.split("\n")))
        return cells, {}

    cells = CachedCells(samples.path, stamp_of_files(files), read)
    return Annotations(CAPTIONS, cells, is_missing=cells.are_empty())


def caption_column(one: Listed) -> str:
    """Returns the name of the listing's column of captions."""
    columns, y = one.columns, one.options.y
    if y is not None:
        return columns.name_of("y", y)
    named = [name for name in columns.names if _CAPTION_WORDS.intersection(words_of(name)[-1:])]
    if "txt" in named:  # WebDataset's, which img2dataset repeats in its JSON
        return "txt"
    if len(named) > 1:
        columns.refuse("Several columns could be the captions", "y", named)
    return named[0] if named else only_other_column(columns, [one.split_column or "", one.group_column or ""])


def _captions_in_column(one: Listed, wanted: np.ndarray) -> tuple[Annotations, np.ndarray]:
    """Rows that name the same image become one sample with all their captions."""
    column = one.columns[caption_column(one)]
    if column.holds_lists:
        lists = [[] if cell is None else list(cell) for cell in column.values]
        if not all(isinstance(caption, str) for captions in lists for caption in captions):
            one.columns.refuse(f"The lists in {column.name} hold no text", "y")
    else:
        lists = [[text] for text in column.text_of_each()]
    if one.listing.image_numbers:
        check_splits_apart(one)
        rows_of_image, wanted = defaultdict[int, list[int]](list), wanted.copy()
        for row, image in zip(
            np.flatnonzero(wanted).tolist(), one.listing.image_numbers()[wanted].tolist(), strict=True
        ):
            rows_of_image[image].append(row)
        for first, *others in rows_of_image.values():
            for row in others:
                lists[first], wanted[row] = lists[first] + lists[row], False
    cells = [*map(captions_cell, lists)]
    return Annotations(CAPTIONS, PackedCells(cells), is_missing=np.array([not c for c in cells])), wanted


def _annotations_of(one: Listed, kind: str, wanted: np.ndarray) -> tuple[Annotations, np.ndarray]:
    listing, options = one.listing, one.options
    if options.masks is not None:
        if listing.masks_in and (found := listing.masks_in(options.masks)):
            return found, wanted
        annotations, are_images = _masks_by_name(one, options.masks)
        return annotations, wanted & are_images
    if listing.annotations is not None:
        return listing.annotations, wanted
    if kind == "text":
        return _captions_in_column(one, wanted) if one.columns.names else (_captions_in_files(one), wanted)
    remedy = (
        "Give their folder or column as masks=" if kind == "mask" else "Give COCO's, YOLO's or VOC's files"
    )
    raise BenchlibError(f"{one.columns.where} has no {'masks' if kind == 'mask' else 'objects'}. {remedy}.")


def _check_gives(annotations: Annotations, kind: str, where: str) -> None:
    if kind not in kinds_read_from(annotations.holds):
        choices = " or ".join(map(repr, kinds_read_from(annotations.holds)))
        raise BenchlibError(f"{where} has {annotations.holds}, and no target={kind!r}. Give {choices}.")
    if annotations.holds == OBJECTS and kind in ("instances", "mask"):
        if not (annotations.has_outlines or (kind == "instances" and annotations.mirrored_keypoints)):
            raise BenchlibError(f"The objects in {where} have no outlines. Give target='boxes'.")
        if kind == "mask" and annotations.classes[0]:
            raise BenchlibError(
                f"In {where}, 0 is a class and so cannot be the background. Give target='instances'."
            )


def annotated_targets(one: Listed, kind: str, wanted: np.ndarray) -> tuple[Targets, np.ndarray]:
    """Returns the listing's targets, and which of the `wanted` rows are samples."""
    options, where = one.options, one.columns.where
    if options.y is not None and kind != "text":
        raise BenchlibError(f"y= has no effect on target={kind!r}. Leave it out.")
    annotations, wanted = _annotations_of(one, kind, wanted)
    _check_gives(annotations, kind, where)
    if options.palette is not None and annotations.holds != MASK_FILES:
        raise BenchlibError(
            f"palette= is for masks that are image files, and {where} has none. Leave it out."
        )
    if (
        options.classes
        and annotations.holds != MASK_FILES
        and list(options.classes) != list(annotations.classes)
    ):
        raise BenchlibError(
            f"{where} {'has no' if kind == 'text' else 'numbers its own'} classes. Leave out classes=."
        )
    classes, palette = options.classes or annotations.classes, options.palette or annotations.palette
    annotations = replace(annotations, classes=classes, palette=palette)
    return Targets(np.arange(len(wanted)), list(classes), annotations, kind), wanted
