"""Checks that a Parquet file fits into memory. A small one can repeat a large cell millions of times."""

from collections.abc import Collection
from typing import Any, BinaryIO

from benchlib.base.errors import BenchlibError
from benchlib.data.limits import MOST_COLUMN_BYTES, check_sample_count


def column_chunks(metadata: Any, group: int) -> list[Any]:
    row_group = metadata.row_group(group)
    return [*map(row_group.column, range(row_group.num_columns))]


def is_among(chunk: Any, columns: Collection[str]) -> bool:
    """Returns True if a column chunk belongs to one of those columns, or to a field of one."""
    return any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns)


def may_expand(chunk: Any, most_bytes: int) -> bool:
    """Returns True if the repeats of a column chunk's dictionary could take more than that."""
    repeats = chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
    return bool(repeats and chunk.num_values * chunk.total_uncompressed_size > most_bytes)


def expanded_bytes(array: Any) -> int:
    """Returns the size of an Arrow array once its dictionaries are written out."""
    import pyarrow
    import pyarrow.compute

    if isinstance(array, pyarrow.ChunkedArray):
        return sum(map(expanded_bytes, array.chunks))
    if isinstance(array, pyarrow.StructArray):
        return sum(map(expanded_bytes, array.flatten()))
    if isinstance(array, pyarrow.DictionaryArray):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return pyarrow.compute.sum(lengths).as_py() or 0
    return expanded_bytes(array.values) if hasattr(array, "values") else array.nbytes


def check_columns(file: BinaryIO, metadata: Any, path: object, only: Collection[str] | None = None) -> None:
    """Refuses a file with too many rows, or a column that is too large to read whole, among `only` those."""
    import pyarrow.parquet

    check_sample_count(metadata.num_rows, str(path))
    chunks = [chunk for group in range(metadata.num_row_groups) for chunk in column_chunks(metadata, group)]
    if only is not None:
        chunks = [chunk for chunk in chunks if is_among(chunk, only)]
    most = MOST_COLUMN_BYTES // max(1, metadata.num_row_groups)
    for name in sorted({chunk.path_in_schema for chunk in chunks if may_expand(chunk, most)}):
        parquet = pyarrow.parquet.ParquetFile(
            file, metadata=metadata, read_dictionary=[name], pre_buffer=False
        )
        groups = (
            parquet.read_row_group(n, [name], use_threads=False) for n in range(metadata.num_row_groups)
        )
        if (size := sum(expanded_bytes(column) for group in groups for column in group)) > MOST_COLUMN_BYTES:
            raise BenchlibError(
                f"The column {name} of {path} has {size:,} bytes, over the limit of "
                f"{MOST_COLUMN_BYTES >> 30} GiB. Remove it, or cut the file up."
            )
