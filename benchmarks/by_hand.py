"""Training recipes as one would write them directly in FFCV and in DALI, without benchlib."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch  # noqa: F401 - before DALI

from benchlib.data.formats.source import open_source
from benchlib.data.image_files import ImageFiles
from benchlib.data.samples import Samples
from benchlib.transforms.recipe import Recipe

MEAN, STD = 255 * np.array(Recipe().mean), 255 * np.array(Recipe().std)


@dataclass
class ByHand:
    """Gives a pipeline the few members that the clock asks of a loader."""

    pipeline: Iterable[Any]
    samples: Samples
    batches_ahead: int
    batches_per_cycle = 1

    def __iter__(self) -> Iterator[Any]:
        return iter(self.pipeline)

    def files(self) -> Iterator[str]:
        return self.samples.files()

    def set_epoch(self, epoch: int) -> None:
        """Not needed: these pipelines seed themselves anew in each process."""

    def decoded(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        """Not needed: the process ends."""


def _flip_in_place() -> Any:
    from ffcv.pipeline.compiler import Compiler
    from ffcv.pipeline.operation import Operation

    from benchlib.backends.ffcv.decoder import mirror_in_place

    class Flip(Operation):
        def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, None]:
            return replace(previous_state, jit_mode=True), None

        def generate_code(self) -> Callable[..., np.ndarray]:
            each, mirror = Compiler.get_iterator(), mirror_in_place

            def flip(images: np.ndarray, _: None) -> np.ndarray:
                for slot in each(len(images)):
                    if np.random.random() < 0.5:
                        mirror(images[slot])
                return images

            flip.is_parallel = True  # type: ignore[attr-defined]
            return flip

    return Flip()


def _ffcv(path: Path, batch_size: int, workers: int, augment: list[Any]) -> ByHand:
    from ffcv.fields.decoders import IntDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import NormalizeImage, Squeeze, ToTensor, ToTorchImage

    image = [*augment, NormalizeImage(MEAN, STD, np.float32), ToTensor(), ToTorchImage()]
    pipelines = {"image": image, "label": [IntDecoder(), ToTensor(), Squeeze()]}
    options = {"order": OrderOption.RANDOM, "os_cache": True, "drop_last": False}
    loader = Loader(str(path), batch_size, workers, pipelines=pipelines, **options)
    return ByHand(loader, open_source(path), batches_ahead=4)


def ffcv_by_hand(path: Path, batch_size: int, workers: int, stock_flip: bool) -> ByHand:
    from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
    from ffcv.transforms import RandomHorizontalFlip

    flip = RandomHorizontalFlip() if stock_flip else _flip_in_place()
    return _ffcv(path, batch_size, workers, [RandomResizedCropRGBImageDecoder((224, 224)), flip])


def ffcv_cifar_by_hand(path: Path, batch_size: int, workers: int) -> ByHand:
    """Without the rotation, which FFCV lacks."""
    from ffcv.fields.decoders import SimpleRGBImageDecoder
    from ffcv.transforms import RandomHorizontalFlip, RandomTranslate

    return _ffcv(
        path, batch_size, workers, [SimpleRGBImageDecoder(), RandomHorizontalFlip(), RandomTranslate(4)]
    )


def dali_by_hand(root: Path, batch_size: int, workers: int) -> ByHand:
    from nvidia.dali import Pipeline, fn
    from nvidia.dali.plugin.pytorch import DALIClassificationIterator, LastBatchPolicy

    files = cast(ImageFiles, open_source(root))
    names = [files.name(index) for index in range(len(files))]
    pipeline = Pipeline(batch_size=batch_size, num_threads=workers, device_id=None)
    with pipeline:
        encoded, labels = fn.readers.file(
            files=names,
            labels=files.labels.tolist(),
            shuffle_after_epoch=True,
            dont_use_mmap=True,
            name="files",
        )
        images = fn.resize(fn.decoders.image_random_crop(encoded, device="cpu"), size=(224, 224))
        options = {"mean": MEAN.tolist(), "std": STD.tolist(), "output_layout": "HWC"}
        pipeline.set_outputs(
            fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), **options), labels
        )
    iterator = DALIClassificationIterator(
        pipeline, reader_name="files", auto_reset=True, last_batch_policy=LastBatchPolicy.PARTIAL
    )
    return ByHand(iterator, files, batches_ahead=3)
