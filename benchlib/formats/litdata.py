"""LitData's chunks, as a copy for the `litdata` backend. Its own writer makes them."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchlib.formats.format import Format
from benchlib.formats.shards import ShardStorage, image_files_in_turn, shards_for
from benchlib.sources.local_files import FileVersions
from benchlib.sources.options import SourceOptions
from benchlib.sources.samples import Samples, file_stamp
from benchlib.sources.targets import Targets

_CHUNK_BYTES = 64 << 20  # what LitData recommends


def library() -> Any:
    os.environ.setdefault("LITDATA_DISABLE_VERSION_CHECK", "1")  # which would ask the internet
    import litdata

    return litdata


class LitDataChunks(Samples):
    format = "litdata"

    def __init__(self, path: Path) -> None:
        self.path, self.chunks = path, path / "chunks"
        about = json.loads((path / "about.json").read_text())
        self.reads, self.exif, self.channels = about["reads"], about["exif"], about["channels"]
        self.targets = Targets(np.load(path / "labels.npy"), about["classes"])
        self._files = sorted(self.chunks.glob("*.bin"))
        self._versions = [*map(FileVersions, self._files)]
        self.disk_bytes, self.stamp = (
            sum(f.stat().st_size for f in self._files),
            file_stamp(path / "about.json"),
        )

    def encoded(self, index: int) -> bytes:
        return bytes(library().StreamingDataset(str(self.chunks))[int(index)]["image"])

    def image(self, index: int) -> Image.Image:
        return self.decoded(index, self.encoded(index))

    def files(self) -> Iterator[str]:
        return map(str, self._files)

    def check_files_of(self, indices: np.ndarray) -> None:
        for versions in self._versions * (len(indices) >= len(self)):  # once an epoch
            versions.check(opening=True)


def _write(samples: Samples, path: Path, storage: ShardStorage, workers: int) -> None:
    """Not with `optimize`, which deletes folders of its own choice in the system's temporary folder."""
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
    about = {"reads": storage.reads(samples), "exif": samples.exif, "channels": storage.channels}
    (path / "about.json").write_text(json.dumps({**about, "classes": samples.classes}))


def _open(path: Path, options: SourceOptions) -> Samples:
    return LitDataChunks(path)


LITDATA = Format("litdata", _open, _write, ShardStorage)
