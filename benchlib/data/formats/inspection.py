"""`benchlib.inspect`: how a source is stored, what a shuffled read costs, and what to change."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from benchlib.base import display
from benchlib.base.errors import counted
from benchlib.base.signatures import takes_options_of
from benchlib.data.formats.hdf5.advice import advice_on_sorted_blocks, how_it_is_stored
from benchlib.data.formats.hdf5.read import Hdf5Images
from benchlib.data.formats.location import Source
from benchlib.data.formats.source import open_source
from benchlib.data.joined import Joined
from benchlib.data.options import SourceArguments
from benchlib.data.rows import Rows
from benchlib.data.samples import Samples

_NO_ADVICE = ("Nothing to change.",)


@dataclass(frozen=True, repr=False)
class Inspection:
    x: str
    y: str
    samples: int
    classes: int
    layout: str  # "nhwc", "nchw", "nhw", "nf" for features, or "jpeg" for encoded images
    shape: tuple[int, ...]
    chunks: tuple[int, ...] | None = None  # None for contiguous. A Parquet file's are its row groups
    chunk_bytes: int | None = None  # uncompressed
    filters: tuple[str, ...] = ()
    compression_ratio: float = 1.0
    read_amplification: float = 1.0  # bytes decompressed to read one image alone, over that image's bytes
    advice: tuple[str, ...] = ()
    dtype: str = "uint8"
    target: str = "class"
    disk_bytes: int = 0

    def _facts(self) -> dict[str, object]:
        kinds: dict[str, Any] = {
            "class": f"in {counted(self.classes, 'class')}",
            "multilabel": f"with any of {self.classes:,} labels",
        }
        filters = f"{', '.join(self.filters)}, ratio {self.compression_ratio:.2f}"
        return {
            "features" if self.layout == "nf" else "images": f"{self.x} {self.shape}, {self.layout}".strip()
            + f", {self.dtype}" * (self.dtype != "uint8"),
            "labels": f"{self.y}, {self.samples:,} {kinds.get(self.target, 'floats')}".strip(", "),
            "chunks": f"{self.chunks}, {self.chunk_bytes:,} bytes each" if self.chunks else "contiguous",
            "filters": filters if self.filters else "none",
            "read amplification": f"{round(self.read_amplification, 1):,g}x for a shuffled read",
        }

    def __repr__(self) -> str:
        lines = (f"{name:<19} {text}" for name, text in self._facts().items())
        return "\n".join([*lines, *(f"- {advice}" for advice in self.advice or _NO_ADVICE)])

    def _repr_html_(self) -> str:
        return display.facts(self._facts()) + display.paragraphs(self.advice or _NO_ADVICE)


def _storage_of(samples: Samples) -> dict[str, Any]:
    if isinstance(first := samples.parts[0] if isinstance(samples, Joined) else samples, Hdf5Images):
        found = how_it_is_stored(first)
        return found | ({} if first is samples else {"shape": (len(samples), *found["shape"][1:])})
    if isinstance(samples, Rows) and not samples.are_encoded:
        return {"layout": samples.layout, "shape": samples.stored_shape}
    if not samples.encoded(0):
        return {"layout": "nhwc", "shape": (len(samples), *samples.array(0).shape)}
    if not (blocks := samples.blocks()) or not blocks.costly:
        return {"layout": "jpeg", "shape": (len(samples),)}
    advice = [
        f"A shuffled read takes {blocks.rows:,} images to deliver one. Load with native, which shuffles by "
        "row group."
    ]
    advice += advice_on_sorted_blocks(samples.targets, blocks.rows, "row groups")
    chunks = {"chunks": (blocks.rows,), "chunk_bytes": blocks.rows * blocks.row_bytes}
    return {
        "layout": "jpeg",
        "shape": (len(samples),),
        **chunks,
        "read_amplification": blocks.rows,
        "advice": tuple(advice),
    }


@takes_options_of(SourceArguments)
def inspect(path: Source, **options: Any) -> Inspection:
    """Reports how a source stores its images, what a shuffled read costs, and what to change.

    Args:
        path: Whatever `load` takes.
    """
    with closing(open_source(path, **options)) as samples:
        kinds: dict[str, Any] = {
            "dtype": samples.dtype.name,
            "target": samples.targets.kind,
            "disk_bytes": samples.disk_bytes,
        }
        return Inspection(
            samples.x, samples.y, len(samples.in_use()), len(samples.classes), **_storage_of(samples), **kinds
        )
