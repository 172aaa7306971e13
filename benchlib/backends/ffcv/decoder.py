"""An FFCV operation that decodes, crops and mirrors with FFCV's primitives, and keeps the loader contract.

Unlike in FFCV's stock operations, the random draws follow from a seed per sample, and a JPEG that fails to
decode is reported instead of delivering whatever its buffer held before. Mirroring in place also spares the
stock flip's copy of every image, and most of the time that the pipeline takes to compile.
"""

import io
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from ffcv.fields.rgb_image import ResizedCropRGBImageDecoder, get_center_crop, get_random_crop
from ffcv.libffcv import ctypes_imdecode, resize_crop
from ffcv.pipeline.allocation_query import AllocationQuery
from ffcv.pipeline.compiler import Compiler
from PIL import Image

from benchlib.formats.beton import JPEG
from benchlib.recipes.steps import Flip, PaddedCrop, RandomResizedCrop, ResizedCentreCrop, Rotate, Step


def _jpeg_with_standard_tables() -> np.ndarray:
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG")
    return np.frombuffer(file.getvalue(), np.uint8)


def _whole_image(height: int, width: int, scale: Any, ratio: Any) -> tuple[int, int, int, int]:
    return 0, 0, height, width


def _decode_jpeg(source: int, size: int, dest: int, height: int, width: int) -> int:
    # Takes addresses because FFCV alters Numba's type for byte arrays, and freeing a function that has it in
    # its signature then prints a KeyError. The last six arguments ask for no offset, scale, crop or flip.
    return ctypes_imdecode(source, size, height, width, dest, height, width, 0, 0, 1, 1, False, False)


def mirror_in_place(image: np.ndarray) -> None:
    last = image.shape[1] - 1
    for row in image:
        for x in range(image.shape[1] // 2):
            for channel in range(3):
                row[x, channel], row[last - x, channel] = row[last - x, channel], row[x, channel]


def gray_in_place(image: np.ndarray) -> None:
    """Puts Pillow's luminance into the first channel. FFCV knows only RGB."""
    for row in image:
        for pixel in row:
            pixel[0] = (pixel[0] * 19595 + pixel[1] * 38470 + pixel[2] * 7471 + 0x8000) >> 16


def shift_and_turn(image: np.ndarray, out: np.ndarray, pad: int, degrees: float) -> None:
    """Pads, crops and rotates at random, in one pass. FFCV has no rotation of its own."""
    side, angle = len(image), math.radians(np.random.uniform(-degrees, degrees))
    right, down = np.random.randint(-pad, pad + 1), np.random.randint(-pad, pad + 1)
    cos, sin, middle = math.cos(angle), math.sin(angle), side / 2
    for y in range(side):
        for x in range(side):
            across, along = x + 0.5 - middle, y + 0.5 - middle
            u, v = (
                math.floor(middle + cos * across - sin * along),
                math.floor(middle + sin * across + cos * along),
            )
            inside = 0 <= u < side and 0 <= v < side and 0 <= u + right < side and 0 <= v + down < side
            for channel in range(3):
                out[y, x, channel] = image[v + down, u + right, channel] if inside else 0


class RecipeDecoder(ResizedCropRGBImageDecoder):
    """A compiled operation sees nothing but its buffers, so its last one holds a note per sample.

    The loader writes the sample's seed there, and finds 0 in its place if the sample decoded.
    """

    def __init__(
        self, shape: tuple[int, int], steps: Iterable[Step], channels: int, resets_tables: bool
    ) -> None:
        """Without `resets_tables`, FFCV gives a JPEG that has no Huffman tables those of the last one."""
        super().__init__(shape)
        self._channels, self._resets_tables = channels, resets_tables
        self._box: tuple[Any, Any, Any] = _whole_image, np.ones(2), 1.0  # a function, its scale and its ratio
        self._pad, self._flip, self._degrees = 0, 0.0, 0.0
        for step in steps:
            match step:
                case RandomResizedCrop(_, scale, ratio):
                    self._box = get_random_crop, np.array(scale), np.array(ratio)
                case ResizedCentreCrop(size, short_side):
                    self._box = get_center_crop, np.ones(2), size / short_side
                case PaddedCrop(_, pad):
                    self._pad = pad
                case Flip(probability):
                    self._flip = probability
                case Rotate(degrees):
                    self._degrees = degrees
                case _:
                    raise NotImplementedError(step)
        self._moves = bool(self._pad or self._degrees)

    @property
    def get_crop_generator(self) -> Callable[..., tuple[int, int, int, int]]:
        return self._box[0]

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, Any]:
        state, buffers = super().declare_state_and_memory(previous_state)
        unmoved = buffers[0] if self._moves else AllocationQuery((1, 1, 3), np.dtype(np.uint8))
        return state, (*buffers, unmoved, AllocationQuery((1,), np.dtype(np.int64)))

    def generate_code(self) -> Callable[..., np.ndarray]:
        read, each, moves = self.memory_read, Compiler.get_iterator(), self._moves
        steps = (self.get_crop_generator, _decode_jpeg, resize_crop, mirror_in_place)
        choose_box, decode_jpeg, resize, mirror = map(Compiler.compile, steps)
        # A step that the recipe lacks is not compiled, which would add to FFCV's start-up time.
        shift_and_rotate = Compiler.compile(
            shift_and_turn if moves else lambda image, out, pad, degrees: None
        )
        gray = Compiler.compile(gray_in_place if self._channels == 1 else lambda image: None)
        (_, scale, ratio), flip, pad, degrees = self._box, self._flip, self._pad, self._degrees
        draws = bool(moves or flip or self.get_crop_generator is get_random_crop)

        resets_tables, standard = self._resets_tables, _jpeg_with_standard_tables()

        def decode(indices: np.ndarray, buffers: Any, table: np.ndarray, file: Any) -> np.ndarray:
            crops, scratch, unmoved, notes = buffers
            for slot in each(len(indices)):
                entry = table[indices[slot]]
                height, width = np.int64(entry["height"]), np.int64(entry["width"])
                if draws:
                    np.random.seed(notes[slot, 0])  # Numba's generator for this thread, not NumPy's
                data = read(entry["data_ptr"], file)
                if entry["mode"] == JPEG:
                    if resets_tables:
                        decode_jpeg(standard.ctypes.data, standard.size, scratch[slot].ctypes.data, 1, 1)
                    notes[slot, 0] = decode_jpeg(
                        data.ctypes.data, data.size, scratch[slot].ctypes.data, height, width
                    )
                    pixels = scratch[slot][: height * width * 3].reshape(height, width, 3)
                else:
                    notes[slot, 0] = 0
                    pixels = data.reshape(height, width, 3)
                top, left, rows, columns = choose_box(height, width, scale, ratio)
                # OpenCV aborts the process on an empty box, which a 1-px image would give.
                crop = unmoved[slot] if moves else crops[slot]
                resize(pixels, top, top + max(rows, 1), left, left + max(columns, 1), crop)
                shift_and_rotate(crop, crops[slot], pad, degrees)
                if draws and np.random.random() < flip:
                    mirror(crops[slot])
                gray(crops[slot])
            return crops[: len(indices)]

        decode.is_parallel = True  # type: ignore[attr-defined]
        return decode
