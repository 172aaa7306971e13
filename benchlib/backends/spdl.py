"""The `spdl` backend: its pipeline of threads, in which FFmpeg decodes, crops, resizes and mirrors."""

import ctypes
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchlib.errors import BenchlibError, Unavailable
from benchlib.loading.backend import Backend, Options
from benchlib.loading.epochs import Batches
from benchlib.loading.loader import Loader
from benchlib.loading.settings import Settings
from benchlib.loading.workers.assemble import Assembler
from benchlib.loading.workers.loader import InProcesses, WorkerOptions, assembler_for
from benchlib.order.epoch import sample_seeds
from benchlib.parallel import call_in_pool, never_collect, process_pool
from benchlib.recipes.geometry import Flip, RandomResizedCrop, Resize, ResizedCentreCrop
from benchlib.recipes.steps import Shape, Steps, first_out_of_place, sides
from benchlib.sources.decode import plain_jpeg_size
from benchlib.sources.samples import Samples

_AHEAD = 2
_FFMPEG_FATAL = 8  # or it warns of JPEG's pixel format for every image
_Box = tuple[int, int, int, int]  # top, left, rows and columns


def _load_ffmpeg() -> None:
    """SPDL's wheel does not look for it in a conda environment."""
    import spdl.io.utils

    try:
        for library in sorted(Path(sys.prefix, "lib").glob("libav[cdfu]*.so")):
            ctypes.CDLL(str(library))
        spdl.io.utils.set_ffmpeg_log_level(_FFMPEG_FATAL)
    except (RuntimeError, OSError) as error:
        raise Unavailable(f"spdl cannot load FFmpeg's libraries. To get them: {SPDL.install}") from error


def _suits_ffmpeg(settings: Settings) -> bool:
    steps, places = settings.steps, ((RandomResizedCrop, ResizedCentreCrop), (Flip,))
    plain = (
        len(settings.views) == 1
        and not settings.own_code
        and settings.recipe
        and settings.recipe.channels == 3
    )
    bilinear = bool(steps) and vars(steps[0]).get("interpolation") == "bilinear"
    return bool(plain and bilinear and not first_out_of_place(steps, places))


def _drawn(steps: Steps, shape: Shape, seed: int) -> tuple[_Box, Shape, _Box, bool]:
    """The box to take, what to resize it to, the box to take of that, and whether to mirror."""
    rng, crop = np.random.default_rng(seed), steps[0]
    mirrors = any(isinstance(step, Flip) and rng.random() < step.probability for step in steps)
    if isinstance(crop, RandomResizedCrop):
        return crop.box_in(shape, rng), sides(crop.size), (0, 0, *sides(crop.size)), mirrors
    assert isinstance(crop, ResizedCentreCrop)
    (height, width), (rows, columns) = Resize(crop.short_side).shape_after(shape) or shape, sides(crop.size)
    return (
        (0, 0, *shape),
        (height, width),
        (round((height - rows) / 2), round((width - columns) / 2), rows, columns),
        mirrors,
    )


def _pixels(samples: Samples, steps: Steps, index: int, seed: int) -> np.ndarray:
    """FFmpeg gets only whole, plain JPEGs. It would fill in a cut one, and ignore a rotation."""
    import spdl.io

    data = samples.encoded(index) or b""
    with suppress(RuntimeError):  # Pillow will say what is wrong
        if shape := plain_jpeg_size(data, exif=samples.exif):
            (top, left, rows, columns), (height, width), (y, x, h, w), mirrors = _drawn(steps, shape, seed)
            scaling = f"scale={width}:{height}:flags=bilinear+full_chroma_int,format=rgb24"
            filters = f"crop={columns}:{rows}:{left}:{top}:exact=1,{scaling}"
            pixels = spdl.io.to_numpy(spdl.io.load_image(data, filter_desc=filters))
            return pixels[y : y + h, x : x + w][:, :: -1 if mirrors else 1]
    picture = samples.decoded(index, data).convert("RGB")
    (top, left, rows, columns), size, (y, x, h, w), mirrors = _drawn(steps, picture.size[::-1], seed)
    resized = picture.crop((left, top, left + columns, top + rows)).resize(
        size[::-1], Image.Resampling.BILINEAR
    )
    return np.asarray(resized)[y : y + h, x : x + w][:, :: -1 if mirrors else 1]


def _by_ffmpeg(samples: Samples, steps: Steps, task: tuple[np.ndarray, np.ndarray]) -> tuple[Any, Any]:
    images = np.stack([*map(partial(_pixels, samples, steps), *(part.tolist() for part in task))])
    return torch.from_numpy(images).permute(0, 3, 1, 2), samples.labels[task[0]]


def _by_torchvision(assembler: Assembler, task: tuple[np.ndarray, np.ndarray]) -> tuple[Any, Any]:
    torch.set_num_threads(1)
    return assembler.batch(*task, map(assembler.samples.image, task[0].tolist()))


def _or_error(work: Any, task: Any) -> Any:
    """SPDL would log an error, and go on without that batch."""
    try:
        return work(task)
    except Exception as error:
        return error


class SpdlLoader(Loader):
    """Steps that FFmpeg lacks hold the GIL, so SPDL hands those batches to processes."""

    def __init__(self, samples: Samples, settings: Settings, options: Options) -> None:
        super().__init__(samples, settings)
        _load_ffmpeg()
        self._workers, self.compiles = max(1, settings.workers), _suits_ffmpeg(settings)
        self.batches_ahead, self.batches_per_cycle = _AHEAD + 2 * self._workers, self._workers
        self._transforms_targets = not self.compiles
        self._processes: ProcessPoolExecutor | None = None

    def _stage(self) -> tuple[Any, ProcessPoolExecutor | None]:
        if self.compiles:
            return partial(_or_error, partial(_by_ffmpeg, self.samples, self.settings.steps)), None
        if self._processes is None:
            assembler = assembler_for(
                self.samples, self.settings, InProcesses(self._workers, WorkerOptions(), False)
            )
            self._processes = process_pool(
                partial(_or_error, partial(_by_torchvision, assembler)), self._workers
            )
            self._processes.submit(int).result()  # they must be forked before SPDL's threads start
        return call_in_pool, self._processes

    def _tasks(self, batches: list[np.ndarray], epoch: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        seeds = [sample_seeds(draws, self.settings.seed, epoch) for draws in self._draws(batches)]
        return zip(batches, seeds, strict=True)

    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        from spdl.pipeline import PipelineBuilder

        work, executor = self._stage()
        builder = PipelineBuilder().add_source(self._tasks(batches, epoch))
        builder = builder.pipe(work, concurrency=self._workers, executor=executor, output_order="input")
        pipeline = builder.add_sink(_AHEAD).build(num_threads=self._workers, max_failures=0)
        with pipeline.auto_stop():
            results = pipeline.get_iterator()
            for _ in batches:
                try:
                    result = next(results)
                except (StopIteration, RuntimeError) as error:
                    self._release()
                    raise BenchlibError(
                        f"SPDL's pipeline failed: {error!r}. A worker may have died."
                    ) from error
                if isinstance(result, Exception):
                    raise result
                yield result

    def _release(self) -> None:
        if self._processes:
            self._processes.shutdown(cancel_futures=True)
        self._processes = None

    def _restart_after_fork(self) -> None:
        never_collect(self._processes)
        self._processes = None


SPDL = Backend(
    "spdl",
    SpdlLoader,
    ("files",),
    runs_own_code=True,
    is_usual=False,
    requires="spdl.io",
    install="conda install -c conda-forge ffmpeg && pip install spdl",
)
