"""The runs behind chunking.ipynb and compression.ipynb."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from benchlib.bench.cases import as_list
from benchlib.bench.runner import run
from benchlib.errors import BenchlibError, check_int
from benchlib.formats.conversions import converted
from benchlib.formats.hdf5.codecs import SHUFFLE, parse_codec
from benchlib.formats.hdf5.format import HDF5
from benchlib.formats.hdf5.read import Hdf5Images
from benchlib.formats.hdf5.write import Hdf5Storage
from benchlib.formats.source import open_source
from benchlib.notebook import check
from benchlib.order.chunked import smallest_ring
from benchlib.results.summary import not_timed
from benchlib.sources.options import SOURCE_OPTIONS
from benchlib.sources.samples import Part, spread


class StorageSweep:
    """Measures storage alone: uint8 pixels with no recipe, from files that hold the same images.

    The source is decoded once, into an uncompressed file from which every other is written. So write rates
    show the cost of a codec, not that of decoding the originals.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        given = dict(arguments)
        count = check_int("max_images", given.pop("max_images"), 1)
        self.options = {"backend": "hdf5", "recipe": "none", "dtype": "uint8", **given}
        check(self.options)
        reading = {
            name: self.options.pop(name) for name in ("split", "root", *SOURCE_OPTIONS) if name in given
        }
        whole = open_source(given["source"], **reading).in_use()
        samples = Part(whole, spread(len(whole), count))
        if not samples.are_pictures:
            self._keep_values(samples.dtype.itemsize)
        resizing = {"size": given["size"]} if samples.are_pictures else {}
        staged = converted(
            samples, HDF5, Hdf5Storage.for_source(samples, {"chunk": None, **resizing})
        ).samples
        assert isinstance(staged, Hdf5Images)
        self._staged, self.options["source"] = staged, staged.path

    def _keep_values(self, value_bytes: int) -> None:
        """Bands are neither resized nor made JPEGs. Each codec is tried with their bytes shuffled, too."""
        options = {name: value for name, value in self.options.items() if name not in ("size", "quality")}
        codecs = as_list("compression", options["compression"])
        shuffled = [SHUFFLE + codec for codec in map(parse_codec, codecs) if codec and SHUFFLE not in codec]
        self.options = options | {"dtype": "float32", "compression": codecs + shuffled * (value_bytes > 1)}
        self.options |= {"encoding": "raw"} if "encoding" in options else {}

    def __repr__(self) -> str:
        staged = self._staged
        kept = f" {staged.dtype.name}. Their values are kept bit for bit, so size and JPEG do not apply"
        stored = f"{len(staged):,} images {staged.targets}, stored as {staged.row_shape}"
        return stored if staged.are_pictures else stored + kept

    def run(self, **changes: Any) -> pd.DataFrame:
        """A case that fails is an error here, since the comparisons need all of them."""
        table = run(**{**self.options, **changes})
        if (table["status"] == "failed").any():
            raise BenchlibError("\n".join(not_timed(table[table["status"] == "failed"])))
        return table

    def _largest(self, name: str) -> int:
        return max(value or 1 for value in as_list(name, self.options[name]))

    def on_largest_chunk(self, **changes: Any) -> pd.DataFrame:
        return self.run(**{"chunk": self._largest("chunk"), "workers": self._largest("workers"), **changes})

    def with_small_buffers(self) -> pd.DataFrame:
        """Chunk-aware reads with buffers from the smallest possible up to most of the file."""
        count, row_mb = len(self._staged), self._staged.read(0).nbytes / 1e6
        self._staged.close()
        least = smallest_ring(min(self._largest("chunk"), count), self._largest("batch_size"))
        sizes = {round(row_mb * max(least, share * count) + 0.1, 1) for share in (0, 0.6, 0.95)}
        codecs = [
            codec for codec in as_list("compression", self.options["compression"]) if parse_codec(codec)
        ]
        options = {"order": "chunk-aware", "buffer_mb": sorted(sizes), "preshuffle": [False, True]}
        return self.on_largest_chunk(compression=(codecs or [None])[0], **options)
