"""The `dali-cpu` and `dali-gpu` backends."""

from dataclasses import replace

from benchlib.loading.backend import Backend
from benchlib.recipes.steps import Flip, PaddedCrop, RandomResizedCrop, ResizedCentreCrop, Rotate

DALI_CPU = Backend(
    "dali-cpu",
    f"{__name__}.loader:DaliLoader",
    ("files",),
    steps=((RandomResizedCrop, ResizedCentreCrop), (PaddedCrop,), (Flip,), (Rotate,)),
    requires="nvidia.dali",
    install="pip install nvidia-dali-cuda120",
)
DALI_GPU = replace(DALI_CPU, name="dali-gpu", loader=f"{__name__}.loader:DaliGpuLoader", needs_cuda=True)
