"""From a source's listings to the labelled samples of one split."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from benchlib.base.errors import BenchlibError, counted, listed
from benchlib.data.class_names import share_a_name
from benchlib.data.joined import join
from benchlib.data.left_out import keeping, without_rows
from benchlib.data.listing import Listing
from benchlib.data.meaning.annotated import NOUNS, annotated_kind, annotated_targets
from benchlib.data.meaning.class_folders import check_class_folders, folder_cells
from benchlib.data.meaning.folder_layout import class_level
from benchlib.data.meaning.labels import TargetCells, read_targets
from benchlib.data.meaning.listed import Listed
from benchlib.data.meaning.other_splits import SourceParts, other_splits
from benchlib.data.meaning.parts import Part
from benchlib.data.meaning.repeated_images import merge_repeated_images
from benchlib.data.meaning.splits import SplitRequest, held_out
from benchlib.data.options import SourceOptions
from benchlib.data.samples import Samples, name_hashes
from benchlib.data.split_words import SIDES, SPLIT_OF_SIDE
from benchlib.data.targets import Targets

_FEW_SAMPLES = 3  # fewer may well have one class


def _list(source: SourceParts, parts: Sequence[Part], options: SourceOptions) -> list[Listed]:
    every = [*source.own, *source.beside]
    trusts_paths = not options.is_frame and len({part.side for part in every}) == 1
    result = []
    for group in source.groups(parts):
        own_options = replace(options, x=group[0].x or options.x)
        listing = source.list_samples([part.path for part in group], own_options)
        result.append(Listed(listing, own_options, group[0].side, trusts_paths))
    return result


def _list_split(
    source: SourceParts, split: str | None, options: SourceOptions
) -> tuple[list[Listed], list[Part]]:
    """Lists the parts whose names say that split, or all if their content differs. Returns the rest too."""
    parts = [part for part in source.own if SPLIT_OF_SIDE.get(part.side) == (split or "train")]
    if split == "all" or len({part.side for part in source.own}) == 1:
        parts = list(source.own)
    parts = parts or list({part.side: part for part in source.own}.values())  # a look into each side
    found = _list(source, parts, options)
    contradict = any(
        (one.sides != SIDES.index(one.side)).any() for one in found if one.inner_sides is not None
    )
    rest = [part for part in source.own if part not in parts]
    return (_list(source, source.own, options), []) if rest and contradict else (found, rest)


def _is_loose(one: Listed) -> np.ndarray:
    """Says which images lie beside the split folders of a tree, as a picture for its readme does."""
    folders, layout = one.listing.folders, one.layout
    if one.split_column or folders is None or layout is None or layout.sides is None or not folders.is_tree:
        return np.zeros(len(one.sides), bool)
    depth = min(len(path) for path, side in zip(folders.paths, layout.sides, strict=True) if side)
    return np.array([len(path) < depth for path in folders.paths])[folders.of_sample] & (one.sides == 0)


def _refuse_strays(source: SourceParts, found: Sequence[Listed], rest: Sequence[Part]) -> None:
    strays = [str(part.path) for part in rest if not part.side]
    for one in found:
        rows = np.flatnonzero((one.sides == 0) & ~_is_loose(one))
        if len(rows) and one.listing.samples is not None:
            strays.append(one.listing.samples.name(int(rows[0])))
    if strays:
        raise BenchlibError(
            f"{source.path} has splits, but none of them has {listed(strays, 3)}. Give one split's folder or "
            "files as the source, or split='all' for everything. If the folders are classes, name them with "
            "classes=."
        )


def _target_cells(found: Sequence[Listed], others: Sequence[Listed]) -> tuple[list[TargetCells], int]:
    """Returns each listing's target, the training split's first, and how many folders wrap the classes."""
    every = sorted([*found, *others], key=lambda one: SIDES.index(one.side or "train"))
    names = [one.target_names() for one in every]
    trees = [one.used_folders for one, chosen in zip(every, names, strict=True) if chosen is None]
    level = class_level([tree for tree in trees if tree] or [[]])
    cells = []
    for one, chosen in zip(every, names, strict=True):
        if chosen is None:
            keeps_all = one.options.split == "all" or bool(one.options.classes)
            cells.append(folder_cells(one, level, one in found, keeps_all))
        else:
            cells.append(one.target_cells(chosen, one in found))
    return cells, level


def _refuse_unrelated(source: SourceParts, cells: Sequence[TargetCells]) -> None:
    """Refuses a split of the source whose folders or class names are none of the training split's."""
    first, own = cells[0], next(one for one in cells if one.is_own)
    training, names = (
        one.column.texts if one.are_folders else one.column.class_names for one in (first, own)
    )
    names = [name for name in names or () if name]
    if training and names and not source.is_named_split and not share_a_name(names, training):
        raise _shares_no_class(own.columns.where)


