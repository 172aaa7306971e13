"""Where the members of a tar shard lie, as Parquet. A shard from `convert` has that as its last member."""

import io
import json
import posixpath
import re
import struct
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from benchlib.base.cache import cache_dir, derived
from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.base.progress import heartbeat
from benchlib.data.folder import has_image_extension, is_visible
from benchlib.data.formats.shard_tables import ShardTable
from benchlib.data.limits import MOST_NAME_CHARACTERS, MOST_NESTING, MOST_TAR_HEADER_BYTES, check_sample_bytes
from benchlib.data.local_files import open_bytes
from benchlib.data.samples import file_stamp

KEY, AT, SIZE = "__key__", "@", "#"  # the last two come before an image's extension
RECORD_MARK = "benchlib "
VERSION = 3
INDEX_MEMBER = "__index__"  # WebDataset passes over such names
_INDEX_MARK = b"benchlib"
_TRAILER = struct.Struct("<QII8s")  # the index's offset in the shard, its CRC-32, its version, and the mark
_LEAST_TAIL_BYTES, _TAIL_SHARE = 32 << 10, 512  # so much of a shard's end most often holds all of its index
TEXTS = ("cls", "cls2", "class", "label", "index", "inx", "id", "txt", "json")
LONGEST_TEXT = 1 << 20
_ABOUT_THE_SET = re.compile(r"info|readme|licen[cs]e|meta|stats|classes|labels|index|manifest", re.IGNORECASE)
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_EXTENDED_HEADERS = (b"x", b"X", b"g", b"L", b"K")  # of pax, and GNU's long names
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


class _Header(tarfile.TarInfo):
    """tarfile reads an extended header whole, whatever size it claims."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:  # the hook that tarfile offers to subclasses
        if self.type in _EXTENDED_HEADERS and self.size > MOST_TAR_HEADER_BYTES:
            raise tarfile.ReadError(
                f"a header has {self.size:,} bytes, over the limit of {MOST_TAR_HEADER_BYTES >> 20} MiB"
            )
        return super()._proc_member(archive)  # type: ignore[misc]


def as_text(content: bytes) -> str:
    return content.decode("utf-8-sig", "surrogateescape").strip()


@dataclass
class Members:
    """The files of a shard that may belong to a sample."""

    images: dict[str, tuple[int, int]] = field(default_factory=dict)  # each one's offset and size
    texts: dict[str, str] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    tables: list[str] = field(default_factory=list)  # that describe a folder of images

    def add(self, file: BinaryIO, member: tarfile.TarInfo, shard: Path) -> None:
        if len(path := member.name) > MOST_NAME_CHARACTERS:
            raise tarfile.ReadError(f"a name is over the limit of {MOST_NAME_CHARACTERS:,} characters")
        if not all(is_visible(name) for name in path.split("/") if name not in (".", "..")):
            return
        folder, name = posixpath.split(path)
        self.folders.add(path if member.isdir() else folder)
        is_text = "." in name and name.rpartition(".")[2].lower() in TEXTS and member.size <= LONGEST_TEXT
        if name in _METADATA:
            self.tables.append(path)
        if member.isdir() or not (is_text or has_image_extension(name)):
            return
        check_sample_bytes(member.size, f"{path} in {shard}")
        if not member.isreg() or member.issparse():
            raise tarfile.ReadError(f"{path} is a link or a sparse file. Use tar --hard-dereference -h")
        if path in self.images or path in self.texts:
            raise tarfile.ReadError(f"it has {path} twice")
        if is_text:
            file.seek(member.offset_data)
            self.texts[path] = as_text(file.read(member.size))
        else:
            self.images[path] = member.offset_data, member.size


@contextmanager
def reading_tar(
    shard: Path, in_order: bool, keep: bool = False
) -> Iterator[tuple[BinaryIO, tarfile.TarFile]]:
    """Opens a shard, and turns what goes wrong with it into an error that names it."""
    try:
        with open_bytes(shard, in_order=in_order, keep=keep) as file:
            if file.read(6).startswith(_COMPRESSED):
                raise tarfile.ReadError(
                    "it is compressed, and so cannot be read in place. Decompress it to a plain .tar"
                )
            file.seek(0)
            with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", tarinfo=_Header) as archive:
                yield file, archive
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise BenchlibError(f"Cannot read {shard}: {error}. Write or fetch it again.") from error


def members_in(file: BinaryIO, archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Yields each member of an open shard, and raises unless that ends as it should."""
    while member := archive.next():
        heartbeat()
        archive.members.clear()  # type: ignore[attr-defined]
        yield member
    # tarfile takes a damaged header, or a cut between two members, for the end.
    file.seek(archive.offset)
    if len(end := file.read(1 << 20)) < tarfile.BLOCKSIZE or end.strip(b"\0"):
        raise tarfile.ReadError(f"it is cut short or damaged at byte {archive.offset:,}")


def record_text(archive: tarfile.TarFile) -> str:
    """Returns benchlib's record in a shard, or nothing for a shard from elsewhere."""
    comment = archive.pax_headers.get("comment", "")
    return comment.removeprefix(RECORD_MARK) if comment.startswith(RECORD_MARK) else ""


def _stems(path: str) -> list[str]:
    """Returns the path up to each dot in its name, the longest first."""
    stems, start = [], path.rfind("/") + 1
    while (dot := path.rfind(".", start + 1)) > 0:
        stems.append(path := path[:dot])
    return stems


