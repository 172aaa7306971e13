"""`native` for masks and objects: the transform draws and moves the boxes, and kernels make the pixels."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from benchlib.backends.native import NativeOptions
from benchlib.backends.native.own_code import ProcessLoader
from benchlib.backends.native.worker_context import WorkerContext
from benchlib.base.parallel import over_spans
from benchlib.base.randomness import seeded
from benchlib.compiled.albumentations_pipeline import is_pipeline, run_pipeline
from benchlib.compiled.context import Context
from benchlib.compiled.paired.run import placeholder_of, run_on_sample
from benchlib.compiled.undecoded.arrays import Region, UndecodedArray, Watcher
from benchlib.data.decoding.decode import check_intact, to_array
from benchlib.data.fetching import fetched_in_turn, fetched_together
from benchlib.data.samples import Samples
from benchlib.loading.annotated.batches import AnnotatedBatches
from benchlib.loading.annotated.example import Example, Stored
from benchlib.loading.description import StepList
from benchlib.loading.settings import Settings
from benchlib.loading.setup import Setup
from benchlib.native.jpeg_index import JpegIndex
from benchlib.native.photo import UPRIGHT, Box, Photo
from benchlib.order.shuffle import sample_seeds

_INDEXED_PER_TASK = 256


def _index_of(samples: Samples) -> JpegIndex | None:
    return JpegIndex.named(str(samples.path))


def _add_to_index(samples: Samples, indices: range) -> None:
    jpeg_index = _index_of(samples)
    for index in fetched_in_turn(samples, indices):
        if photo := Photo.checked(samples.encoded(index) or b"", jpeg_index):
            photo.crop(Box(0, 0, 1, 1))


def _intact_pixels(example: Example) -> np.ndarray:
    check_intact(example.stored.data, example.name)
    return to_array(example.decode())


class CompiledBatches(AnnotatedBatches):
    def __init__(self, samples: Samples, settings: Settings, keeps_index: bool) -> None:
        self._keeps_index, self._owner, self._context = keeps_index, 0, Context()
        super().__init__(samples, settings)

    def _stored(self, index: int, data: bytes) -> Stored:
        photo = Photo.checked(data, self._context.jpeg_index)
        if photo is None or photo.exif_orientation < UPRIGHT:
            return super()._stored(index, data)
        return Stored(data, photo.height, photo.width, photo.exif_orientation, photo)

    def _photo(self, example: Example) -> Photo | None:
        photo = example.stored.photo
        return photo.as_exif_says() if photo and example.is_turned else photo

    def _picture(self, example: Example) -> Any:
        photo = self._photo(example)
        return placeholder_of(photo, partial(_intact_pixels, example)) if photo else example.decode()

    def _call(self, transform: Any, picture: Any, target: Any) -> Any:
        return run_on_sample([transform], (picture, target), self._context)

    def _call_pipeline(self, pipeline: Any, example: Example, data: dict[str, Any]) -> Any:
        if not is_pipeline(pipeline) or not (photo := self._photo(example)):
            return super()._call_pipeline(pipeline, example, data)

        def as_bgr() -> np.ndarray:
            return _intact_pixels(example)[..., ::-1]

        image = UndecodedArray(Region(photo, Box(0, 0, photo.height, photo.width), False, as_bgr), Watcher())
        return run_pipeline(pipeline, type(pipeline).__call__, data | {"image": image}, self._context)

    def sample(self, index: int, seed: int, data: bytes | None = None) -> tuple[torch.Tensor, Any]:
        self._context.start_sample()
        return super().sample(index, seed, data)

    def _stacked_masks(self, masks: list[torch.Tensor]) -> torch.Tensor:
        out = self._context.allocate_batch((len(masks), *masks[0].shape), np.int64)
        for row, mask in zip(out, masks, strict=True):
            row[:] = mask.numpy()
        return torch.from_numpy(out)

    def _collated(self, images: list[torch.Tensor], targets: list[Any]) -> tuple[Any, Any]:
        with self._context.stacking(by_default_collate=True):
            return super()._collated(images, targets)

    def in_process(
        self, indices: np.ndarray, draws: np.ndarray, seed: int, epoch: int, rows: Any
    ) -> tuple[Any, Any]:
        """Makes a batch. `rows` starts with the images' bytes, if they have been read already."""
        if self._owner != os.getpid():
            index = _index_of(self.samples) if self._keeps_index else None
            self._owner, self._context = (
                os.getpid(),
                (WorkerContext if self.settings.workers else Context)(index),
            )
        self._context.start_batch(len(indices))
        files = [row.tobytes() for row in rows[0]] if rows else None
        with fetched_together(self.samples, () if rows else indices):
            return self._context.finished(self.batch(indices, sample_seeds(draws, seed, epoch), files))

    def described(self) -> list[str]:
        """Returns the lines of `loader.steps`, from what happens to one sample."""
        self._context.notes = {}
        with seeded(0):
            self.sample(int(self.others[0]), 0)
        return sorted(self._context.notes, key=lambda note: not note.startswith("Decoding"))


class AnnotatedLoader(ProcessLoader):
    _worker_method = "in_process"

    def __init__(self, setup: Setup, options: NativeOptions) -> None:
        samples = setup.samples
        super().__init__(setup, replace(options, jpeg_index=False))  # which it keeps by content
        self._keeps_index = options.jpeg_index
        maker = self._processes.portable(
            "transform", CompiledBatches(setup.samples, setup.settings, options.jpeg_index)
        )
        self._make_worker = partial(_closed_first, samples, maker)

    @property
    def steps(self) -> StepList:
        return StepList(CompiledBatches(self.samples, self.settings, keeps_index=False).described())

    def build_index(self) -> dict[str, float]:
        if not self._keeps_index or not (index := _index_of(self.samples)):
            return {}
        add, count = partial(_add_to_index, self.samples), len(self.samples)
        return index.built_by(
            partial(over_spans, add, count, _INDEXED_PER_TASK, "Indexing"), self.samples.stamp
        )


def _closed_first(samples: Samples, worker: Any) -> Any:
    samples.close()  # the processes that are about to start must not inherit an open file
    return worker
