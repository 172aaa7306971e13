"""From what a user calls a source to its samples."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchlib.base.errors import BenchlibError
from benchlib.base.signatures import parsed
from benchlib.data.bad_files import without_bad_files
from benchlib.data.band_files import as_bands_if_no_pictures
from benchlib.data.datasets import OPAQUE, Opaque, files_of
from benchlib.data.decoding.depth import AS_PILLOW
from benchlib.data.first_look import check_bits, check_floats
from benchlib.data.folder_source import folder_parts
from benchlib.data.formats.coco import COCO, coco_parts
from benchlib.data.formats.file_source import file_parts
from benchlib.data.formats.files import FILES
from benchlib.data.formats.hugging_face import ARROW, dataset_parts
from benchlib.data.formats.location import Location, locate
from benchlib.data.formats.table import FORMATS
from benchlib.data.formats.voc import VOC, voc_parts
from benchlib.data.formats.yolo import yolo_parts
from benchlib.data.image_files import ImageFiles
from benchlib.data.image_table import list_table, list_table_labels
from benchlib.data.listing import Listing
from benchlib.data.meaning.decide import carved, samples_of_split
from benchlib.data.meaning.labels import with_classes
from benchlib.data.meaning.other_splits import SourceParts
from benchlib.data.meaning.parts import Part, parts_and_siblings
from benchlib.data.options import SourceArguments, SourceOptions
from benchlib.data.remote.connect import connected
from benchlib.data.rows import Rows
from benchlib.data.samples import Samples
from benchlib.data.split_words import SPLIT_OF_SIDE
from benchlib.data.tables import is_frame


def _table_parts(where: Location) -> SourceParts:
    def list_own(paths: Sequence[Path], options: SourceOptions) -> Listing:
        return list_table(where.table, where.root, options)

    def list_other(paths: Sequence[Path], options: SourceOptions) -> Listing:
        return list_table_labels(paths[0], options)

    if is_frame(where.table):
        return SourceParts(Path("the DataFrame"), [Part(where.path)], (), list_own, list_other)
    own, beside = parts_and_siblings([where.table], where.table, are_files=True)
    return SourceParts(where.table, own, beside, list_own, list_other)


def _parts_of(where: Location, options: SourceOptions) -> SourceParts:
    if where.layout == VOC:
        return voc_parts(where.path, options)
    if where.layout:
        return (coco_parts if where.layout == COCO else yolo_parts)(where.path, where.root)
    if where.format == ARROW:
        return dataset_parts(where.table, where.path)
    if where.table is not None:
        return _table_parts(where)
    if where.format == FILES.name:
        return folder_parts(where.path, options)
    parts = file_parts(FORMATS[where.format], where.path, where.files or [where.path], options)
    splits = sorted({SPLIT_OF_SIDE[part.side] for part in parts.own if part.side})
    if where.is_list and len(splits) > 1 and options.split is None:
        raise BenchlibError(
            f"The files in the list are of several splits: {', '.join(splits)}. Say which to load with "
            "split=, or give split='all'."
        )
    return parts


def _open_labelled(where: Location, options: SourceOptions) -> Samples:
    """Opens a named dataset or an ImageFolder, which know their own labels."""
    for name in ("x", "y", "target", "group", "columns", "unlabelled", "masks", "palette"):
        if getattr(options, name) not in (None, False):
            raise BenchlibError(
                f"{name}= is for folders, files and tables, and {where.name} is none. Leave it out."
            )
    if where.dataset:
        from benchlib.data.formats.named_source import open_named  # it imports torch

        samples = open_named(where.path, where.dataset, options)
    else:
        samples = files_of(where.given, options.exif)
        samples.split, samples.bits = options.split or "train", options.bits or AS_PILLOW
    if options.classes:
        return samples.with_targets(with_classes(samples.targets, options.classes, where.name), samples.y)
    return samples


def _open(where: Location, options: SourceOptions) -> Samples:
    if where.dataset or where.given_id:
        return _open_labelled(where, options)
    samples = samples_of_split(_parts_of(where, options), options)
    return as_bands_if_no_pictures(samples) if isinstance(samples, ImageFiles) else samples


def read_source(where: Location, options: SourceOptions) -> Samples:
    """Returns the labelled samples of one split of a source that has been located."""
    options = replace(options, is_frame=where.is_frame)
    if where.format == OPAQUE:
        opaque = Opaque(where.given)
        opaque.split = options.split or "train"
        return opaque
    samples = _open(where, options)
    if options.axes and not isinstance(samples, Rows):
        raise BenchlibError(f"axes= is for arrays in HDF5 or .npy, and {where.name} has none. Leave it out.")
    if options.palette and not samples.targets.annotations:
        raise BenchlibError("palette= is for masks. Give their folder or column as masks=.")
    check_bits(samples, options.bits)
    check_floats(samples)
    if options.val_fraction:
        samples = carved(samples, options.split, options.val_fraction)
    return without_bad_files(samples) if options.on_error == "skip" else samples


def open_source(source: Any, split: str | None = None, **given: Any) -> Samples:
    """Returns the labelled samples of one split. `given` are the fields of `SourceArguments`."""
    source, given = connected(source, given)
    arguments = parsed(SourceArguments, {**given, "split": split})
    return read_source(locate(source, arguments.root), arguments.for_reader())