def _are_views(images: Collection[str]) -> bool:
    """Returns True for names such as 1.left.jpg and 1.right.jpg, and False for ant.1.jpg and ant.2.jpg."""
    endings = defaultdict(set)
    for path in images:
        stem = _stems(path)[-1]
        endings[stem].add(path[len(stem) :])
    first = next(iter(endings.values()), set())
    is_flat = len({posixpath.dirname(path) for path in images}) == 1
    are_words = len(first) > 1 and not any(re.match(r"\.\d+\.", ending) for ending in first)
    return is_flat and are_words and all(some == first for some in endings.values())


def _samples_among(members: Members) -> list[dict[str, Any]]:
    """Returns each sample's fields. A text belongs to the images whose name starts as its own does."""
    stems = {stem for path in members.images for stem in _stems(path)}
    texts, orphans = defaultdict[str, dict[str, Any]](dict), []
    for path, text in members.texts.items():
        if key := next((stem for stem in _stems(path) if stem in stems), None):
            texts[key][path[len(key) + 1 :].lower()] = text
        else:
            orphans.append(path)
    samples: dict[str, dict[str, Any]] = {}
    are_views = not texts and _are_views(members.images)
    for path, (offset, size) in members.images.items():
        own = _stems(path)
        shared = own[-1] if are_views else next((stem for stem in own if stem in texts), None)
        key = shared or own[0]
        sample = samples.setdefault(shared or path, {KEY: key, **texts.get(key, {})})
        sample[AT + path[len(key) + 1 :]], sample[SIZE + path[len(key) + 1 :]] = offset, size
    usual = {name for fields in texts.values() for name in fields}
    for path in orphans:  # a sample that has lost its image, unless it is about the whole set
        key = _stems(path)[0]
        if path[len(key) + 1 :].lower() in usual and not _ABOUT_THE_SET.search(posixpath.basename(key)):
            samples.setdefault(key, {KEY: key})[path[len(key) + 1 :].lower()] = members.texts[path]
    return list(samples.values())


def _as_parquet(members: Members, record: str) -> bytes:
    import pyarrow
    import pyarrow.parquet

    samples = _samples_among(members)
    columns = {}
    for name in dict.fromkeys([KEY, *(name for fields in samples for name in fields)]):
        cells = [fields.get(name) for fields in samples]
        if name.startswith((AT, SIZE)):
            columns[name] = pyarrow.array(cells, pyarrow.int64())
        else:  # as bytes, since a name need not be UTF-8
            encoded = [None if cell is None else cell.encode(errors="surrogateescape") for cell in cells]
            columns[name] = pyarrow.array(encoded, pyarrow.binary())
    about = {"record": record, "folders": sorted(members.folders), "tables": members.tables}
    table = pyarrow.table(columns, metadata={"about": json.dumps(about)})
    pyarrow.parquet.write_table(table, file := io.BytesIO(), compression="zstd")
    return file.getvalue()


def _build(shard: Path, dest: Path) -> None:
    members = Members()
    with reading_tar(shard, in_order=True) as (file, archive):
        for member in members_in(file, archive):
            members.add(file, member, shard)
    dest.write_bytes(_as_parquet(members, record_text(archive)))


def append_index(archive: tarfile.TarFile, members: Members) -> None:
    """Ends a shard that is being written with the index of those members."""
    index, member = _as_parquet(members, record_text(archive)), tarfile.TarInfo(INDEX_MEMBER)
    member.size = len(index) + _TRAILER.size
    start = archive.offset + tarfile.BLOCKSIZE
    archive.addfile(member, io.BytesIO(index + _TRAILER.pack(start, zlib.crc32(index), VERSION, _INDEX_MARK)))


def _index_within(shard: Path) -> bytes | None:
    """Returns the index that a shard ends with. There is none if anything was added or taken out since."""
    size = shard.stat().st_size
    with open_bytes(shard, keep=False) as file:
        file.seek(tail_start := max(0, size - max(_LEAST_TAIL_BYTES, size // _TAIL_SHARE)))
        tail = file.read().rstrip(b"\0")
        if len(tail) < _TRAILER.size or not tail.endswith(_INDEX_MARK):
            return None
        start, checksum, version, _ = _TRAILER.unpack(tail[-_TRAILER.size :])
        index = tail[max(0, start - tail_start) : -_TRAILER.size]
        if start < tail_start:
            file.seek(start)
            index = file.read(tail_start - start) + index
    return index if (version, checksum) == (VERSION, zlib.crc32(index)) else None


def index_of(shard: Path) -> ShardTable:
    """Returns a shard's index. One that has none is read whole the first time."""
    import pyarrow.parquet

    if (index := _index_within(shard)) is None:
        path = cache_dir("indexes") / f"{digest(VERSION, file_stamp(shard))}.parquet"
        index = derived(path, lambda dest: _build(shard, dest), source=str(shard)).path.read_bytes()
    table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(index)).read(use_threads=False)
    return table, json.loads(table.schema.metadata[b"about"])


def _check_nesting(value: Any, depth: int = 0) -> None:
    if depth > MOST_NESTING:
        raise RecursionError
    for part in value.values() if isinstance(value, dict) else value:
        if isinstance(part, dict | list):
            _check_nesting(part, depth + 1)


def parsed_json(text: object, name: str) -> dict[str, Any]:
    """Returns the fields in a JSON member. One that holds no object is one field, called `name`."""
    try:
        value = json.loads(text) if isinstance(text, str) else {}
        if isinstance(text, str) and text.count("[") + text.count("{") > MOST_NESTING:
            _check_nesting([value])
    except (ValueError, RecursionError):
        return {}  # so it has no target, which is reported with its name
    return value if isinstance(value, dict) else {name: value}
