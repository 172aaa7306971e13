"""The table of backends. A new one is a module with a `Loader` subclass, and an entry here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from benchlib.errors import Unavailable, check_choice
from benchlib.formats.storage import STORAGE_OPTIONS
from benchlib.loaders.base import Loader


@dataclass(frozen=True)
class Backend:
    name: str
    loader: str  # "module:Class", imported only once chosen
    format: str  # what it reads: "files", "hdf5" or "beton"
    # Its own options, with their choices where those are fixed.
    options: Mapping[str, tuple[Any, ...] | None] = field(default_factory=dict)
    # The values that `run` measures for an option that it was not given.
    lineup: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    requires: str | None = None  # an optional library
    install: str = ""
    needs_cuda: bool = False

    @property
    def option_names(self) -> tuple[str, ...]:
        return (*self.options, *STORAGE_OPTIONS[self.format])

    def check_available(self) -> None:
        if self.requires and not _installed(self.requires):
            raise Unavailable(f"{self.name} is not installed. To get it: {self.install}")
        if self.needs_cuda and not torch.cuda.is_available():
            raise Unavailable(f"{self.name} needs a CUDA GPU, and PyTorch finds none. Use dali-cpu here.")

    def loader_class(self) -> type[Loader]:
        self.check_available()
        module, _, name = self.loader.partition(":")
        try:
            return getattr(import_module(module), name)
        except (ImportError, OSError) as error:
            if self.requires is None:
                raise
            raise Unavailable(f"{self.name} fails to import ({error}). To mend it: {self.install}") from error


def _installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # its parent package is missing
        return False


_HOOKS = dict.fromkeys(("transform", "target_transform", "start_method"))
_VARIANTS = ("textbook", "fast")
_GET_DALI = "pip install nvidia-dali-cuda120"
_GET_FFCV = (
    "install micromamba, mamba or conda and run `make clean setup` in benchlib's checkout; or: "
    "apt install g++ pkg-config libopencv-dev libturbojpeg0-dev && "
    "pip install ffcv==1.0.2 numba 'opencv-python-headless<5' setuptools"
)

BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            "pytorch",
            "benchlib.loaders.pytorch:PytorchLoader",
            "files",
            options={"variant": _VARIANTS, **_HOOKS},
            lineup={"variant": _VARIANTS},
        ),
        Backend(
            "hdf5",
            "benchlib.loaders.hdf5:Hdf5Loader",
            "hdf5",
            options={
                "order": ("sequential", "random", "chunk-aware"),
                "buffer_mb": None,
                "mode": ("disk", "memory", "swmr"),
                **_HOOKS,
            },
        ),
        Backend(
            "ffcv",
            "benchlib.loaders.ffcv:FfcvLoader",
            "beton",
            options={"order": ("sequential", "random", "quasi-random")},
            lineup={"encoding": ("jpeg", "raw")},
            requires="ffcv",
            install=_GET_FFCV,
        ),
        Backend(
            "dali-cpu", "benchlib.loaders.dali:DaliLoader", "files", requires="nvidia.dali", install=_GET_DALI
        ),
        Backend(
            "dali-gpu",
            "benchlib.loaders.dali:DaliGpuLoader",
            "files",
            requires="nvidia.dali",
            install=_GET_DALI,
            needs_cuda=True,
        ),
    )
}

# What `auto` tries for each format, fastest first by the reference run in results/.
_FASTEST_FIRST = {"files": ("dali-cpu", "pytorch"), "hdf5": ("hdf5",), "beton": ("ffcv",)}


def backend_names() -> tuple[str, ...]:
    return ("auto", "dali", *BACKENDS)


def choose_backend(name: str, format: str, options: Mapping[str, Any]) -> Backend:
    """`format` is the source's, and `options` are those given beyond the ones that every backend takes."""
    check_choice("backend", name, backend_names())
    if name == "dali":
        name = "dali-gpu" if torch.cuda.is_available() else "dali-cpu"
    if name != "auto":
        return BACKENDS[name]
    *others, last = (BACKENDS[name] for name in _FASTEST_FIRST[format])
    for backend in others:
        if set(options) <= set(backend.option_names):
            try:
                backend.loader_class()
            except Unavailable:
                continue
            return backend
    return last
