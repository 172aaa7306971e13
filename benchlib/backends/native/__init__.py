"""The `native` backend: benchlib's own compiled loader."""

from dataclasses import dataclass
from typing import Literal

from benchlib.backends.native.program import first_unsupported
from benchlib.loading.backend import Backend
from benchlib.loading.chunk_aware import ChunkOptions
from benchlib.loading.workers.loader import WorkerOptions


@dataclass(frozen=True)
class NativeOptions(ChunkOptions, WorkerOptions):
    format: Literal["beton", "hdf5", "tar", "parquet"] | None = None


NATIVE = Backend(
    "native",
    f"{__name__}.loader:native_loader",
    ("beton", "hdf5"),
    NativeOptions,
    first_unsupported=first_unsupported,
    runs_own_code=True,
    reads_urls=True,
    reads_any_format=True,
    takes_bands=True,
    has_stages=True,
    lineup={"encoding": (None, "jpeg", "raw")},  # None reads the source as it is
)
