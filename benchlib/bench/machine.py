"""What results record about the machine and its libraries. Nothing here names a host, user or path."""

import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import h5py
import psutil
import torch
from PIL import features

from benchlib.base.limits import usable_cores

_LIBRARIES = (
    "torch", "torchvision", "numpy", "pillow", "h5py", "hdf5plugin", "ffcv", "numba", "imagecodecs",
    "opencv-python-headless", "nvidia-dali-cuda110", "nvidia-dali-cuda120", "nvidia-dali-cuda130",
    "pyarrow", "webdataset", "litdata", "datasets", "spdl",
)  # fmt: skip


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text()):
            return found[1].strip()
    return platform.processor() or platform.machine()


def machine() -> dict[str, Any]:
    return {
        "cpu": _cpu_name(),
        "cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "system": f"{platform.system()} {platform.machine()}",
    }


def libraries() -> dict[str, str | None]:
    versions = {"python": platform.python_version(), "hdf5": h5py.version.hdf5_version}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {**versions, "libjpeg-turbo (pillow)": features.version("libjpeg_turbo")}
