"""`ffcv` with `variant="stock"`: FFCV's own operations and thread, as its examples have them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty
from typing import Any

import ffcv
import numba
import numpy as np
from ffcv.fields import decoders
from ffcv.loader import OrderOption
from ffcv.memory_managers import OSCacheManager
from ffcv.pipeline.compiler import Compiler
from ffcv.transforms import NormalizeImage, RandomHorizontalFlip, ToTensor, ToTorchImage

from benchlib.backends.ffcv import FfcvOptions
from benchlib.backends.ffcv.loader import check_not_forked, torch_threads_kept
from benchlib.base.errors import Unavailable
from benchlib.base.system import swapped
from benchlib.data.formats.beton import Beton
from benchlib.loading.batch import Batches
from benchlib.loading.engine import Engine
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.setup import Setup
from benchlib.transforms.geometry import Flip, RandomResizedCrop, ResizedCentreCrop
from benchlib.transforms.steps import Step, sides


@contextmanager
def numba_types_kept() -> Iterator[None]:
    """Keeps FFCV from changing Numba's types.

    To declare its reader's types, FFCV alters one that all Numba code shares. Numba can infer them.
    """
    usual = Compiler.compile
    with (
        swapped(OSCacheManager, "state_type", numba.none),
        swapped(Compiler, "compile", lambda code, signature=None: usual(code)),
    ):
        yield


def _operation(step: Step) -> Any:
    match step:
        case RandomResizedCrop(size, scale, ratio):
            return decoders.RandomResizedCropRGBImageDecoder(sides(size), scale, ratio)
        case ResizedCentreCrop(int(size), short_side):
            return decoders.CenterCropRGBImageDecoder((size, size), size / short_side)
        case Flip(probability):
            return RandomHorizontalFlip(probability)
    raise Unavailable(f"Stock FFCV cannot run the step {step}. Leave out variant='stock'.")


class StockLoader(Engine):
    samples: Beton
    batches_ahead = 4
    caveats = ("its crops and flips do not follow from the seed", "a damaged JPEG goes unnoticed")

    def __init__(self, setup: Setup[Beton], options: FfcvOptions) -> None:
        samples, settings = setup.samples, setup.settings
        super().__init__(setup)
        self._pins_anew = settings.copy  # FFCV pins its ring
        check_not_forked()
        if self.channels != 3 or not settings.shape or options.order == "quasi-random":
            raise Unavailable(
                "Stock FFCV is set up for RGB, a crop, and a true shuffle. Leave out variant='stock'."
            )
        steps = [*map(_operation, settings.steps)]
        if settings.dtype == "float32" and self.device.type == "cpu":
            steps.append(
                NormalizeImage(*(255 * np.array(values) for values in settings.mean_std(3)), np.float32)
            )
        pipelines = dict.fromkeys(samples.fields) | {
            samples.image_field: [*steps, ToTensor(), ToTorchImage()]
        }
        threads = min(max(1, settings.workers), numba.config.NUMBA_NUM_THREADS)
        with torch_threads_kept(), numba_types_kept():
            self._ffcv = ffcv.Loader(
                str(samples.path),
                self.batch_size,
                threads,
                order=OrderOption.SEQUENTIAL,
                pipelines=pipelines,
                drop_last=False,
            )

    def _batches(self, batches: PlannedBatches, epoch: int) -> Batches:
        self.samples.check_unchanged()
        self._ffcv.indices = self._ffcv.traversal_order.indices = np.concatenate(batches[:]).astype(np.uint64)
        with torch_threads_kept():
            made = iter(self._ffcv)
        try:
            for indices, (images,) in zip(batches, made, strict=False):
                yield images.clone() if self.settings.copy else images, self.samples.labels[indices]
        finally:
            made.close()
            while made.is_alive():  # its thread ends only once it has room for what it has made
                with suppress(Empty):
                    made.output_queue.get(timeout=0.01)
