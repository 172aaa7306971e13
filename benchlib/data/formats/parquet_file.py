"""What one Parquet shard holds, and where."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data.formats.annotated_copies import recorded_holding
from benchlib.data.formats.record import read_record
from benchlib.data.limits import MOST_ROW_GROUP_BYTES, check_sample_bytes
from benchlib.data.local_files import open_bytes
from benchlib.data.options import SourceOptions
from benchlib.data.parquet_sizes import column_chunks, is_among
from benchlib.data.remote.path import ByteRange, is_remote


@contextmanager
def reading_parquet(path: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise BenchlibError(f"Cannot read {path} as Parquet: {cause}. Write or fetch it again.") from error


def image_columns(schema: Any) -> dict[str, str]:
    """Returns each column of bytes by its name, with the path of those bytes."""
    import pyarrow

    def is_bytes(kind: Any) -> bool:
        kind = kind.value_type if pyarrow.types.is_dictionary(kind) else kind
        return kind in (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view())

    structs = [f for f in schema if pyarrow.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0]
    return {f.name: f"{f.name}.bytes" for f in structs} | {f.name: f.name for f in schema if is_bytes(f.type)}


def _holds_no_bytes(metadata: Any, column: str) -> bool:
    chunks = [
        chunk
        for group in range(metadata.num_row_groups)
        for chunk in column_chunks(metadata, group)
        if chunk.path_in_schema == column
    ]
    counts = [chunk.statistics and chunk.statistics.null_count for chunk in chunks]
    return bool(metadata.num_rows) and None not in counts and sum(counts) == metadata.num_rows


def holds_images(path: Path) -> bool:
    """Returns False for a Parquet file without the bytes of images, which may be a table that names them."""
    import pyarrow.parquet

    with reading_parquet(path), open_bytes(path) as file:
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
        columns = image_columns(parquet.schema_arrow).values()
        return not all(_holds_no_bytes(parquet.metadata, column) for column in columns)


def class_names_in(schema: Any) -> dict[str, list[str]]:
    try:
        about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = about.get("info", {}).get("features", {})
        inner = {name: f[0] if isinstance(f, list) else f.get("feature", f) for name, f in features.items()}
        return {name: [*map(str, feature["names"])] for name, feature in inner.items() if "names" in feature}
    except (AttributeError, TypeError, IndexError, RecursionError):
        raise ValueError("its metadata is not as Hugging Face writes it") from None


def bytes_in_cells(array: Any) -> list[np.ndarray]:
    """Returns a view of each cell's bytes. Cells that repeat an entry of a dictionary share its memory."""
    import pyarrow

    if isinstance(array, pyarrow.DictionaryArray):
        entries = [*bytes_in_cells(array.dictionary), np.zeros(0, np.uint8)]
        return [entries[-1 if place is None else place] for place in array.indices.to_pylist()]
    array = array.cast(pyarrow.large_binary())
    _, offsets, buffer = array.buffers()
    ends = np.frombuffer(offsets, np.int64)[array.offset :][: len(array) + 1]
    data = np.frombuffer(buffer or b"", np.uint8)
    return [data[start:stop] for start, stop in pairwise(ends.tolist())]


def _check_sizes(metadata: Any, shard: Path) -> None:
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        check_sample_bytes(group.total_byte_size // max(1, group.num_rows), f"A sample in {shard}")
        if group.total_byte_size > MOST_ROW_GROUP_BYTES:
            raise BenchlibError(f"{shard} has a row group of over 4 GiB. Write it with row_group_size=100.")


def facts_about(parquet: Any, shard: Path, options: SourceOptions) -> dict[str, Any]:
    """Returns what a shard's footer says, as plain values."""
    schema, metadata, images = parquet.schema_arrow, parquet.metadata, image_columns(parquet.schema_arrow)
    noted = (schema.metadata or {}).get(b"benchlib")
    record = read_record(noted, shard) if noted else {}
    x = options.x or ("image" if recorded_holding(record) else "")
    chosen = [name for name in images if (x or name).lower() == name.lower() != (options.masks or "").lower()]
    if len(chosen) != 1:
        listed = ", ".join(images or schema.names)
        raise BenchlibError(f"Cannot tell the images in {shard}. Choose with x= from: {listed}.")
    _check_sizes(metadata, shard)
    return {
        "record": record,
        "x": chosen[0],
        "bytes_column": images[chosen[0]],
        "other_columns": [name for name in schema.names if name not in images],
        "class_names": class_names_in(schema),
        "group_rows": [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)],
    }


def ranges_of(columns: Collection[str], groups: Iterable[int], metadata: Any, shard: Path) -> list[ByteRange]:
    """Returns what must be fetched to read those columns in those row groups. For a local shard, nothing."""
    return [
        (shard, chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size)
        for group in (groups if is_remote(shard) else ())
        for chunk in column_chunks(metadata, group)
        if is_among(chunk, columns)
    ]
