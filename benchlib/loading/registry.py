"""The table of backends. A new one is a module that declares a `Backend`, and a line here."""

import os
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

import torch

from benchlib.base.errors import BenchlibError, check_choice
from benchlib.loading.backend import Backend

_DECLARED = (
    "pytorch:PYTORCH",
    "hdf5:HDF5_BACKEND",
    "ffcv:FFCV",
    "dali:DALI_CPU",
    "dali:DALI_GPU",
    "native:NATIVE",
    "webdataset:WEBDATASET",
    "litdata:LITDATA",
    "huggingface:HUGGINGFACE",
    "spdl:SPDL",
)
BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (resolve_name(f"benchlib.backends.{name}") for name in _DECLARED)
}


def backend_names() -> tuple[str, ...]:
    return ("auto", "dali", *BACKENDS)


def choose_backend(name: str, format: str, options: Mapping[str, Any]) -> Backend:
    """Returns the backend that a name means.

    `format` is the source's, and `options` are those given beyond the ones that every backend takes.
    """
    check_choice("backend", name, backend_names())
    if name == "dali":
        name = "dali-gpu" if torch.cuda.is_available() else "dali-cpu"
    if name != "auto":
        return BACKENDS[name]
    # `native` is the fastest by the reference run. The source's usual backend has options that it lacks.
    native = BACKENDS["native"]
    second = next((b for b in BACKENDS.values() if b.reads(format) and b.is_usual), native)
    given = {name: value for name, value in options.items() if value is not None}
    foreign = given.keys() & set(second.options.choices()) - set(native.option_names)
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
    """Returns users' own backends."""
    return {name: backend for name, backend in BACKENDS.items() if name not in BUILT_IN_NAMES}


BUILT_IN_NAMES = ("usual", "all", *backend_names())
