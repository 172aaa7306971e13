"""Files of one format as the parts of a source."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchlib.base.errors import BenchlibError
from benchlib.data.formats.format import Format
from benchlib.data.formats.label_file import LabelFile
from benchlib.data.meaning.decide import samples_of_split
from benchlib.data.meaning.other_splits import SourceParts
from benchlib.data.meaning.parts import Part, parts_and_siblings
from benchlib.data.options import SourceOptions
from benchlib.data.remote.path import RemotePath, look_up_together
from benchlib.data.samples import Samples
from benchlib.data.split_words import side_of, sides_of


def _parts(
    format: Format, source: Path, own: Sequence[Part], beside: Sequence[Part], is_named_split: bool
) -> SourceParts:
    lister = partial(format.listing, source)
    return SourceParts(source, own, beside, lister, lister, bool(format.list_shards), is_named_split)


def _sets_in(format: Format, path: Path, options: SourceOptions) -> SourceParts | None:
    """Returns the sets of images in one file, where their names say splits, as train/x and val/x do."""
    names = format.image_sets(path) if format.image_sets else []
    sets = [Part(path, side, name) for name, side in zip(names, sides_of(names), strict=True)]
    if options.x is not None and side_of(options.x):
        others = [part for part in sets if part.side not in ("", side_of(options.x))]
        return _parts(format, path, [Part(path, side_of(options.x))], others, True) if others else None
    sides = [part.side for part in sets]
    if options.x is None and len(sets) > 1 and len(set(sides)) == len(sets) and all(sides):
        return _parts(format, path, sets, (), False)
    return None


def file_parts(format: Format, source: Path, files: Sequence[Path], options: SourceOptions) -> SourceParts:
    """Returns the parts of `source`, which is a file, a pattern, or a folder that holds `files`."""
    look_up_together(files)
    for file in files:
        if isinstance(file, RemotePath):
            if not file.exists():
                raise BenchlibError(f"Cannot open the source {file}: No such file. Check its name.")
            checked = file / "about.json" if file.is_dir() else file
            checked.check_has_version("a change could pair new images with old labels")
    if (
        len(files) > 1
        and not format.list_shards
        and (options.swmr or LabelFile.named_by(options.y, files[0]))
    ):
        raise BenchlibError(
            f"With mode='swmr' or labels in a second file, give one file and not {source.name}."
        )
    if len(files) == 1 and not options.swmr and (sets := _sets_in(format, files[0], options)):
        return sets
    own, beside = parts_and_siblings(files, source, are_files=True)
    if options.x is not None and not own[0].side and len(own) == 1:
        own = [Part(own[0].path, side_of(options.x) if format.image_sets else "")]
    holds_them = list(files) != [source] and source in files[0].parents
    return _parts(
        format, source, own, beside, not holds_them or {part.side for part in own} == {side_of(source.name)}
    )


def open_whole(format: Format, path: Path, **options: Any) -> Samples:
    """Opens every sample of a file, or of a folder of shards, whatever lies beside it."""
    files = sorted(path.iterdir()) if format.list_shards and path.is_dir() else [path]
    parts = _parts(format, path, [Part(file) for file in files], (), True)
    return samples_of_split(parts, SourceOptions(split="all", **options))
