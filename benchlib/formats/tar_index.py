"""Where the members of a tar shard lie. It is found once, and kept in the cache as Parquet."""

import json
import posixpath
import tarfile
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO

from benchlib.cache import cache_dir, derived
from benchlib.errors import BenchlibError
from benchlib.formats.shards import too_large
from benchlib.progress import heartbeat
from benchlib.sources.folder import has_image_extension
from benchlib.sources.local_files import open_bytes
from benchlib.sources.samples import MOST_SAMPLE_BYTES, digest, file_stamp

KEY, AT, SIZE = "__key__", "@", "#"  # the last two come before an image's extension
RECORD_MARK = "benchlib "
_VERSION = 1
_TEXTS = ("cls", "cls2", "class", "label", "index", "inx", "id", "txt", "json")
_LONGEST_TEXT = 1 << 20
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


def _fields_of(file: BinaryIO, member: tarfile.TarInfo, extension: str) -> dict[str, Any]:
    if has_image_extension(f".{extension}"):
        return {AT + extension: member.offset_data, SIZE + extension: member.size}
    if extension.rpartition(".")[2] not in _TEXTS or member.size > _LONGEST_TEXT:
        return {}
    file.seek(member.offset_data)
    return {extension: file.read(member.size).decode("utf-8-sig", "replace").strip()}


def _walk(file: BinaryIO, shard: Path) -> tuple[dict[str, dict[str, Any]], str]:
    """Each sample's fields by its key, and the archive's comment."""
    if file.read(6).startswith(_COMPRESSED):
        raise tarfile.ReadError(
            "it is compressed, and so cannot be read in place. Decompress it to a plain .tar"
        )
    file.seek(0)
    samples: dict[str, dict[str, Any]] = defaultdict(dict)
    with tarfile.open(fileobj=file, mode="r:") as archive:
        while member := archive.next():
            heartbeat()
            archive.members.clear()  # type: ignore[attr-defined]
            folder, name = posixpath.split(member.name.encode(errors="replace").decode())
            stem, dot, extension = name.partition(".")
            if member.isdir() or not (stem and dot) or "__MACOSX" in folder or member.name.startswith("__"):
                continue
            if member.size > MOST_SAMPLE_BYTES:
                raise too_large(f"{member.name} in {shard}", member.size)
            if not member.isreg() or member.issparse():
                raise tarfile.ReadError(
                    f"{member.name} is a link or a sparse file. Use tar --hard-dereference -h"
                )
            sample, fields = (
                samples[posixpath.join(folder, stem)],
                _fields_of(file, member, extension.lower()),
            )
            if sample.keys() & fields.keys():
                raise tarfile.ReadError(f"it has {member.name} twice")
            sample |= fields
        # tarfile takes a damaged header, or a cut between two members, for the end.
        file.seek(archive.offset)
        if len(end := file.read(1 << 20)) < tarfile.BLOCKSIZE or end.strip(b"\0"):
            raise tarfile.ReadError(f"it is cut short or damaged at byte {archive.offset:,}")
        return samples, archive.pax_headers.get("comment", "")


def _build(shard: Path, dest: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(shard, in_order=True, keep=False) as file:
            samples, comment = _walk(file, shard)
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise BenchlibError(f"Cannot read {shard}: {error}. Write or fetch it again.") from error
    names = dict.fromkeys(name for fields in samples.values() for name in fields)
    columns = {KEY: list(samples)} | {
        name: [fields.get(name) for fields in samples.values()] for name in names
    }
    record = comment.removeprefix(RECORD_MARK) if comment.startswith(RECORD_MARK) else ""
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata={"record": json.dumps(record)}), dest)


def index_of(shard: Path) -> Path:
    path = cache_dir("indexes") / f"{digest(_VERSION, file_stamp(shard))}.parquet"
    return derived(path, lambda dest: _build(shard, dest), source=str(shard)).path
