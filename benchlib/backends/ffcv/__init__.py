"""The `ffcv` backend: FFCV's compiled pipeline over a `.beton` file."""

from dataclasses import dataclass
from typing import Literal

from benchlib.loading.backend import Backend, Options
from benchlib.recipes.steps import Flip, PaddedCrop, RandomResizedCrop, ResizedCentreCrop, Rotate


@dataclass(frozen=True)
class FfcvOptions(Options):
    order: Literal["sequential", "random", "quasi-random"] | None = None


FFCV = Backend(
    "ffcv",
    f"{__name__}.loader:FfcvLoader",
    ("beton",),
    FfcvOptions,
    steps=((RandomResizedCrop, ResizedCentreCrop), (PaddedCrop,), (Flip,), (Rotate,)),
    lineup={"encoding": ("jpeg", "raw")},
    requires="ffcv",
    install="install micromamba, mamba or conda and run `make clean setup` in benchlib's checkout; or: "
    "apt install g++ pkg-config libopencv-dev libturbojpeg0-dev && "
    "pip install ffcv==1.0.2 'opencv-python-headless<5' setuptools",
)
