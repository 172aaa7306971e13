"""What the `native` backend's threads do: they call the kernel, and see to what it leaves undone."""

import ctypes
import math
import sys
from collections import Counter
from typing import NamedTuple

import numpy as np

from benchlib.backends.native.kernels import layout
from benchlib.backends.native.kernels.library import compiled_fill
from benchlib.backends.native.store import Store, in_memory
from benchlib.errors import BenchlibError
from benchlib.sources import turbojpeg
from benchlib.sources.decode import check_intact, decode_if_plain, to_array
from benchlib.sources.extents import ENCODED

_FIRST_SCRATCH_BYTES = 1 << 20


class Part(NamedTuple):
    """Some samples of a batch. Each array has a row for each."""

    indices: np.ndarray
    draws: np.ndarray  # what their augmentation follows from
    places: np.ndarray | None  # None for the store's own
    outs: list[np.ndarray]  # bytes, for each view

    def __call__(self, rows: slice) -> "Part":
        places = None if self.places is None else self.places[rows]
        return Part(self.indices[rows], self.draws[rows], places, [out[rows] for out in self.outs])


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

    def _call(self, job: np.ndarray, part: Part, places: np.ndarray, outcomes: np.ndarray) -> int:
        draws, outs = (
            np.ascontiguousarray(part.draws, np.int64),
            np.array([out.ctypes.data for out in part.outs]),
        )
        at_job, at_places, at_draws, at_outs, at_outcomes = (
            a.ctypes.data for a in (job, places, draws, outs, outcomes)
        )
        return self._fill(
            at_job, at_places, at_draws, len(draws), self._cold, at_outs, *self._room, at_outcomes
        )

    def draw(self, job: np.ndarray, part: Part) -> None:
        count = len(part.indices)
        places = self._store.places(part.indices, self._staging) if part.places is None else part.places
        outcomes, slow = np.empty(count, np.int64), 0
        if self._call(job, part, places, outcomes):
            for slot in np.flatnonzero(outcomes).tolist():
                one = slice(slot, slot + 1)
                slow += self._finish(job, part(one), places[one], outcomes[one])
        # Reading ahead pays only while this thread's reads go to the disk.
        blocks = _blocks_read()
        self._cold, self._blocks = blocks != self._blocks, blocks
        self.decoded["libjpeg-turbo"] += count - int(np.count_nonzero(places[:, layout.CODING])) - slow

    def pixels(self, job: np.ndarray, one: Part) -> np.ndarray:
        """For a job of any shape: (H, W, 3), which lasts until the next call."""
        found = np.zeros(3, np.int64)
        self.draw(job, one._replace(outs=[found]))
        address, height, width = found.tolist()
        return self._scratch[address - self._room[0] :][: 3 * height * width].reshape(height, width, 3)

    def _decode_slowly(self, sample: int, place: np.ndarray) -> np.ndarray:
        samples, turbo = self._store.samples, turbojpeg.library()
        medium, at, size, coding = place[0, : layout.HEIGHT].tolist()
        at_hand = size and (medium, coding) == (layout.IN_MEMORY, ENCODED)
        data = ctypes.string_at(at, size) if at_hand else samples.encoded(sample)
        pixels = None if turbo else decode_if_plain(data, exif=samples.exif)
        self.decoded["pillow" if pixels is None else "imagecodecs"] += 1
        if pixels is None:
            pixels = to_array(samples.decoded(sample, data) if data else samples.image(sample))
            check_intact(data if turbo else None, samples.name(sample))
        return np.ascontiguousarray(pixels)

    def _finish(self, job: np.ndarray, one: Part, place: np.ndarray, outcome: np.ndarray) -> bool:
        """Returns whether the sample had to be decoded here."""
        samples, sample, pixels = self._store.samples, int(one.indices[0]), None
        while (code := int(outcome[0])) != layout.DONE:
            if code > self._room[1]:
                self._grow(code + code // 2)
            elif code == layout.UNUSUAL:
                pixels = self._decode_slowly(sample, place)
                place = in_memory(pixels[None], np.zeros(1, np.int64))
            elif code == layout.CUT_SHORT:
                raise BenchlibError(f"Cannot read {samples.name(sample)}: it was cut short. Write it again.")
            elif code == layout.OTHER_SHAPE:
                width, height = samples.image(sample).size
                raise BenchlibError(
                    f"A batch needs images of one shape, but {samples.name(sample)} is {height} x {width} "
                    f"and the first is {job['height'][0]} x {job['width'][0]}. Use a recipe that crops."
                )
            elif code == layout.TOO_SMALL:
                raise BenchlibError(
                    f"{samples.name(sample)} is smaller than RandomCrop's size. Resize it first, or give "
                    "pad_if_needed=True."
                )
            self._call(job, one, place, outcome)
        return pixels is not None
