"""`native` for arrays that are no pictures. Crops and flips are views in NumPy, and need no kernel."""

from functools import partial
from typing import cast

import numpy as np
import torch
from torchvision.transforms import InterpolationMode, functional

from benchlib.backends.native import NativeOptions
from benchlib.backends.native.threads import Pending, Request, ThreadedLoader
from benchlib.base.errors import BenchlibError
from benchlib.data.rows import Rows
from benchlib.loading.batch import Batches, Made
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.settings import Settings
from benchlib.loading.setup import Setup
from benchlib.order.shuffle import sample_seeds
from benchlib.transforms import geometry
from benchlib.transforms.steps import Shape, Step, sides

_STEPS = (
    geometry.RandomResizedCrop,
    geometry.ResizedCentreCrop,
    geometry.PaddedCrop,
    geometry.Flip,
    geometry.RandomVerticalFlip,
)


def runs_in_threads(settings: Settings) -> bool:
    plain = all(type(s) in _STEPS and vars(s).get("interpolation") != "random" for s in settings.steps)
    return plain and len(settings.views) == 1 and not settings.own_code


def _resized(values: np.ndarray, shape: Shape, interpolation: str) -> np.ndarray:
    if values.shape[:2] == shape:
        return values
    planes = torch.from_numpy(values.copy()).permute(2, 0, 1)
    return functional.resize(planes, list(shape), InterpolationMode(interpolation)).permute(1, 2, 0).numpy()


def _after(step: Step, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns values shaped (H, W, C) after one step."""
    match step:
        case geometry.RandomResizedCrop(size, _, _, interpolation):
            top, left, rows, columns = step.box_in(values.shape[:2], rng)
            return _resized(values[top : top + rows, left : left + columns], sides(size), interpolation)
        case geometry.ResizedCentreCrop(size, short_side, interpolation):
            whole = geometry.Resize(short_side).shape_after(values.shape[:2]) or (0, 0)
            top, left = (round((have - need) / 2) for have, need in zip(whole, sides(size), strict=True))
            return _resized(values, whole, interpolation)[top:, left:][: sides(size)[0], : sides(size)[1]]
        case geometry.PaddedCrop(size, pad):
            top, left = rng.integers(2 * pad + 1, size=2)
            return np.pad(values, ((pad, pad), (pad, pad), (0, 0)))[top:, left:][
                : sides(size)[0], : sides(size)[1]
            ]
        case geometry.Flip(probability) | geometry.RandomVerticalFlip(probability):
            return np.flip(values, int(type(step) is geometry.Flip)) if rng.random() < probability else values
    raise NotImplementedError(step)


class BandLoader(ThreadedLoader):
    """Each thread makes whole batches."""

    def __init__(self, setup: Setup, options: NativeOptions) -> None:
        settings = setup.settings
        super().__init__(setup, options)
        self.batches_ahead = (options.prefetch_factor or 2) * settings.workers
        self.batches_per_cycle = max(self.batches_per_cycle, settings.workers)
        self._start_threads()

    def _stored(self, request: Request, slot: int) -> np.ndarray:
        """Returns one sample of a request, as float32 (H, W, C)."""
        samples, index = self.samples, int(request.indices[slot])
        if not isinstance(samples, Rows) or not self._store.extents.read_rows:
            return samples.item(index)
        if request.rows is not None and self._ring is not None:
            return samples.item_of(self._ring[request.rows[slot]])
        self._store.extents.read_rows(index, row := np.empty((1, *samples.row_shape), samples.dtype))
        return samples.item_of(row[0])

    def _make(self, epoch: int, request: Request) -> Made:
        request.wait_for_rows()
        settings, steps, batch = self.settings, self.settings.steps, np.empty(0, np.float32)
        for slot, seed in enumerate(sample_seeds(request.draws, settings.seed, epoch).tolist()):
            values = self._stored(request, slot)
            rng = np.random.default_rng(seed) if steps else None
            for step in steps:
                values = _after(step, values, cast(np.random.Generator, rng))
            batch = batch if slot else np.empty((len(request.indices), *values.shape), np.float32)
            if values.shape != batch.shape[1:]:
                first, other = (self.samples.name(request.indices[n]) for n in (0, slot))
                raise BenchlibError(
                    f"A batch needs images of one shape, but {first} and {other} differ. Use a recipe that "
                    "crops."
                )
            batch[slot] = values
        if settings.recipe:
            batch -= np.array(settings.recipe.mean, np.float32)
            batch /= np.array(settings.recipe.std, np.float32)
        return torch.from_numpy(batch).permute(0, 3, 1, 2), self.samples.labels[request.indices]

    def _start(self, epoch: int, request: Request) -> Pending:
        task = self._submit(self._make, epoch, request)
        return Pending([task], task.result)

    def _batches(self, batches: PlannedBatches, epoch: int) -> Batches:
        return self._made_by(partial(self._start, epoch), batches)


class FeatureLoader(BandLoader):
    """`native` for rows of features, which have no steps and are too small to handle one by one."""

    samples: Rows

    def _make(self, epoch: int, request: Request) -> Made:
        request.wait_for_rows()
        if request.rows is not None and self._ring is not None:
            rows = self._ring[request.rows]
        else:
            read_rows = self._store.extents.read_rows or self.samples.read_into
            rows = np.empty((len(request.indices), *self.samples.row_shape), self.samples.dtype)
            for slot, index in enumerate(request.indices.tolist()):
                read_rows(index, rows[slot : slot + 1])
        floats = torch.from_numpy(self.samples.as_floats(rows))
        return floats[:, None, None], self.samples.labels[request.indices]
