"""The `dali-cpu` and `dali-gpu` backends, from one pipeline definition.

DALI's reader and iterator cannot replay an epoch or restart in the middle of one. Building a pipeline takes
milliseconds, so each epoch gets its own, over exactly its files in exactly its order.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch  # before DALI, whose wheel would load the system's older C++ runtime for both
from nvidia.dali import Pipeline, fn, math, types

from benchlib.backends.dali.standins import standins
from benchlib.errors import BenchlibError
from benchlib.loading.backend import Options
from benchlib.loading.epochs import Batches
from benchlib.loading.loader import Loader
from benchlib.loading.settings import Settings, resolve_device
from benchlib.recipes.steps import Flip, PaddedCrop, RandomResizedCrop, ResizedCentreCrop, Rotate
from benchlib.sources.image_files import ImageFiles

_QUEUE_DEPTH = 2
_READ_AHEAD = _QUEUE_DEPTH + 3  # batches whose files DALI may have opened
_TYPES = {"float32": types.FLOAT, "float16": types.FLOAT16}


def _centre_crop(encoded: Any, images: Any, crop: ResizedCentreCrop, exif: bool) -> Any:
    """With torchvision's whole-pixel sizes and offsets. DALI's fractional ones land 4/255 away."""
    shape = fn.peek_image_shape(encoded, adjust_orientation=exif)[:2]
    resized = fn.cast(shape * crop.short_side // math.min(shape[0], shape[1]), dtype=types.INT32)
    margin = resized - crop.size
    half = margin // 2
    anchor = half + (margin & half & 1)  # Python's round(margin / 2): a half goes to the even side
    images = fn.resize(images, size=fn.cast(resized, dtype=types.FLOAT), interp_type=types.INTERP_LINEAR)
    return fn.slice(images, start=anchor, shape=[crop.size] * 2, axes=[0, 1])


class DaliLoader(Loader):
    """`dali-cpu`: every operator is on the CPU, so no driver is needed."""

    samples: ImageFiles
    batches_ahead = _QUEUE_DEPTH

    def __init__(self, samples: ImageFiles, settings: Settings, options: Options) -> None:
        super().__init__(samples, settings)
        self._standins = standins(samples)

    def _pipeline(self, order: np.ndarray, epoch: int) -> Pipeline:
        settings, gpu = self.settings, self._makes_on_gpu
        pipeline = Pipeline(
            batch_size=min(settings.batch_size, len(order)),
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
                files=names, labels=list(range(len(order))), dont_use_mmap=True
            )
            pipeline.set_outputs(self._normalised(*self._transformed(encoded)), positions)
        pipeline.build()
        return pipeline

    def _transformed(self, encoded: Any) -> tuple[Any, Any]:
        """The images, and whether to mirror each. That comes last, which symmetric angles allow."""
        decoding = {
            "device": "mixed" if self._makes_on_gpu else "cpu",
            "output_type": types.RGB if self.channels == 3 else types.GRAY,
            "adjust_orientation": self.samples.exif,
        }
        images, flip = None, 0.0
        for step in self.settings.steps:
            match step:
                case RandomResizedCrop(size, scale, ratio):
                    images = fn.decoders.image_random_crop(
                        encoded, random_area=scale, random_aspect_ratio=ratio, **decoding
                    )
                    images = fn.resize(images, size=[size] * 2, interp_type=types.INTERP_LINEAR)
                case ResizedCentreCrop():
                    images = _centre_crop(
                        encoded, fn.decoders.image(encoded, **decoding), step, self.samples.exif
                    )
                case PaddedCrop(size, pad):
                    start = fn.cast(
                        fn.random.uniform(values=list(range(-pad, pad + 1)), shape=[2]), dtype=types.INT32
                    )
                    images = fn.slice(
                        images, start=start, shape=[size] * 2, axes=[0, 1], out_of_bounds_policy="pad"
                    )
                case Flip(probability):
                    flip = probability
                case Rotate(degrees):
                    angle = fn.random.uniform(range=[-degrees, degrees])
                    images = fn.rotate(
                        images, angle=angle, keep_size=True, fill_value=0, interp_type=types.INTERP_NN
                    )
                case _:
                    raise NotImplementedError(step)
        if images is None:
            return fn.decoders.image(encoded, **decoding), 0
        return images, fn.random.coin_flip(probability=flip) if self.settings.augment else 0

    def _gpu_index(self) -> int:
        return self.device.index if self.device.type == "cuda" else resolve_device("cuda").index

    def _normalised(self, images: Any, mirror: Any) -> Any:
        """DALI has no bfloat16, and uint8 is cheaper to send to a GPU: the shared last step does those."""
        options: dict[str, Any] = {"dtype": types.UINT8}
        if self.settings.dtype in _TYPES and (self._makes_on_gpu or self.device.type == "cpu"):
            mean, std = ([255 * v for v in values] for values in self.settings.mean_std(self.channels))
            options = {"dtype": _TYPES[self.settings.dtype], "mean": mean, "std": std}
        return fn.crop_mirror_normalize(images, mirror=mirror, output_layout=self._layout, **options)

    @property
    def _layout(self) -> str:
        return "CHW" if self.settings.channels_last is False else "HWC"

    def _culprit(self, indices: np.ndarray, epoch: int) -> object:
        """DALI does not say which file of a batch it failed on, so each is tried alone."""
        for index in indices.tolist():
            self.samples.image(index)  # raises with a better cause, if the file is bad
            try:
                self._pipeline(np.array([index]), epoch).run()
            except RuntimeError:
                return self.samples.name(index)
        return self.samples.path

    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        order = np.concatenate(batches)
        pipeline, indices = None, batches[0]
        try:
            # A file that has changed since it was checked could crash DALI, or come out padded with gray.
            self.samples.check_as_scanned(np.concatenate(batches[:_READ_AHEAD]))
            pipeline = self._pipeline(order, epoch)
            pipeline.schedule_run()  # the first call fills the queue
            for number, indices in enumerate(batches):
                images, positions = pipeline.share_outputs()
                pipeline.release_outputs()
                for part in (indices, *batches[number + _READ_AHEAD : number + _READ_AHEAD + 1]):
                    self.samples.check_as_scanned(part)
                if number + _QUEUE_DEPTH < len(batches):
                    pipeline.schedule_run()
                if len(set(images.shape())) > 1:
                    raise BenchlibError(
                        f"A batch needs images of one shape, but those in {self.samples.path} differ. "
                        "Use a recipe that crops."
                    )
                # The reader fills the last batch by starting again, so that one is cut to length.
                batch = torch.from_dlpack(images.as_tensor())[: len(indices)]
                delivered = order[np.asarray(positions.as_array()).reshape(-1)[: len(indices)]]
                yield (
                    batch.permute(0, 3, 1, 2) if self._layout == "HWC" else batch,
                    self.samples.labels[delivered],
                )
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

    def __init__(self, samples: ImageFiles, settings: Settings, options: Options) -> None:
        super().__init__(samples, replace(settings, device=settings.device or "cuda"), options)