def _shares_no_class(where: str) -> BenchlibError:
    return BenchlibError(
        f"This split of {where} shares no class with the training split, so its labels would mean nothing. "
        "Sort its images into the same classes, give it as the source, or pass unlabelled=True."
    )


def _without_loose_images(samples: Samples, loose: np.ndarray, kept: np.ndarray) -> Samples:
    """Leaves out the images that lie in no class folder.

    In a tree, indices count the images of the split, as an ImageFolder's do.
    """
    names = [samples.name(index) for index in np.flatnonzero(loose).tolist()]
    rest = samples if kept.all() else samples.only(kept)
    if names:
        warnings.warn(
            f"Leaving out {counted(len(names), 'image')} in no class folder: {listed(names, 3)}", stacklevel=2
        )
        rest.skipped = (*rest.skipped, *(f"{name} is in no class folder" for name in names))
    return rest


def _labelled(
    one: Listed,
    wanted: np.ndarray,
    cells: TargetCells | None,
    targets: Targets,
    empty: np.ndarray,
    level: int,
    noun: str = "target",
) -> Samples:
    """Returns the wanted samples of a listing with their targets."""
    listing, options = one.listing, one.options
    assert listing.samples is not None
    if cells is not None and listing.image_numbers:
        targets, wanted = merge_repeated_images(one, targets, wanted, empty)
    y = ", ".join(cells.names) if cells and not cells.are_folders else ""
    samples = listing.samples.with_targets(targets, y)
    samples.wanted_columns = {name: one.columns.cells_of(name) for name in options.columns or ()}
    if one.group_column:
        samples.groups = one.columns[one.group_column].text_of_each()
    lacks_image = np.zeros(len(samples), bool) if listing.lacks_image is None else listing.lacks_image
    if cells is not None and cells.are_folders and listing.folders and listing.folders.is_tree and one.layout:
        if empty[wanted].all():
            in_folders = one.folder_column(level).text_of_each()[wanted].any()
            raise (
                _shares_no_class(one.columns.where)
                if in_folders
                else one.refuse_loose_images(int(wanted.sum()))
            )
        first = listing.folders.of_sample[np.argmax(wanted & ~empty)]
        samples.folders_above_classes = (
            level + len(listing.folders.paths[first]) - len(one.layout.paths[first])
        )
        loose, kept = (wanted & empty & ~lacks_image) | _is_loose(one), wanted & ~empty & ~lacks_image
        return _without_loose_images(samples, loose, kept)

    def problem(row: int) -> str:
        if lacks_image[row]:
            return listing.describe_lack(row)
        return f"{one.columns.row(row) if one.columns.row_name or cells else samples.name(row)} has no {noun}"

    return without_rows(samples, wanted & (empty | lacks_image), problem, options.on_error, wanted)


def _warn_of_odd_classes(samples: Samples) -> None:
    if samples.targets.kind != "class" or not samples.y:
        return
    labels = samples.labels if samples.used is None else samples.labels[samples.used]
    if len(samples) >= _FEW_SAMPLES and len(samples.classes) == 1:
        warnings.warn(f"The labels {samples.y} in {samples.path} are all the same.", stacklevel=2)
    if count := np.count_nonzero(labels < 0):
        warnings.warn(
            f"The labels {samples.y} in {samples.path} are negative, and so in no class, for {count:,} "
            "images. They stay so.",
            stacklevel=2,
        )


def _annotated(one: Listed, kind: str, wanted: np.ndarray) -> Samples:
    """Returns the wanted samples of a listing with their masks, objects or captions."""
    targets, wanted = annotated_targets(one, kind, wanted)
    assert targets.annotations
    is_missing, noun = targets.annotations.is_missing, NOUNS[targets.annotations.holds]
    empty = np.zeros(len(wanted), bool) if is_missing is None else is_missing
    return _labelled(one, wanted, None, targets, empty, 0, noun)


