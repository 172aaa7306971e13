"""What the `native` backend's threads do: they call the kernel, and see to what it leaves undone."""

import ctypes
import math
import sys
from collections import Counter
from typing import Any

import numpy as np

from benchlib.backends.native.kernels import layout
from benchlib.backends.native.kernels.library import compiled_fill
from benchlib.backends.native.store import READS_FILES, Store, in_memory
from benchlib.errors import BenchlibError
from benchlib.loading.settings import Settings
from benchlib.recipes.steps import Flip, PaddedCrop, RandomResizedCrop, ResizedCentreCrop, Rotate, Step
from benchlib.sources import turbojpeg
from benchlib.sources.decode import MOST_PIXELS, check_intact, decode_if_plain, to_array

DTYPE_CODES = {
    "float32": layout.FLOAT32,
    "float16": layout.FLOAT16,
    "bfloat16": layout.BFLOAT16,
    "uint8": layout.UINT8,
}
_FIRST_SCRATCH_BYTES = 1 << 20


def _job_fields(step: Step) -> dict[str, float]:
    match step:
        case RandomResizedCrop(size, (scale_low, scale_high), (ratio_low, ratio_high)):
            ranges = {
                "scale_low": scale_low,
                "scale_high": scale_high,
                "ratio_low": ratio_low,
                "ratio_high": ratio_high,
            }
            return {"height": size, "width": size, "short_side": size, "crops_at_random": 1, **ranges}
        case ResizedCentreCrop(size, short_side):
            return {"height": size, "width": size, "short_side": short_side}
        case PaddedCrop(_, pad):
            return {"pad": pad}
        case Flip(probability):
            return {"flip": probability}
        case Rotate(degrees):
            return {"rotate": degrees}
    raise NotImplementedError(step)


def new_job(store: Store, settings: Settings, **fields: Any) -> np.ndarray:
    """What the kernel needs to know of the source and the recipe, and the given `fields`."""
    libraries = {"libc": ctypes.CDLL(None), "turbojpeg": turbojpeg.library()} if READS_FILES else {}
    for name, library in libraries.items():
        found = {function: getattr(library, function, None) for function in layout.FUNCTIONS[name]}
        fields |= {function: ctypes.cast(at, ctypes.c_void_p).value for function, at in found.items() if at}
    fields |= {
        "file": store.extents.file.fileno() if store.extents.file else 0,
        "exif": store.samples.exif,
        "most_pixels": MOST_PIXELS,
    }
    fields |= {"folder": np.frombuffer(store.folder, np.uint8).ctypes.data, "folder_size": len(store.folder)}
    for step in settings.steps:
        fields |= _job_fields(step)
    job = np.zeros(1, layout.JOB)
    for name, value in fields.items():
        job[name] = value
    return job


def _blocks_read() -> int:
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


class Worker:
    """The memory of one thread."""

    def __init__(self, store: Store) -> None:
        self._store, self._fill = store, compiled_fill()
        self._staged = np.empty(0, np.uint8)
        self._cold, self._blocks = True, -1
        self._grow(_FIRST_SCRATCH_BYTES)
        self.decoded = Counter[str]()

    def _grow(self, size: int) -> None:
        self._scratch = layout.new_scratch(size)
        self._room = self._scratch.ctypes.data, size

    def _staging(self, count: int, shape: tuple[int, ...]) -> np.ndarray:
        size = count * math.prod(shape)
        if len(self._staged) < size:
            self._staged = np.empty(size, np.uint8)
        return self._staged[:size].reshape(count, *shape)

    def _call(
        self, job: np.ndarray, indices: np.ndarray, out: np.ndarray, places: np.ndarray, outcomes: np.ndarray
    ) -> int:
        at_job, at_indices, at_out, at_places, at_outcomes = (
            a.ctypes.data for a in (job, indices, out, places, outcomes)
        )
        return self._fill(
            at_job, at_places, at_indices, len(indices), self._cold, at_out, *self._room, at_outcomes
        )

    def draw(self, job: np.ndarray, indices: np.ndarray, out: np.ndarray, places: np.ndarray | None) -> None:
        """Fills `out`, which has a row of bytes for each sample."""
        indices = np.ascontiguousarray(indices, np.int64)
        places = self._store.places(indices, self._staging) if places is None else places
        outcomes, slow = np.empty(len(indices), np.int64), 0
        if self._call(job, indices, out, places, outcomes):
            for slot in np.flatnonzero(outcomes).tolist():
                one = slice(slot, slot + 1)
                slow += self._finish(job, indices[one], out[one], places[one], outcomes[one])
        # Reading ahead pays only while this thread's reads go to the disk.
        blocks = _blocks_read()
        self._cold, self._blocks = blocks != self._blocks, blocks
        encoded = len(indices) - int(np.count_nonzero(places[:, layout.CODING]))
        self.decoded["libjpeg-turbo"] += encoded - slow

    def _decode_slowly(self, sample: int) -> np.ndarray:
        samples, turbo = self._store.samples, turbojpeg.library()
        pixels = None if turbo else decode_if_plain(samples.encoded(sample), exif=samples.exif)
        self.decoded["pillow" if pixels is None else "imagecodecs"] += 1
        if pixels is None:
            pixels = to_array(samples.image(sample))
            check_intact(samples.encoded(sample) if turbo else None, samples.name(sample))
        return np.ascontiguousarray(pixels)

    def _finish(
        self, job: np.ndarray, index: np.ndarray, out: np.ndarray, place: np.ndarray, outcome: np.ndarray
    ) -> bool:
        """Each array holds one sample. Returns whether it had to be decoded here."""
        samples, sample, pixels = self._store.samples, int(index[0]), None
        while (code := int(outcome[0])) != layout.DONE:
            if code > self._room[1]:
                self._grow(code + code // 2)
            elif code == layout.UNUSUAL:
                pixels = self._decode_slowly(sample)
                place = in_memory(pixels[None], np.zeros(1, np.int64))
            elif code == layout.CUT_SHORT:
                raise BenchlibError(f"Cannot read {samples.name(sample)}: it was cut short. Write it again.")
            elif code == layout.OTHER_SHAPE:
                width, height = samples.image(sample).size
                raise BenchlibError(
                    f"A batch needs images of one shape, but {samples.name(sample)} is {height} x {width} "
                    f"and the first is {job['height'][0]} x {job['width'][0]}. Use a recipe that crops."
                )
            self._call(job, index, out, place, outcome)
        return pixels is not None
