"""`benchlib.load`."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.utils.data import Dataset

from benchlib.formats.location import Source
from benchlib.loading.arguments import COMMON
from benchlib.loading.loader import Loader
from benchlib.loading.plan import make_plan
from benchlib.recipes.recipe import Recipe

if TYPE_CHECKING:
    import pandas as pd


def load(
    source: "Source | Sequence[Source] | Dataset | pd.DataFrame",
    *,
    backend: str = "auto",
    split: str = "train",
    root: Source | None = None,
    recipe: Recipe | str | None = None,
    image_size: int | tuple[int, int] | None = None,
    batch_size: int = 64,
    workers: int | None = None,
    shuffle: bool | None = None,
    seed: int = 0,
    drop_last: bool = False,
    dtype: str | torch.dtype = "float32",
    device: str | torch.device | None = None,
    channels_last: bool | None = None,
    copy: bool = True,
    exif: bool | None = None,
    on_error: str = "raise",
    x: str | None = None,
    y: str | Sequence[str] | None = None,
    unlabelled: bool = False,
    target: str | None = None,
    val_fraction: float | None = None,
    group: str | None = None,
    axes: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Loader:
    """Opens `source` as a loader of `(images, labels)` batches.

    `source` is a folder of class folders; a table or DataFrame that names images; HDF5, `.npy`, beton, tar or
    Parquet, as a file or a pattern; a PyTorch Dataset; "demo"; or the name of a dataset under `root`. A
    backend that reads another format converts it once, into the cache.
    `options` are `transform`, `subset`, `sampling`, `with_index` and the like, the backend's own (such as
    `variant` or `order`), and those of that conversion (such as `size` or `encoding`). docs/api.md describes
    every argument, and what every loader promises.
    """
    arguments = locals()
    options["storage_options"] = storage_options
    loader = make_plan(
        cast(Source, source), backend, {name: arguments[name] for name in COMMON} | options
    ).open()
    if backend == "auto" and loader.rank == 0:
        print(f"benchlib: backend='auto' chose {loader.backend}", file=sys.stderr)
    return loader
