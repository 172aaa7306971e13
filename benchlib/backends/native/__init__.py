"""The `native` backend: benchlib's own compiled loader."""

from dataclasses import dataclass
from typing import Literal

from benchlib.base.errors import check_bool, check_choice
from benchlib.data.datasets import OPAQUE
from benchlib.loading.backend import Backend
from benchlib.loading.orders.choice import ChunkOptions
from benchlib.loading.workers.datasets import Collate
from benchlib.loading.workers.loader import WorkerOptions
from benchlib.native.instructions import first_unsupported


@dataclass(frozen=True)
class NativeOptions(ChunkOptions, WorkerOptions):
    format: Literal["beton", "hdf5", "tar", "parquet"] | None = None
    jpeg_index: bool = True
    stream: bool | None = None
    collate_fn: Collate | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bool("jpeg_index", self.jpeg_index)
        check_choice("stream", self.stream, (None, True, False))

    @property
    def streams(self) -> bool | None:
        return self.stream


NATIVE = Backend(
    "native",
    f"{__name__}.choice:native_loader",
    ("beton", "hdf5"),
    NativeOptions,
    first_unsupported=first_unsupported,
    tries_steps_with="benchlib.native.agreement:agrees",
    runs_own_code=True,
    also_reads=(OPAQUE,),
    reads_urls=True,
    reads_any_format=True,
    takes_bands=True,
    moves_annotations=True,
    has_stages=True,
    has_index=True,
    lineup={"encoding": (None, "jpeg", "raw")},  # None reads the source as it is
)
