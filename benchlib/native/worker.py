"""What the `native` backend's threads do: they call the kernel, and see to what it leaves undone."""

import ctypes
import math
import sys
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data.decoding import turbojpeg
from benchlib.data.decoding.decode import check_intact, decode_if_plain, to_array
from benchlib.data.extents import ENCODED
from benchlib.native.kernels import layout
from benchlib.native.kernels.library import compiled_fill
from benchlib.native.store import Store, filtered_rows, in_memory
from benchlib.native.unpacking import png_rows, webp_pixels

_OWN, _TURBO = IN_KERNEL = "benchlib", "libjpeg-turbo"  # the names of its decoders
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


def _address(array: np.ndarray) -> int:
    """Returns where a writable, contiguous array starts. `array.ctypes.data` holds the GIL far longer."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]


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
        self.decoded, self._own = Counter[str](), np.array(layout.NEW_THREAD, np.int64)
        if store.index:
            store.index.open_for(self._own)

    def _grow(self, size: int) -> None:
        self._scratch = layout.new_scratch(size)
        self._room = self._scratch.ctypes.data, size

    def _staging(self, count: int, shape: tuple[int, ...]) -> np.ndarray:
        size = count * math.prod(shape)
        if len(self._staged) < size:
            self._staged = np.empty(size, np.uint8)
        return self._staged[:size].reshape(count, *shape)

    def _call(self, job: np.ndarray, part: Part, places: np.ndarray, outcomes: np.ndarray) -> int:
        indices, draws = self._store.index_numbers(part.indices), part.draws.astype(np.int64)
        outs = (ctypes.c_int64 * len(part.outs))(*map(_address, part.outs))
        samples = map(_address, (job, places, indices, draws))
        memory = _address(self._own), ctypes.addressof(outs), *self._room
        return self._fill(*samples, len(draws), self._cold, *memory, _address(outcomes))

    def _places(self, part: Part) -> np.ndarray:
        return self._store.places(part.indices, self._staging) if part.places is None else part.places

    def draw(self, job: np.ndarray, part: Part) -> None:
        count, places = len(part.indices), self._places(part)
        outcomes, slow, self._own[layout.BY_TURBO] = np.empty(count, np.int64), 0, 0
        if self._call(job, part, places, outcomes):
            for slot in np.flatnonzero(outcomes).tolist():
                one = slice(slot, slot + 1)
                slow += self._finish(job, part(one), places[one], outcomes[one])
        # Reading ahead pays only while this thread's reads go to the disk.
        blocks = _blocks_read()
        self._cold, self._blocks = blocks != self._blocks, blocks
        encoded, by_turbo = places[:, layout.CODING].tolist().count(ENCODED), self._own.item(layout.BY_TURBO)
        self.decoded[_OWN] += encoded - slow - by_turbo
        self.decoded[_TURBO] += by_turbo

    def index(self, job: np.ndarray, part: Part) -> None:
        """Indexes some samples, with a job that stops after that. What is no baseline JPEG is passed over."""
        places, outcomes = self._places(part), np.empty(len(part.indices), np.int64)
        self._call(job, part, places, outcomes)
        for slot in np.flatnonzero(outcomes > 0).tolist():
            one = slice(slot, slot + 1)
            while (size := int(outcomes[slot])) > 0:
                self._make_room(size)
                self._call(job, part(one), places[one], outcomes[one])

    def _make_room(self, size: int) -> None:
        if size > self._room[1]:
            self._grow(size + size // 2)

    def pixels(self, job: np.ndarray, one: Part) -> np.ndarray:
        """Returns a sample's (H, W, 3) pixels, for a job of any shape. They last until the next call."""
        found = np.zeros(3, np.int64)
        self.draw(job, one._replace(outs=[found]))
        address, height, width = found.tolist()
        return self._scratch[address - self._room[0] :][: 3 * height * width].reshape(height, width, 3)

    def _decoded_here(self, sample: int, place: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yields each decoder that may do, best first, with its pixels' place. That lasts until the next."""
        samples, turbo = self._store.samples, turbojpeg.library()
        medium, at, size, coding = place[0, : layout.HEIGHT].tolist()
        at_hand = size and (medium, coding) == (layout.IN_MEMORY, ENCODED)
        data = (ctypes.string_at(at, size) if at_hand else samples.encoded(sample)) or b""
        if png := png_rows(data, exif=samples.exif):
            yield "libdeflate", filtered_rows(*png)
        name, pixels = "libwebp", webp_pixels(data, exif=samples.exif)
        if pixels is None and not turbo:
            name, pixels = "imagecodecs", decode_if_plain(data, exif=samples.exif)
        if pixels is None:
            name, pixels = (
                "pillow",
                to_array(samples.decoded(sample, data) if data else samples.image(sample)),
            )
            check_intact(data if turbo else None, samples.name(sample))
        pixels = np.ascontiguousarray(pixels)
        yield name, in_memory(pixels[None], np.zeros(1, np.int64))

    def _finish(self, job: np.ndarray, one: Part, place: np.ndarray, outcome: np.ndarray) -> bool:
        """Returns whether the sample had to be decoded here."""
        samples, sample, decoder = self._store.samples, int(one.indices[0]), ""
        decoders = self._decoded_here(sample, place)
        while (code := int(outcome[0])) != layout.DONE:
            if code > 0:
                self._make_room(code)
            elif code == layout.UNUSUAL:
                decoder, place = next(decoders)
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
        self.decoded.update([decoder] * bool(decoder))
        return bool(decoder)
