"""An FFCV operation that decodes, crops and mirrors with FFCV's primitives, and keeps the loader contract.

Unlike in FFCV's stock operations, the random draws follow from a seed per sample, and a JPEG that fails to
decode is reported instead of delivering whatever its buffer held before. Mirroring in place also spares the
stock flip's copy of every image. The recipe is an argument, so that one compilation serves all recipes.
"""

import ctypes
import io
import math
from collections.abc import Callable, Iterable
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from ffcv.fields.rgb_image import ResizedCropRGBImageDecoder, get_center_crop, get_random_crop
from ffcv.libffcv import ctypes_imdecode, ctypes_resize
from ffcv.pipeline.allocation_query import AllocationQuery
from ffcv.pipeline.compiler import Compiler
from PIL import Image

from benchlib.base.cache import cache_dir
from benchlib.base.digest import digest
from benchlib.base.system import swapped
from benchlib.data.formats.beton import JPEG, Beton
from benchlib.transforms.geometry import Flip, PaddedCrop, RandomResizedCrop, ResizedCentreCrop, Rotate
from benchlib.transforms.steps import Step

_AS_FFCV_COMPILES: dict[str, Any] = {"fastmath": True, "nogil": True, "error_model": "numpy"}
_inner = numba.njit(**_AS_FFCV_COMPILES)


def _by_name(function: Any, arguments: int) -> Any:
    """Returns a C function for Numba to call by name.

    Code that holds a C function's address cannot be kept, but code that calls it by name can.
    """
    llvm.add_symbol(
        name := f"benchlib_ffcv_{function.__name__}", ctypes.cast(function, ctypes.c_void_p).value
    )
    return numba.types.ExternalFunction(name, numba.int32(*[numba.int64] * arguments))


_imdecode, _resize = _by_name(ctypes_imdecode, 13), _by_name(ctypes_resize, 11)
_random_box, _centre_box = _inner(get_random_crop), _inner(get_center_crop)


def compile_once(code: Any, parallel: bool = False) -> Any:
    """Compiles as FFCV's `Compiler.compile` does, but keeps the machine code in the cache."""
    if getattr(code, "is_compiled", False):
        return code
    parallel |= getattr(code, "is_parallel", False) and Compiler.num_threads > 1
    # A folder for each variant, since processes that add to one of Numba's indexes together can mix it up.
    constants = [cell.cell_contents for cell in code.__closure__ or ()]
    with swapped(
        numba.config, "CACHE_DIR", str(cache_dir("ffcv") / digest(code.__name__, parallel, *constants))
    ):
        return numba.njit(code, cache=True, parallel=parallel, **_AS_FFCV_COMPILES)


def _jpeg_with_standard_tables() -> np.ndarray:
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG")
    return np.frombuffer(file.getvalue(), np.uint8)


@_inner
def _decode_jpeg(source: int, size: int, dest: int, height: int, width: int) -> int:
    # The last six arguments ask for no offset, scale, crop or flip.
    return _imdecode(source, size, height, width, dest, height, width, 0, 0, 1, 1, 0, 0)


