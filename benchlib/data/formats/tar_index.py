"""Where the members of a tar shard lie. It is found once, and kept in the cache as Parquet."""

import json
import posixpath
import re
import tarfile
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from benchlib.base.cache import cache_dir, derived
from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.base.progress import heartbeat
from benchlib.data.folder import has_image_extension, is_visible
from benchlib.data.limits import MOST_NAME_CHARACTERS, MOST_TAR_HEADER_BYTES, check_sample_bytes
from benchlib.data.local_files import open_bytes
from benchlib.data.samples import file_stamp

KEY, AT, SIZE = "__key__", "@", "#"  # the last two come before an image's extension
RECORD_MARK = "benchlib "
_VERSION = 3
_TEXTS = ("cls", "cls2", "class", "label", "index", "inx", "id", "txt", "json")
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


@dataclass
class _Members:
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
        is_text = "." in name and name.rpartition(".")[2].lower() in _TEXTS and member.size <= LONGEST_TEXT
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
            self.texts[path] = file.read(member.size).decode("utf-8-sig", "surrogateescape").strip()
        else:
            self.images[path] = member.offset_data, member.size


def _walk(file: BinaryIO, shard: Path) -> tuple[_Members, str]:
    """Returns a shard's members, and the archive's comment."""
    if file.read(6).startswith(_COMPRESSED):
        raise tarfile.ReadError(
            "it is compressed, and so cannot be read in place. Decompress it to a plain .tar"
        )
    file.seek(0)
    members = _Members()
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", tarinfo=_Header) as archive:
        while member := archive.next():
            heartbeat()
            archive.members.clear()  # type: ignore[attr-defined]
            members.add(file, member, shard)
        # tarfile takes a damaged header, or a cut between two members, for the end.
        file.seek(archive.offset)
        if len(end := file.read(1 << 20)) < tarfile.BLOCKSIZE or end.strip(b"\0"):
            raise tarfile.ReadError(f"it is cut short or damaged at byte {archive.offset:,}")
        return members, archive.pax_headers.get("comment", "")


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


def _samples_among(members: _Members) -> list[dict[str, Any]]:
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


def _build(shard: Path, dest: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(shard, in_order=True, keep=False) as file:
            members, comment = _walk(file, shard)
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise BenchlibError(f"Cannot read {shard}: {error}. Write or fetch it again.") from error
    samples = _samples_among(members)
    columns = {}
    for name in dict.fromkeys([KEY, *(name for fields in samples for name in fields)]):
        cells = [fields.get(name) for fields in samples]
        if name.startswith((AT, SIZE)):
            columns[name] = pyarrow.array(cells, pyarrow.int64())
        else:  # as bytes, since a name need not be UTF-8
            encoded = [None if cell is None else cell.encode(errors="surrogateescape") for cell in cells]
            columns[name] = pyarrow.array(encoded, pyarrow.binary())
    record = comment.removeprefix(RECORD_MARK) if comment.startswith(RECORD_MARK) else ""
    about = {"record": record, "folders": sorted(members.folders), "tables": members.tables}
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata={"about": json.dumps(about)}), dest)


def index_of(shard: Path) -> Path:
    path = cache_dir("indexes") / f"{digest(_VERSION, file_stamp(shard))}.parquet"
    return derived(path, lambda dest: _build(shard, dest), source=str(shard)).path
