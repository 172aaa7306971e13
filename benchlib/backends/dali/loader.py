"""The `dali-cpu` and `dali-gpu` backends, from one pipeline definition.

DALI's reader and iterator cannot replay an epoch or restart in the middle of one. Building a pipeline takes
milliseconds, so each epoch gets its own, over exactly its files in exactly its order.
"""

from typing import Any

import numpy as np
import torch  # before DALI, whose wheel would load the system's older C++ runtime for both
from nvidia.dali import Pipeline, fn, types

from benchlib.backends.dali.first_steps import are_usual, opened, with_usual_steps
from benchlib.backends.dali.operators import Operators
from benchlib.backends.dali.safe_files import filler, standins
from benchlib.base.errors import BenchlibError
from benchlib.data.image_files import ImageFiles
from benchlib.loading.batch import Batches
from benchlib.loading.engine import Engine
from benchlib.loading.options import Options
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.settings import resolve_device
from benchlib.loading.setup import Setup
from benchlib.transforms.erasing import RandomErasing
from benchlib.transforms.steps import Steps, shape_after

_QUEUE_DEPTH = 2
_READ_AHEAD = _QUEUE_DEPTH + 3  # batches whose files DALI may have opened
_TYPES = {"float32": types.FLOAT, "float16": types.FLOAT16}


