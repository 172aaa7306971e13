"""How large a source may be. docs/limits.md states these limits."""

from benchlib.base.errors import BadImage, BenchlibError

MOST_SAMPLES = 1_000_000_000
MOST_SAMPLE_BYTES = 256 << 20
MOST_PIXELS = 175_000_000
MOST_FILES_IN_BRACES = 1_000_000
MOST_CLASSES = 10_000_000  # with more, the labels are ids or measurements
MOST_NESTING = 100  # of HDF5 groups, and of JSON
MOST_TAR_HEADER_BYTES = 64 << 20
MOST_ROW_GROUP_BYTES = 4 << 30
MOST_COLUMN_BYTES = 1 << 30  # in one Parquet file, of a column that holds no images
MOST_LINE_CHARACTERS = 1 << 24  # in the first lines of a table
MOST_NAME_CHARACTERS = 4096  # of a member of a tar


def check_sample_bytes(size: int, what: str) -> None:
    if size > MOST_SAMPLE_BYTES:
        raise BadImage(
            f"{what} has {size:,} bytes, over the limit of {MOST_SAMPLE_BYTES >> 20} MiB. Remove it."
        )


def check_sample_count(count: int, what: str) -> None:
    if count > MOST_SAMPLES:
        raise BenchlibError(
            f"{what} has {count:,} rows, over the limit of {MOST_SAMPLES:,}. Check it, or cut it up."
        )
