"""What Python and the kernels tell each other."""

from functools import lru_cache

import numpy as np

# A *place* is one row of int64 that says where a sample is and how it is stored. Its columns:
MEDIUM, AT, SIZE, CODING, HEIGHT, WIDTH = range(6)
PLACE_COLUMNS = 6
# MEDIUM, which says what AT and SIZE mean:
IN_MEMORY = 0  # an address, and the bytes there
IN_FILE = 1  # an offset in the job's file, and the bytes there
NAMED = 2  # the address and length of a file's name, below the job's folder
WITHIN = 3  # likewise, for a file that has an encoded image of LENGTH bytes at START
START, LENGTH = HEIGHT, WIDTH
# CODING is as in `data.extents`. Unless it is ENCODED, SIZE must be HEIGHT times WIDTH times the channels.
FILTERED = 4  # a further CODING, and so are the next three: a PNG's rows in memory, of 1 to 4 bytes a pixel

# Each thread has these int64 of its own: the files of the JPEG index or -1, whether to add to them, and how
# many images libjpeg-turbo has decoded.
SLOTS_FILE, RECORDS_FILE, TAKES_RECORDS, BY_TURBO = range(4)
NEW_THREAD = (-1, -1, 0, 0)
SLOT_BYTES, SIZE_BITS = 16, 24  # see `jpeg.slots`
BY_CONTENT = -1  # in place of the number that the index knows a sample by

# What became of a sample. A positive outcome is the size of scratch memory that it needs.
DONE, UNUSUAL, CUT_SHORT, OTHER_SHAPE, TOO_SMALL = 0, -1, -2, -3, -4

BILINEAR, BICUBIC, NEAREST, EITHER, LANCZOS = range(5)  # in the order of `geometry.INTERPOLATIONS`
# How a job starts. It decodes only what this needs.
AS_STORED, RANDOM_BOX, SHORT_SIDE, STRETCHED, GIVEN_BOX, GIVEN_WINDOW = range(6)

# A *program* has the steps after that, as float64. An instruction is the address of a step's function, the
# first of its random numbers, how many arguments it has, and three numbers for each: (low, high, 0) for
# anything between the two, or (start, 0, count) for one of `count` values in the job's `tables`.
STOP, SKIP_UNLESS = range(2)  # in place of an address
PER_INSTRUCTION = 32  # the random numbers that a step may use. Those of its arguments come next
ARGUMENT_BYTES = 128  # at most, of a step's arguments
(
    BRIGHTNESS, CONTRAST, SATURATION, HUE, GRAY, POSTERIZE, SOLARIZE, SOLARIZE_ADD, INVERT, HSV_SATURATION,
    HSV_VALUE, AUTOCONTRAST, EQUALIZE,
) = range(13)  # fmt: skip
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)  # what padding holds
CENTRED, ANYWHERE, ANYWHERE_PADDED = range(3)  # where a crop lies. The last pads an image that is too small
EXACT, NEAREST_PIXEL, WHOLE_PIXELS = range(3)  # how a shift is rounded
NO_NOISE, NOISE_PER_BOX, NOISE_PER_PIXEL = range(3)
NORMAL_VALUES = 4096  # quantiles of the standard normal distribution, from which noise is drawn

# Where a job may stop early. Two of these give numbers in place of an image:
READING, INDEXING, DECODING = 1, 2, 3
CHECKING = 4  # a whole baseline JPEG's height, width, channels and EXIF orientation
CROPPING = 5  # the address of the given box's first RGB pixel, and the bytes from one row to the next

FLOAT32, FLOAT16, BFLOAT16, UINT8 = range(4)
BLOCK = 48  # values that are normalised together: whole vectors, and whole pixels

FUNCTIONS = {
    "libc": ("open", "close", "lseek", "pread", "pwrite", "write", "posix_fadvise"),
    "turbojpeg": (
        "tj3Init",
        "tj3Set",
        "tj3Destroy",
        "tj3DecompressHeader",
        "tj3Get",
        "tj3SetScalingFactor",
        "tj3SetCroppingRegion",
        "tj3Decompress8",
    ),
}

_WHOLE_NUMBERS = (
    # The batch. With a `height` of 0, the kernel gives the address, height and width of one RGB image.
    "height", "width", "channels", "planar", "dtype", "streams",
    "views",  # how many jobs there are, in a row, for each sample
    # The first step gives `rows` and `columns`, or where those are 0, all that it has resized.
    "opening", "rows", "columns", "short_side", "interpolation",
    "top", "left",  # of a given box
    # A given window: the box has this size, is resized to that, and the result starts after these.
    "box_rows", "box_columns", "resized_rows", "resized_columns", "rows_skipped", "columns_skipped",
    # The later steps: `flip`, `pad` and `rotate`, or else `flip` and a program.
    "pad", "program", "tables",
    # The source.
    "file", "folder", "folder_size", "exif", "most_pixels",
    "orientation",  # how a JPEG is turned where `exif` is 0, by EXIF's numbers
    "stops_after",  # 0 for the whole way
    # Addresses of C functions, or 0. Compiled code that had them built in could not be cached.
    *(name for names in FUNCTIONS.values() for name in names),
)  # fmt: skip

# Everything that is the same for one view of all samples of a batch.
JOB = np.dtype(
    [
        *((name, np.int64) for name in _WHOLE_NUMBERS),
        *(
            (name, np.float64)
            for name in ("scale_low", "scale_high", "ratio_low", "ratio_high", "flip", "rotate")
        ),
        ("key", np.uint64),  # stands for the seed, the epoch and the view
        ("terms", np.int64),  # the address of float32 (4, 2, BLOCK): see `normalisation_terms`
    ]
)


@lru_cache(64)
def normalisation_terms(mean: tuple[float, ...], std: tuple[float, ...]) -> np.ndarray:
    """Returns a block of factors and one of offsets: for RGB in turn, then for each channel alone."""
    terms = np.array([1 / (255 * np.resize(std, 3)), -np.resize(mean, 3) / np.resize(std, 3)], np.float32)
    alone = [terms[:, [channel]].repeat(BLOCK, axis=1) for channel in range(3)]
    return np.array([np.tile(terms, BLOCK // 3), *alone])


def new_scratch(size: int) -> np.ndarray:
    """Returns zeroed bytes that start at a multiple of 64."""
    block = np.zeros(size + 63, np.uint8)
    return block[-block.ctypes.data % 64 :][:size]
