"""`benchlib.load`."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.utils.data import Dataset

from benchlib.base.errors import BenchlibError
from benchlib.base.signatures import takes_options_of
from benchlib.data.datasets import OPAQUE, is_stream
from benchlib.data.formats.location import Source, runs_as_dataset
from benchlib.loading.arguments import LoadArguments
from benchlib.loading.current_engine import CurrentEngine
from benchlib.loading.earlier_loaders import check_against_earlier_loaders
from benchlib.loading.loader import Loader
from benchlib.loading.seeds import Seeds

if TYPE_CHECKING:
    import pandas as pd

_SAYING_THE_ORDER = ("shuffle", "split", "sampler", "batch_sampler", "sampling", "order")


def _check_says_its_order(dataset: Any, options: Mapping[str, Any]) -> None:
    """Refuses a Dataset unless the options say whether to shuffle it.

    A DataLoader does not shuffle by default, and other sources do. Either guess would harm someone.
    """
    if is_stream(dataset):
        if options.get("shuffle"):
            raise BenchlibError("An IterableDataset decides its own order. Leave out shuffle.")
    elif all(options.get(name) is None for name in _SAYING_THE_ORDER):
        raise BenchlibError(
            f"Say whether to shuffle this {type(dataset).__name__}: give shuffle=True to train on it, or "
            "shuffle=False to keep its order."
        )


@takes_options_of(LoadArguments)
def load(
    source: "Source | Sequence[Source] | Dataset | pd.DataFrame", *, backend: str = "auto", **options: Any
) -> Loader:
    """Opens `source` as a loader of `(images, labels)` batches, to use in place of a DataLoader.

    Args:
        source: A folder of class folders, a table or DataFrame that names images, an HDF5, .npy, beton, tar
            or Parquet file, a pattern or URL of those, COCO's, YOLO's or VOC's annotations, a PyTorch or
            Hugging Face Dataset, a dataset's name, or "demo".
        backend: native, pytorch, hdf5, ffcv, dali, webdataset, litdata, huggingface or spdl. One that needs
            another format converts the source once, into the cache. "auto" takes native where it can.
        variant: For pytorch, fast or textbook. For ffcv, tuned or stock.
        order: sequential, random, chunk-aware (native and hdf5) or quasi-random (ffcv).
        buffer_mb: The memory for a chunk-aware or streamed shuffle. By default 2000.
        mode: For hdf5: disk, memory, or swmr to follow a file as it is written.
        jpeg_index: For native: False keeps no index of the JPEGs, which makes later epochs slower.
        stream: For native: True reads shards from start to end, and False indexes them. By default it streams
            only large, remote shards that convert did not write.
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
    seeds = Seeds.of(options.pop("seed", None), options.pop("generator", None))
    if runs_as_dataset(source, options):
        _check_says_its_order(source, options)
    current = CurrentEngine(source, backend, options, seeds)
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
