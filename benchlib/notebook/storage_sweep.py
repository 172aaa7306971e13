"""The runs behind chunking.ipynb and compression.ipynb."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from benchlib.bench.cases import as_list
from benchlib.bench.runner import run
from benchlib.errors import BenchlibError, check_int
from benchlib.formats.conversions import converted
from benchlib.formats.hdf5.codecs import parse_codec
from benchlib.formats.hdf5.format import HDF5
from benchlib.formats.hdf5.read import Hdf5Images
from benchlib.formats.hdf5.write import Hdf5Storage
from benchlib.formats.source import open_source
from benchlib.notebook import check
from benchlib.order.chunked import smallest_ring
from benchlib.results.summary import not_timed
from benchlib.sources.samples import Spread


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
        whole = open_source(
            given["source"], self.options.pop("split", "train"), root=self.options.pop("root", None)
        )
        samples = Spread(whole, count)
        storage = Hdf5Storage(size=given["size"], chunk=None, channels=samples.channels)
        staged = converted(samples, HDF5, storage).samples
        assert isinstance(staged, Hdf5Images)
        self._staged, self.options["source"] = staged, staged.path

    def __repr__(self) -> str:
        staged = self._staged
        return f"{len(staged):,} images in {len(staged.classes):,} classes, stored as {staged.row_shape}"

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