@_inner
def mirror_in_place(image: np.ndarray) -> None:
    last = image.shape[1] - 1
    for row in image:
        for x in range(image.shape[1] // 2):
            for channel in range(3):
                row[x, channel], row[last - x, channel] = row[last - x, channel], row[x, channel]


@_inner
def _gray_in_place(image: np.ndarray) -> None:
    """Puts Pillow's luminance into the first channel. FFCV knows only RGB."""
    for row in image:
        for pixel in row:
            pixel[0] = (pixel[0] * 19595 + pixel[1] * 38470 + pixel[2] * 7471 + 0x8000) >> 16


@_inner
def _shift_and_rotate(image: np.ndarray, out: np.ndarray, pad: int, degrees: float) -> None:
    """Pads, crops and rotates at random, in one pass. FFCV has no rotation of its own."""
    side, angle = len(image), math.radians(np.random.uniform(-degrees, degrees))
    right, down = np.random.randint(-pad, pad + 1), np.random.randint(-pad, pad + 1)
    cos, sin, middle = math.cos(angle), math.sin(angle), side / 2
    for y in range(side):
        for x in range(side):
            across, along = x + 0.5 - middle, y + 0.5 - middle
            u = math.floor(middle + cos * across - sin * along)
            v = math.floor(middle + sin * across + cos * along)
            inside = 0 <= u < side and 0 <= v < side and 0 <= u + right < side and 0 <= v + down < side
            for channel in range(3):
                out[y, x, channel] = image[v + down, u + right, channel] if inside else 0


# What `_make_one` is told. With no `scale` and no `centre`, it takes the whole image.
_JOB = np.dtype(
    [
        *((name, np.float64, 2) for name in ("scale", "ratio")),
        *((name, np.float64) for name in ("centre", "flip", "degrees")),
        *((name, np.int64) for name in ("pad", "gray", "file", "standard_jpeg", "standard_size")),
    ]
)


@_inner
def _make_one(
    job: Any, place: np.ndarray, seed: int, out: np.ndarray, scratch: int, unmoved: np.ndarray
) -> int:
    """Returns 0 if the sample decoded."""
    mode, height, width, pixels, size = place[0], place[1], place[2], job.file + place[3], place[4]
    moves = job.pad != 0 or job.degrees != 0
    draws = moves or job.flip != 0 or job.scale[1] != 0
    if draws:
        np.random.seed(seed)  # Numba's generator for this thread, not NumPy's
    if mode == JPEG:
        if job.standard_size:
            _decode_jpeg(job.standard_jpeg, job.standard_size, scratch, np.int64(1), np.int64(1))
        if _decode_jpeg(pixels, size, scratch, height, width):
            return 1
        pixels = scratch
    top, left, rows, columns = 0, 0, height, width
    if job.scale[1]:
        top, left, rows, columns = _random_box(height, width, job.scale, job.ratio)
    elif job.centre:
        top, left, rows, columns = _centre_box(height, width, 0, job.centre)
    # OpenCV aborts the process on an empty box, which a 1-px image would give.
    bottom, right, crop = top + max(rows, 1), left + max(columns, 1), unmoved if moves else out
    _resize(
        0,
        pixels,
        height,
        width,
        top,
        bottom,
        left,
        right,
        np.int64(crop.ctypes.data),
        crop.shape[0],
        crop.shape[1],
    )
    if moves:
        _shift_and_rotate(crop, out, job.pad, job.degrees)
    if draws and np.random.random() < job.flip:
        mirror_in_place(out)
    if job.gray:
        _gray_in_place(out)
    return 0


def _make_batch(jobs: Any, places: Any, crops: Any, scratch: Any, unmoved: Any, notes: Any) -> None:
    for slot in numba.prange(len(places)):
        room = np.int64(scratch[slot].ctypes.data)
        notes[slot, 0] = _make_one(jobs[0], places[slot], notes[slot, 0], crops[slot], room, unmoved[slot])


class RecipeDecoder(ResizedCropRGBImageDecoder):
    """A compiled operation sees nothing but its buffers, so its last one holds a note per sample.

    The loader writes the sample's seed there, and finds 0 in its place if the sample decoded.
    """

    def __init__(self, samples: Beton, shape: tuple[int, int], steps: Iterable[Step], channels: int) -> None:
        super().__init__(shape)
        # The sizes are those that were checked. FFCV looks one up by its offset, and may find an empty
        # field's.
        columns = [samples.images[name] for name in ("mode", "height", "width", "offset")]
        self._places = np.stack([*columns, samples.sizes], axis=1, dtype=np.int64, casting="unsafe")
        self._job = job = np.zeros(1, _JOB)
        job["gray"] = channels == 1
        # FFCV gives a JPEG without Huffman tables those of the one before. Only original bytes can lack them.
        if samples.record.get("size", 0) is None:
            self._standard = _jpeg_with_standard_tables()
            job["standard_jpeg"], job["standard_size"] = self._standard.ctypes.data, self._standard.size
        for step in steps:
            match step:
                case RandomResizedCrop(_, scale, ratio):
                    job["scale"], job["ratio"] = scale, ratio
                case ResizedCentreCrop(int(size), short_side):
                    job["centre"] = size / short_side
                case PaddedCrop(_, pad):
                    job["pad"] = pad
                case Flip(probability):
                    job["flip"] = probability
                case Rotate(degrees):
                    job["degrees"] = degrees
                case _:
                    raise NotImplementedError(step)

    @property
    def get_crop_generator(self) -> None:
        """Does nothing. FFCV's base class requires it."""

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, Any]:
        state, buffers = super().declare_state_and_memory(previous_state)
        moves = self._job["pad"][0] or self._job["degrees"][0]
        unmoved = buffers[0] if moves else AllocationQuery((1, 1, 3), np.dtype(np.uint8))
        return state, (*buffers, unmoved, AllocationQuery((1,), np.dtype(np.int64)))

    def generate_code(self) -> Callable[..., np.ndarray]:
        make_batch = compile_once(
            _make_batch, parallel=True
        )  # also for one thread, which spares a compilation

        def decode(indices: np.ndarray, buffers: Any, table: np.ndarray, file: Any) -> np.ndarray:
            self._job["file"] = file[0].ctypes.data
            make_batch(self._job, self._places.take(indices, axis=0), *buffers)
            return buffers[0]

        decode.is_compiled = True  # type: ignore[attr-defined]
        return decode