class DaliLoader(Engine):
    """`dali-cpu`: every operator is on the CPU, so no driver is needed."""

    samples: ImageFiles
    batches_ahead = _QUEUE_DEPTH

    def __init__(self, setup: Setup[ImageFiles], options: Options) -> None:
        samples = setup.samples
        super().__init__(setup)
        self._standins = standins(samples)

    def _pipeline(self, order: np.ndarray, epoch: int, fillers: int = 0) -> Pipeline:
        """Builds the pipeline for an epoch's order. So many `fillers` come before the samples."""
        settings, gpu = self.settings, self._makes_on_gpu
        batch_size = min(settings.batch_size, fillers + len(order))
        pipeline = Pipeline(
            batch_size=batch_size,
            num_threads=max(1, settings.workers),
            device_id=self._gpu_index() if gpu else None,
            seed=int(np.random.SeedSequence([settings.seed, epoch, self.rank]).generate_state(1)[0]),
            prefetch_queue_depth=_QUEUE_DEPTH,
            exec_dynamic=True,  # hands its outputs over for good, so `copy=True` needs no copy
        )
        with pipeline:
            names = [self._standins.get(index) or self.samples.name(index) for index in order.tolist()]
            # The "labels" are positions in the order, so an image can never part from its real label.
            encoded, positions = fn.readers.file(
                files=[filler()] * fillers + names if fillers else names,
                labels=[0] * fillers + list(range(len(order))),
                dont_use_mmap=True,
            )
            decoding = {
                "device": "mixed" if gpu else "cpu",
                "output_type": types.RGB if self.channels == 3 else types.GRAY,
                "adjust_orientation": self.samples.exif,
            }
            whole = fn.decoders.image(encoded, **decoding) if len(settings.views) > 1 else None
            operators = Operators(batch_size, self.channels, [settings.seed, epoch, 6, self.rank])
            views = [
                self._view(*opened(encoded, whole, steps, decoding), steps, operators)
                for steps in settings.views
            ]
            pipeline.set_outputs(*views, positions)
        pipeline.build()
        return pipeline

    def _view(self, images: Any, left: Steps, steps: Steps, operators: Operators) -> Any:
        """Returns one view of the images. `left` is what has not been done yet, of `steps`."""
        if are_usual(left):
            images, flip = with_usual_steps(images, left)
            flips = self.settings.augment and steps
            return self._normalised(images, fn.random.coin_flip(probability=flip) if flips else 0)
        early, late = (tuple(step for step in left if step.on_floats is on) for on in (False, True))
        images = operators.run(images, early, shape_after(steps[: len(steps) - len(left)]))
        if not late:
            return self._normalised(images, 0)
        if self.settings.dtype != "uint8":
            return operators.run(self._normalised(images, 0, "float32"), late, shape_after(steps))
        mean, std = self.settings.mean_std(self.channels)
        in_levels = tuple(step.in_levels(mean, std) for step in late if isinstance(step, RandomErasing))
        return self._normalised(operators.run(images, in_levels, shape_after(steps)), 0)

    def _gpu_index(self) -> int:
        return self.device.index if self.device.type == "cuda" else resolve_device("cuda").index

    def _normalised(self, images: Any, mirror: Any, dtype: str | None = None) -> Any:
        """Returns the images normalised, where DALI should do that.

        DALI has no bfloat16, and uint8 is cheaper to send to a GPU: the shared last step does those.
        """
        options: dict[str, Any] = {"dtype": types.UINT8}
        if dtype or (self.settings.dtype in _TYPES and (self._makes_on_gpu or self.device.type == "cpu")):
            mean, std = ([255 * v for v in values] for values in self.settings.mean_std(self.channels))
            options = {"dtype": _TYPES[dtype or self.settings.dtype], "mean": mean, "std": std}
        return fn.crop_mirror_normalize(images, mirror=mirror, output_layout=self._layout, **options)

    @property
    def _layout(self) -> str:
        return "CHW" if self.settings.planar else "HWC"

    def _culprit(self, indices: np.ndarray, epoch: int) -> object:
        """Returns the name of the file that spoils a batch.

        DALI does not say which file of a batch it failed on, so each is tried alone.
        """
        for index in indices.tolist():
            self.samples.image(index)  # raises with a better cause, if the file is bad
            try:
                self._pipeline(np.array([index]), epoch).run()
            except RuntimeError:
                return self.samples.name(index)
        return self.samples.path

    def _as_images(self, view: Any, count: int) -> torch.Tensor:
        if len(set(view.shape()[:count])) > 1:
            raise BenchlibError(
                f"A batch needs images of one shape, but those in {self.samples.path} differ. "
                "Use a recipe that crops."
            )
        whole = view if len(set(view.shape())) == 1 else type(view)([view[i] for i in range(count)])
        batch = torch.from_dlpack(whole.as_tensor())[:count]
        return batch.permute(0, 3, 1, 2) if self._layout == "HWC" else batch

    def _batches(self, batches: PlannedBatches, epoch: int) -> Batches:
        order = np.concatenate(batches[:])
        pipeline, indices = None, batches[0]
        try:
            # A file that has changed since it was checked could crash DALI, or come out padded with gray.
            self.samples.check_as_scanned(np.concatenate(batches[:_READ_AHEAD]))
            # DALI's draws follow from the place in the epoch, so a resumed one runs through fillers first.
            done = batches.first * self.settings.augment
            pipeline = self._pipeline(order, epoch, done * self.batch_size)
            pipeline.schedule_run()  # the first call fills the queue
            for number in range(-done, len(batches)):
                indices = batches[max(0, number)]
                *views, positions = pipeline.share_outputs()
                pipeline.release_outputs()
                for part in (indices, *batches[number + _READ_AHEAD :][:1]) if number >= 0 else ():
                    self.samples.check_as_scanned(part)
                if number + _QUEUE_DEPTH < len(batches):
                    pipeline.schedule_run()
                if number >= 0:
                    # The reader fills the last batch by starting again, so that one is cut to length.
                    images = [self._as_images(view, len(indices)) for view in views]
                    delivered = order[np.asarray(positions.as_array()).reshape(-1)[: len(indices)]]
                    yield images if len(images) > 1 else images[0], self.samples.labels[delivered]
        except RuntimeError as error:
            cause = " ".join(str(error).split("encountered:")[-1].split("Current pipeline")[0].split())
            raise BenchlibError(
                f"DALI failed on {self._culprit(indices, epoch)}: {cause} Try another backend."
            ) from error
        finally:
            if pipeline is not None:
                pipeline._shutdown()  # now, even if a traceback keeps the object alive


class DaliGpuLoader(DaliLoader):
    """`dali-gpu`: decodes, resizes, mirrors and normalises on the GPU. It has not yet run on one."""

    _makes_on_gpu = True

    def __init__(self, setup: Setup[ImageFiles], options: Options) -> None:
        super().__init__(setup.with_settings(device=setup.settings.device or "cuda"), options)
