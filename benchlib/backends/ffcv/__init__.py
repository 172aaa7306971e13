"""The `ffcv` backend: FFCV's compiled pipeline over a `.beton` file."""

from dataclasses import dataclass
from typing import Literal

from benchlib.loading.backend import Backend
from benchlib.loading.options import Options
from benchlib.transforms.geometry import Flip, PaddedCrop, RandomResizedCrop, ResizedCentreCrop, Rotate
from benchlib.transforms.steps import Step, Steps, first_out_of_place

_PLACES = ((RandomResizedCrop, ResizedCentreCrop), (PaddedCrop,), (Flip,), (Rotate,))


def _first_unsupported(steps: Steps) -> Step | None:
    """Returns the first step that FFCV cannot run.

    FFCV has one filter, and only its random crop can have unequal sides.
    """
    first = steps[0] if steps else None
    if isinstance(first, RandomResizedCrop | ResizedCentreCrop):
        square = isinstance(first.size, int)
        if first.interpolation != "bilinear" or not (square or isinstance(first, RandomResizedCrop)):
            return first
        return first_out_of_place(steps, _PLACES if square else (_PLACES[0], (Flip,)))
    return first_out_of_place(steps, ((Flip,),))


@dataclass(frozen=True)
class FfcvOptions(Options):
    order: Literal["sequential", "random", "quasi-random"] | None = None
    variant: Literal["tuned", "stock"] = "tuned"


FFCV = Backend(
    "ffcv",
    f"{__name__}.variants:ffcv_loader",
    ("beton",),
    FfcvOptions,
    first_unsupported=_first_unsupported,
    makes_views=False,
    takes_any_batches=False,
    lineup={"encoding": ("jpeg", "raw")},
    in_full_lineup={"variant": "stock", "encoding": "jpeg"},
    requires="ffcv",
    install="install micromamba, mamba or conda and run `make clean setup` in benchlib's checkout; or: "
    "apt install g++ pkg-config libopencv-dev libturbojpeg0-dev && "
    "pip install ffcv==1.0.2 'opencv-python-headless<5' setuptools",
)
