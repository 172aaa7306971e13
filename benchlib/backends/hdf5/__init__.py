"""The `hdf5` backend: h5py under a DataLoader."""

from dataclasses import dataclass
from typing import Literal

from benchlib.data.samples import Samples
from benchlib.loading.backend import Backend
from benchlib.loading.orders.choice import ChunkOptions
from benchlib.loading.workers.loader import WorkerOptions


@dataclass(frozen=True)
class Hdf5Options(ChunkOptions, WorkerOptions):
    mode: Literal["disk", "memory", "swmr"] = "disk"

    @property
    def follows_writer(self) -> bool:
        return self.mode == "swmr"

    def reads(self, samples: Samples) -> str:
        return samples.reads + " in memory" * (self.mode == "memory")


HDF5_BACKEND = Backend(
    "hdf5",
    f"{__name__}.loader:Hdf5Loader",
    ("hdf5",),
    Hdf5Options,
    runs_own_code=True,
    reads_urls=True,
    takes_bands=True,
    has_stages=True,
    lineup={"encoding": ("raw",)},
)
