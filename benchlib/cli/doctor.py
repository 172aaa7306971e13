"""`benchlib doctor`: what is installed, what is missing, and how to get it."""

import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata

from benchlib import __version__
from benchlib.base.cache import cache_dir
from benchlib.base.errors import BenchlibError
from benchlib.base.limits import usable_cores

_LEAST_SHARED_BYTES = 1 << 30
_IMPORT = "from benchlib.loading.registry import BACKENDS; BACKENDS[{!r}].loader_class()"

Finding = tuple[bool, str, str]  # whether all is well, with what, and the details


def _packages(names: tuple[str, ...], remedy: str) -> Iterator[Finding]:
    for name in names:
        try:
            yield True, name, metadata.version(name)
        except metadata.PackageNotFoundError:
            yield False, name, f"not installed. To get it: {remedy.format(name)}"


def _backends() -> Iterator[Finding]:
    from benchlib.loading.registry import BACKENDS

    for name, backend in BACKENDS.items():
        try:
            backend.check_available()
        except BenchlibError as error:
            yield False, f"backend {name}", str(error)
            continue
        problem = ""
        if backend.requires:  # in a process of its own, since a broken build can crash on import
            tried = subprocess.run(
                [sys.executable, "-c", _IMPORT.format(name)], capture_output=True, text=True
            )
            problem = (
                (tried.stderr.strip() or "it crashes on import").splitlines()[-1] if tried.returncode else ""
            )
        yield not problem, f"backend {name}", problem or "ready"


def _machine() -> Iterator[Finding]:
    from benchlib.data.decoding import turbojpeg

    slower = (
        "not found, which slows progressive JPEGs. To get it: conda install -c conda-forge 'libjpeg-turbo>=3'"
    )
    yield turbojpeg.library() is not None, "libjpeg-turbo 3", "found" if turbojpeg.library() else slower
    try:
        folder = cache_dir("")
        yield True, "cache", f"{folder}, {shutil.disk_usage(folder).free / 1e9:,.0f} GB free"
    except BenchlibError as error:
        yield False, "cache", str(error)
    if sys.platform == "linux":
        free = shutil.disk_usage("/dev/shm").free
        advice = (
            "" if free >= _LEAST_SHARED_BYTES else ", little for a DataLoader. In Docker, pass --shm-size=8g"
        )
        yield not advice, "/dev/shm", f"{free / 1e6:,.0f} MB free{advice}"


def findings() -> Iterator[Finding]:
    yield True, "benchlib", f"{__version__} on Python {platform.python_version()}, {usable_cores()} cores"
    core = list(_packages(("torch", "torchvision", "numba", "h5py", "pillow"), "pip install {}"))
    yield from core
    if all(well for well, _, _ in core):
        yield from _backends()
    yield from _packages(("jupyterlab", "ipywidgets", "papermill"), "pip install {}")
    yield from _machine()
