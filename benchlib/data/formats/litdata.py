"""LitData's chunks, in a folder with their labels. LitData itself writes and reads them."""

import asyncio
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchlib.base.cache import growing
from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.base.system import atomic
from benchlib.data.columns import Column, Columns
from benchlib.data.formats.format import Format
from benchlib.data.formats.record import Record, hashes_in, read_record
from benchlib.data.formats.shards import ShardStorage, image_files_in_turn, shards_for
from benchlib.data.listing import Listing
from benchlib.data.local_files import FileVersions, download, open_bytes
from benchlib.data.options import SourceOptions
from benchlib.data.remote.disk_cache import downloads_folder
from benchlib.data.samples import Samples, file_stamp
from benchlib.data.targets import Targets

_CHUNK_BYTES = 64 << 20  # what LitData recommends
_SCHEME = "benchlib://"


def library() -> Any:
    os.environ.setdefault("LITDATA_DISABLE_VERSION_CHECK", "1")  # which would ask the internet
    try:
        import litdata
    except ImportError as error:
        raise BenchlibError("This format needs LitData. To get it: pip install litdata") from error
    return litdata


class _Downloader:
    """LitData decides what to fetch and when. The requests are ours, so they take `storage_options`."""

    def __init__(self, folder: Path) -> None:
        self.__setstate__({"_folder": folder})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        downloaders = library().streaming.downloader

        class Through(downloaders.Downloader):  # type: ignore[name-defined]
            def download_file(self, url: str, dest: str) -> None:
                if not os.path.exists(dest):
                    with atomic(Path(dest)) as unfinished:
                        download(self._storage_options["from"]._folder / url.rpartition("/")[2], unfinished)
                self._notify_published(dest)

            async def adownload_file(self, url: str, dest: str) -> None:
                await asyncio.to_thread(self.download_file, url, dest)

        downloaders.register_downloader(_SCHEME, Through, overwrite=True)


class LitDataChunks(Samples):
    format = "litdata"

    def __init__(self, path: Path, bits: int | None) -> None:
        self.path, self.chunks = path, path / "chunks"
        try:
            with open_bytes(path / "about.json") as text, open_bytes(path / "labels.npy") as labels:
                about = self.record = read_record(text.read(), path)
                self.targets = Targets(np.load(labels), about["classes"])
            with open_bytes(self.chunks / "index.json") as index:
                if json.load(index)["config"]["data_format"] != [
                    "bytes",
                    "int",
                ]:  # LitData would unpickle others
                    raise ValueError
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise BenchlibError(
                f"{path} is no whole folder from benchlib.convert. Write it again."
            ) from error
        self.reads, self.exif, self.channels = about["reads"], about["exif"], about["channels"]
        self.bits = bits or about.get("bits")
        self._files = sorted(file for file in self.chunks.iterdir() if file.suffix == ".bin")
        self.stored_hashes = hashes_in([about], len(self))
        self._versions = [*map(FileVersions, self._files)]
        self.disk_bytes = sum(file.stat().st_size for file in self._files)
        self.stamp = digest(
            *map(file_stamp, [path / "about.json", path / "labels.npy", *self._files]), self.bits
        )
        self.are_originals, self.shapes_differ = self.reads == "original bytes", True

    def dataset(self, **options: Any) -> Any:
        """Returns LitData's `StreamingDataset`. It keeps the chunks of a remote folder on local disk."""
        if not self.is_remote:
            return library().StreamingDataset(str(self.chunks), **options)
        kept = growing(downloads_folder() / f"{self.stamp}.litdata", source=str(self.path))
        place = library().streaming.resolver.Dir(str(kept), f"{_SCHEME}chunks")
        return library().StreamingDataset(
            place, storage_options={"from": _Downloader(self.chunks)}, **options
        )

    def encoded(self, index: int) -> bytes:
        # For a single index it would fetch a range of bytes, which fails for the chunks that it now writes.
        return bytes(self.dataset()[int(index) : int(index) + 1][0]["image"])

    def image(self, index: int) -> Image.Image:
        return self.decoded(index, self.encoded(index))

    def files(self) -> Iterator[str]:
        return map(str, self._files)

    def check_files_of(self, indices: np.ndarray) -> None:
        for versions in self._versions * (len(indices) >= len(self)):  # once an epoch
            versions.check(opening=True)


def _write(samples: Samples, path: Path, storage: ShardStorage, workers: int, record: Record) -> None:
    """Writes the chunks. LitData's `optimize` would delete folders of its choice in the temporary folder."""
    (path / "chunks").mkdir(parents=True)
    chunks = max(shards_for(samples), samples.disk_bytes // _CHUNK_BYTES)
    writer = library().streaming.writer.BinaryWriter(
        str(path / "chunks"), chunk_size=-(-len(samples) // chunks)
    )
    for row, (_, data, _) in enumerate(image_files_in_turn(samples, storage, workers)):
        writer.add_item(row, {"image": data, "row": row})
    writer.done()
    writer._merge_no_wait()  # `merge` would wait for every rank to write
    np.save(path / "labels.npy", samples.labels[storage.rows(len(samples))])
    (path / "about.json").write_text(json.dumps({**record, "reads": storage.reads(samples)}))


def _list(path: Path, options: SourceOptions) -> Listing:
    if options.x is not None:
        raise BenchlibError(f"{path} has one image for each sample. Leave out x.")
    chunks = LitDataChunks(path, options.bits)
    labels = Column("label", chunks.labels, None, chunks.classes, chunks.targets.kind)
    return Listing(chunks, Columns.of(path, labels), options.y)


LITDATA = Format("litdata", _list, _write, ShardStorage, (".litdata",))
