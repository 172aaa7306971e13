"""`benchlib.load`."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Dataset

from benchlib.base.errors import BenchlibError
from benchlib.data.datasets import OPAQUE, is_stream
from benchlib.data.formats.location import Source, runs_as_dataset
from benchlib.loading.arguments import COMMON
from benchlib.loading.current_engine import CurrentEngine
from benchlib.loading.earlier_loaders import check_against_earlier_loaders
from benchlib.loading.loader import Loader
from benchlib.loading.seeds import Seeds
from benchlib.transforms.recipe import Recipe

if TYPE_CHECKING:
    import pandas as pd

_SAYING_THE_ORDER = ("shuffle", "split", "sampler", "batch_sampler", "sampling", "order")


def _check_says_its_order(dataset: Any, options: Mapping[str, Any]) -> None:
    """A DataLoader does not shuffle by default, and other sources do. Either guess would harm someone."""
    if is_stream(dataset):
        if options["shuffle"]:
            raise BenchlibError("An IterableDataset decides its own order. Leave out shuffle.")
    elif all(options.get(name) is None for name in _SAYING_THE_ORDER):
        raise BenchlibError(
            f"Say whether to shuffle this {type(dataset).__name__}: give shuffle=True to train on it, or "
            "shuffle=False to keep its order."
        )


def load(
    source: "Source | Sequence[Source] | Dataset | pd.DataFrame",
    *,
    backend: str = "auto",
    split: str | None = None,
    root: Source | None = None,
    recipe: Recipe | str | None = None,
    image_size: int | tuple[int, int] | None = None,
    batch_size: int | None = 64,
    workers: int | None = None,
    shuffle: bool | None = None,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    drop_last: bool = False,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    channels_last: bool | None = None,
    copy: bool = True,
    exif: bool | None = None,
    on_error: str = "raise",
    x: str | None = None,
    y: str | Sequence[str] | None = None,
    unlabelled: bool = False,
    target: str | None = None,
    masks: Source | None = None,
    palette: Sequence[Sequence[int]] | None = None,
    classes: Sequence[str] | None = None,
    val_fraction: float | None = None,
    group: str | None = None,
    columns: Sequence[str] | None = None,
    axes: str | None = None,
    bits: int | None = None,
    allow_outside: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    disk_cache_gb: float | None = None,
    transform: Callable[..., Any] | None = None,
    target_transform: Callable[..., Any] | None = None,
    batch_transform: Callable[..., Any] | None = None,
    subset: Any = None,
    sampling: str | None = None,
    sampler: Iterable[int] | None = None,
    batch_sampler: Iterable[Sequence[int]] | None = None,
    with_index: bool | None = None,
    group_by_aspect: bool | None = None,
    shard: bool | tuple[int, int] | None = None,
    **options: Any,
) -> Loader:
    """Opens `source` as a loader of `(images, labels)` batches, to use in place of a DataLoader.

    Args:
        source: A folder of class folders, a table or DataFrame that names images, an HDF5, .npy, beton, tar
            or Parquet file, a pattern or URL of those, COCO's, YOLO's or VOC's annotations, a PyTorch or
            Hugging Face Dataset, a dataset's name, or "demo".
        backend: native, pytorch, hdf5, ffcv, dali, webdataset, litdata, huggingface or spdl. One that needs
            another format converts the source once, into the cache. "auto" takes native where it can.
        split: train shuffles and augments. val and test do neither, nor does all, which gives every sample.
            By default train, unless the source's name says val or test.
        root: Where a table's images are, or where a named dataset is kept.
        recipe: What is done to each image: a Recipe, its name, or "none" for the stored pixels. By default a
            named dataset's own, segmentation for masks, flip for objects, clip for text, or else imagenet.
        image_size: The side of the images in a batch, in place of the recipe's.
        batch_size: Images in a batch.
        workers: Threads or processes that make batches. By default one for each core.
        shuffle: By default only the training split is shuffled. For a Dataset, say which.
        seed: Decides the order and the augmentation, together with the epoch. By default it is drawn from
            torch's generator, so that torch.manual_seed decides it.
        generator: Draws the seed, in place of torch's own generator.
        drop_last: Leaves out the last batch if it is short.
        dtype: float32, float16 or bfloat16, which are normalised, or uint8, which is not. By default
            what your transform gives, or else float32.
        device: Where batches arrive: cpu or cuda.
        channels_last: The memory layout of a batch. By default the backend's own.
        copy: False lets a backend overwrite a batch once you ask for the next.
        exif: Whether photos are turned upright. By default they are, except for an ImageFolder.
        on_error: raise, or skip to leave out unreadable files and bad rows.
        x: The column, dataset or field with the images, where several could be.
        y: The one with the labels, a list of columns, or a second file.
        unlabelled: Takes every image as one class.
        target: class, multilabel, float, mask, boxes, instances or text. By default it follows from the data.
        masks: The folder or pattern of the images' masks, or their column in a table or shard.
        palette: For masks in colours: the RGB of each class, in the order of their numbers.
        classes: The names of the classes in their order, as in classes=train.classes.
        val_fraction: The share to carve out as split="val", from a source that has no splits.
        group: A column whose samples all stay on one side of that split.
        columns: Each batch gains a dict of these columns of the table, shard or file.
        axes: nhwc or nchw, for an array whose shape does not tell.
        bits: How many bits of a 16-bit image are in use, such as 12.
        allow_outside: Lets an HDF5 file take its data from files outside its own folder.
        storage_options: For a URL: a dictionary of fsspec's options, such as its credentials.
        disk_cache_gb: For a URL: how much of what is fetched to keep on local disk, for later epochs.
        transform: Your own transform of a PIL image, and of its mask or objects, in place of the recipe.
        target_transform: Your own function of each label.
        batch_transform: Your own function of each finished (images, labels).
        subset: The samples to load, as indices or as a boolean for each row of the source.
        sampling: shuffle (the default), balanced to draw classes equally often, or histogram to balance a
            float target.
        sampler: Your own sampler, which then decides the order.
        batch_sampler: Your own sampler of whole batches.
        with_index: True makes batches (images, labels, indices).
        group_by_aspect: For masks or objects: True fills each batch with images of a like shape.
        shard: (rank, count) for this loader's share, in place of the process group's. False gives it all.
        persistent_workers: True keeps workers from epoch to epoch, which then miss changes to your Dataset.
        variant: For pytorch, fast or textbook. For ffcv, tuned or stock.
        order: sequential, random, chunk-aware (native and hdf5) or quasi-random (ffcv).
        buffer_mb: The memory for a chunk-aware shuffle. By default 2000.
        mode: For hdf5: disk, memory, or swmr to follow a file as it is written.
        jpeg_index: For native: False keeps no index of the JPEGs, which makes later epochs slower.
        shuffle_buffer: For webdataset: the samples that each worker mixes. By default 1000.
        start_method: How worker processes start: fork, spawn or forkserver.
        prefetch_factor: Batches that each worker makes ahead.
        timeout: Seconds to wait for a batch from worker processes.
        format: Has native read a converted copy: beton, hdf5, tar or parquet.
        size: The side of the images in a converted copy. By default 256, and None keeps their size.
        encoding: Of a converted copy: raw or jpeg.
        quality: Of a copy's JPEGs. By default 90.
        fit: How a copy gets its size: crop, stretch, short or long, as in convert.
        resizer: A copy's filter: bilinear, nearest, bicubic or lanczos.
        layout: Of a raw HDF5 copy: nhwc or nchw.
        chunk: Images in each chunk of a raw HDF5 copy.
        compression: Of a raw HDF5 copy: lzf, gzip, lz4, zstd or blosc2.
        channels: 1 stores a copy in gray.
        preshuffle: Writes a copy in shuffled order.
        preshuffle_seed: Decides that order.
    """
    arguments = {
        name: value for name, value in locals().items() if name not in ("source", "backend", "options")
    }
    given = {name: value for name, value in arguments.items() if name in COMMON or value is not None}
    seeds = Seeds.of(given.pop("seed"), given.pop("generator", None))
    if runs_as_dataset(source, given | options):
        _check_says_its_order(source, given | options)
    current = CurrentEngine(source, backend, given | options, seeds)
    loader = Loader(current)
    if current.plan.where.format != OPAQUE:
        try:
            check_against_earlier_loaders(loader, loader.source, current.plan.source_options)
        except BenchlibError:
            loader.close()
            raise
    if backend == "auto" and loader.rank == 0:
        print(f"benchlib: backend='auto' chose {loader.backend}", file=sys.stderr)
    return loader
