"""The table of backends. A new one is a module with a `Loader` subclass, and an entry here."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from benchlib.errors import BenchlibError, Unavailable, check_choice
from benchlib.formats.storage import STORAGE_OPTIONS
from benchlib.loading.loader import Loader


@dataclass(frozen=True)
class Backend:
    name: str
    loader: str | Callable[..., Loader]  # "module:Class" is imported only once chosen
    # What it reads, of "files", "hdf5", "beton" and "arrays". It converts to the first that suits.
    formats: tuple[str, ...]
    # Its own options, with their choices where those are fixed.
    options: Mapping[str, tuple[Any, ...] | None] = field(default_factory=dict)
    # The values that `run` measures for an option that it was not given.
    lineup: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    requires: str | None = None  # an optional library
    install: str = ""
    needs_cuda: bool = False

    @property
    def option_names(self) -> tuple[str, ...]:
        return (*self.options, *dict.fromkeys(n for f in self.formats for n in STORAGE_OPTIONS.get(f, ())))

    def takes(self, options: Mapping[str, Any]) -> bool:
        """`options` may hold lists of values."""
        for name, given in options.items():
            values, choices = given if isinstance(given, list | tuple) else [given], self.options.get(name)
            if name not in self.option_names or (choices and any(value not in choices for value in values)):
                return False
        return True

    def format_for(self, source_format: str, options: Mapping[str, Any]) -> str:
        """The format that it converts such a source to, where it has to or `options` ask for that."""
        if "format" in options:
            return options["format"]
        asked = {name for name in options if name in STORAGE_OPTIONS["hdf5"]}
        written = [f for f in self.formats if f in STORAGE_OPTIONS and asked <= set(STORAGE_OPTIONS[f])]
        return source_format if source_format in written else written[0]

    def check_available(self) -> None:
        if self.requires and not _installed(self.requires):
            raise Unavailable(f"{self.name} is not installed. To get it: {self.install}")
        if self.needs_cuda and not torch.cuda.is_available():
            raise Unavailable(f"{self.name} needs a CUDA GPU, and PyTorch finds none. Use dali-cpu here.")

    def loader_class(self) -> Callable[..., Loader]:
        self.check_available()
        if not isinstance(self.loader, str):
            return self.loader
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
_HDF5_ORDERS = ("sequential", "random", "chunk-aware")
_VARIANTS = ("textbook", "fast")
_GET_DALI = "pip install nvidia-dali-cuda120"
_GET_FFCV = (
    "install micromamba, mamba or conda and run `make clean setup` in benchlib's checkout; or: "
    "apt install g++ pkg-config libopencv-dev libturbojpeg0-dev && "
    "pip install ffcv==1.0.2 'opencv-python-headless<5' setuptools"
)

BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            "pytorch",
            "benchlib.backends.pytorch:PytorchLoader",
            ("files", "arrays"),
            options={"variant": _VARIANTS, **_HOOKS},
            lineup={"variant": _VARIANTS},
        ),
        Backend(
            "hdf5",
            "benchlib.backends.hdf5.loader:Hdf5Loader",
            ("hdf5",),
            options={
                "order": _HDF5_ORDERS,
                "buffer_mb": None,
                "mode": ("disk", "memory", "swmr"),
                **_HOOKS,
            },
        ),
        Backend(
            "ffcv",
            "benchlib.backends.ffcv.loader:FfcvLoader",
            ("beton",),
            options={"order": ("sequential", "random", "quasi-random")},
            lineup={"encoding": ("jpeg", "raw")},
            requires="ffcv",
            install=_GET_FFCV,
        ),
        Backend(
            "dali-cpu",
            "benchlib.backends.dali.loader:DaliLoader",
            ("files",),
            requires="nvidia.dali",
            install=_GET_DALI,
        ),
        Backend(
            "dali-gpu",
            "benchlib.backends.dali.loader:DaliGpuLoader",
            ("files",),
            requires="nvidia.dali",
            install=_GET_DALI,
            needs_cuda=True,
        ),
        Backend(
            "native",
            "benchlib.backends.native.loader:NativeLoader",
            ("beton", "hdf5", "files", "arrays"),
            options={
                "format": ("beton", "hdf5"),
                "order": _HDF5_ORDERS,
                "buffer_mb": None,
                "batch_transform": None,
            },
            lineup={"encoding": (None, "jpeg", "raw")},  # None reads the source as it is
        ),
    )
}

# What `auto` takes in place of `native`, the fastest by the reference run, for options that only these have.
_SECOND_CHOICE = {"files": "pytorch", "arrays": "pytorch", "hdf5": "hdf5", "beton": "ffcv"}


def backend_names() -> tuple[str, ...]:
    return ("auto", "dali", *BACKENDS)


def choose_backend(name: str, format: str, options: Mapping[str, Any]) -> Backend:
    """`format` is the source's, and `options` are those given beyond the ones that every backend takes."""
    check_choice("backend", name, backend_names())
    if name == "dali":
        name = "dali-gpu" if torch.cuda.is_available() else "dali-cpu"
    if name != "auto":
        return BACKENDS[name]
    native, second = BACKENDS["native"], BACKENDS[_SECOND_CHOICE[format]]
    given = {name: value for name, value in options.items() if value is not None}
    foreign = given.keys() & set(second.options) - set(native.option_names)
    return second if foreign or (second.takes(given) and not native.takes(given)) else native


def import_plugins(modules: Iterable[str]) -> None:
    """Modules that register backends. They may be in the working directory."""
    for module in modules:
        sys.path += [] if os.getcwd() in sys.path else [os.getcwd()]
        try:
            import_module(module)
        except ImportError as error:
            raise BenchlibError(
                f"Cannot import the plugin {module}: {error}. Give a module's name."
            ) from error


def registered() -> dict[str, Backend]:
    """Users' own backends."""
    return {name: backend for name, backend in BACKENDS.items() if name not in BUILT_IN_NAMES}


BUILT_IN_NAMES = ("all", *backend_names())