def _with_targets(
    source: SourceParts, found: list[Listed], others: list[Part], wanted: list[np.ndarray]
) -> Samples:
    options = found[0].options
    if kind := annotated_kind(found[0]):
        pairs = zip(found, wanted, strict=True)
        return join(source.path, [_annotated(one, kind, rows) for one, rows in pairs if rows.any()])
    if options.unlabelled:
        parts = [
            _labelled(one, rows, None, Targets.unlabelled(len(rows)), np.zeros(len(rows), bool), 0)
            for one, rows in zip(found, wanted, strict=True)
            if rows.any()
        ]
        return join(source.path, parts)
    with ExitStack() as files:
        related = list(other_splits(source, others, found[0]))
        for one in related:
            if one.listing.samples is not None:
                files.callback(one.listing.samples.close)
        cells, level = _target_cells(found, related)
        _refuse_unrelated(source, cells)
        order = sorted(range(len(found)), key=lambda n: SIDES.index(found[n].side or "train"))
        read = read_targets(cells, options.target, options.classes, [wanted[n] for n in order])
    own_cells = [one for one in cells if one.is_own]
    parts_by_place = {
        n: _labelled(found[n], wanted[n], one, *result, level)
        for n, one, result in zip(order, own_cells, read, strict=True)
        if wanted[n].any()
    }
    samples = join(source.path, [parts_by_place[n] for n in sorted(parts_by_place)])
    if not own_cells[0].are_folders:
        _warn_of_odd_classes(samples)
    elif not options.classes:
        check_class_folders(samples.classes, found[0].columns)
    return samples


def samples_of_split(source: SourceParts, options: SourceOptions) -> Samples:
    """Returns the labelled samples of the split that `options` ask for, before any `val_fraction`."""
    asked = "train" if options.val_fraction else options.split
    found, rest = _list_split(source, asked, options)
    sides = {SIDES[side] for one in found for side in np.unique(one.sides)} | {part.side for part in rest}
    if sides != {""} and asked != "all":
        _refuse_strays(source, found, rest)
    by_own_name = source.is_named_split and len(sides) == 1 and all(one.inner_sides is None for one in found)
    request = SplitRequest(asked, str(source.path), options.is_chosen or options.is_frame)
    split, side = request.resolve(sides - {""}, by_own_name)
    wanted = [~_is_loose(one) if side is None else one.sides == SIDES.index(side) for one in found]
    try:
        samples = _with_targets(source, found, [*rest, *source.beside], wanted)
    finally:
        for one in found:
            if one.listing.samples is not None:
                one.listing.samples.close()
    samples.split, samples.splits = split, tuple(sorted({SPLIT_OF_SIDE[side] for side in sides if side}))
    return samples


def carved(samples: Samples, split: str | None, val_fraction: float) -> Samples:
    """Returns one side of the training samples, by the hash of each sample's name or group."""
    if samples.groups is not None and (nameless := np.flatnonzero(samples.groups == "")).size:
        raise BenchlibError(f"{samples.name(nameless[0])} has no group. Give each sample one.")
    hashes = samples.name_hashes() if samples.groups is None else name_hashes(samples.groups)
    in_use = np.ones(len(samples), bool) if samples.used is None else samples.used
    in_val = held_out(hashes, in_use, val_fraction, samples.path)
    side = keeping(samples, in_val if split == "val" else ~in_val)
    side.split, side.splits = split or "train", ("train", "val")
    return side


def grown_targets(listing: Listing, options: SourceOptions, y: str, known: Targets) -> Targets:
    """Returns the targets of a file that has grown. Its `known` samples keep their labels."""
    one = Listed(replace(listing, y=listing.y or y), options)
    cells = one.target_cells(one.target_names() or (), is_own=True)
    classes = options.classes or (known.classes if cells.column.texts is not None else None)
    ((targets, empty),) = read_targets(
        [cells], known.kind, classes, [np.ones(len(cells.column.values), bool)]
    )
    if empty.any():
        raise BenchlibError(f"{listing.columns.row(int(empty.argmax()))} has no target. Mend the writer.")
    return targets
