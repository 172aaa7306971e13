"""Reads a Parquet shard from start to end, one row group ahead."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from pathlib import Path

from benchlib.data.formats.parquet_file import bytes_in_cells, facts_about, ranges_of, reading_parquet
from benchlib.data.local_files import open_bytes
from benchlib.data.options import SourceOptions
from benchlib.data.parquet_sizes import check_columns
from benchlib.data.remote.path import fetching
from benchlib.data.stream_rows import NeedsIndex, Row, Shard

_MOST_GROUP_BYTES = 128 << 20  # since two of each of several shards are held at a time


def rows_of_parquet(
    path: Path, options: SourceOptions, columns: Sequence[str] | None
) -> Generator[Row, None, None]:
    """Yields a Parquet shard's samples, as `stream_rows.ReadRows` says."""
    import pyarrow.parquet

    with reading_parquet(path), open_bytes(path) as file, ExitStack() as requests:
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
        facts, metadata = facts_about(parquet, path, options), parquet.metadata
        shard, groups, row = (
            Shard(path, facts["record"], facts["class_names"]),
            range(metadata.num_row_groups),
            0,
        )
        if any(metadata.row_group(group).total_byte_size > _MOST_GROUP_BYTES for group in groups):
            raise NeedsIndex(f"{path} has a row group of over {_MOST_GROUP_BYTES >> 20} MiB")
        others = [name for name in facts["other_columns"] if columns is None or name in columns]
        images = [] if columns is None else [facts["bytes_column"]]
        check_columns(file, metadata, path, others)
        for group in groups:
            coming = groups[group + 1 : group + 2] if group else groups[: 1 + len(images)]
            requests.enter_context(fetching(ranges_of([*others, *images], coming, metadata, path)))
            cells = parquet.read_row_group(group, others, use_threads=False).to_pylist()
            cells = cells or [{}] * facts["group_rows"][group]
            files = [b""] * len(cells)
            if images:
                chunks = parquet.read_row_group(group, images, use_threads=False).flatten().column(0).chunks
                # Copied, or one sample in the shuffle buffer would keep all of its group in memory.
                files = [cell.tobytes() for chunk in chunks for cell in bytes_in_cells(chunk)]
            for image, own in zip(files, cells, strict=True):
                yield Row(shard, f"row {row}", image, own)
                row += 1
