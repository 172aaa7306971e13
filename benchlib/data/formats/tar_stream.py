"""Reads a tar shard from start to end. As in WebDataset, a sample's members must follow each other."""

from collections.abc import Generator, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from benchlib.data.formats.record import read_record
from benchlib.data.formats.tar_index import Members, members_in, parsed_json, reading_tar, record_text
from benchlib.data.options import SourceOptions
from benchlib.data.stream_rows import NeedsIndex, Row, Shard


def _key_and_ending(path: str) -> tuple[str, str]:
    folder, slash, name = path.rpartition("/")
    stem, _, ending = name.partition(".")
    return folder + slash + stem, ending.lower()


def _cells(texts: dict[str, str], columns: Sequence[str] | None) -> dict[str, Any]:
    """Returns a sample's small members. One of JSON gives a cell for each key, if any may be wanted."""
    cells: dict[str, Any] = {name: text for name, text in texts.items() if name.rpartition(".")[2] != "json"}
    if columns is None or not cells.keys() >= set(columns):
        for name in sorted(texts.keys() - cells.keys()):
            cells = parsed_json(texts[name], name) | cells
    return cells


def rows_of_tar(
    path: Path, options: SourceOptions, columns: Sequence[str] | None
) -> Generator[Row, None, None]:
    """Yields a tar shard's samples, as `stream_rows.ReadRows` says."""
    endings = None if options.x is None else options.x.lower().split(";")
    with reading_tar(path, in_order=columns is not None, keep=True) as (file, archive):
        record = read_record(text, path) if (text := record_text(archive)) else {}
        shard = Shard(path, record, {"cls": record["classes"]} if record.get("classes") else {})

        def parts() -> Iterator[tuple[str, str, str | bytes]]:
            for member in members_in(file, archive):
                (one := Members()).add(file, member, path)
                key, ending = _key_and_ending(member.name)
                if one.texts:
                    yield key, ending, one.texts[member.name]
                elif one.images and (endings is None or ending in endings):
                    file.seek(member.offset_data)
                    yield key, ending, b"" if columns is None else file.read(member.size)

        for key, group in groupby(parts(), lambda part: part[0]):
            contents = {ending: content for _, ending, content in group}
            images = [content for content in contents.values() if isinstance(content, bytes)]
            if len(images) != 1:
                raise NeedsIndex(f"{key} in {path} has {len(images)} images among its neighbouring members")
            texts = {ending: content for ending, content in contents.items() if isinstance(content, str)}
            yield Row(shard, key, images[0], _cells(texts, columns))
