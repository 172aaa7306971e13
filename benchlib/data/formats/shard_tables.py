"""Joins a table of each shard into one, which all ranks of a machine share."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchlib.base.cache import cache_dir, derived
from benchlib.base.digest import digest
from benchlib.base.errors import BenchlibError
from benchlib.base.parallel import ordered_map
from benchlib.base.progress import Bar
from benchlib.base.stopping import in_threads
from benchlib.data.remote.disk_cache import downloads_folder
from benchlib.data.remote.path import is_remote
from benchlib.data.samples import file_stamp

ShardTable = tuple[
    Any, dict[str, Any]
]  # an Arrow table with a row for each sample, and facts about the shard

_FEW_SHARDS = 16  # local ones, which are read faster than a copy of their tables is kept
_READERS = 48  # threads that each wait for one remote shard


def _each(shards: Sequence[Path], read: Callable[[Path], ShardTable], processes: int) -> Iterator[ShardTable]:
    if is_remote(shards[0]):
        return in_threads(read, shards, _READERS)
    return ordered_map(read, shards, processes)


def _joined(
    shards: Sequence[Path], read: Callable[[Path], ShardTable], processes: int
) -> tuple[Any, list[dict[str, Any]]]:
    import pyarrow

    tables, facts = [], []
    with Bar("Indexing", len(shards), " shards") as bar:
        for table, about in _each(shards, read, processes):
            tables.append(table.replace_schema_metadata())
            facts.append({**about, "rows": len(table)})
            bar.update()
    try:
        return pyarrow.concat_tables(tables, promote_options="permissive").combine_chunks(), facts
    except pyarrow.ArrowException as error:
        raise BenchlibError(
            f"The shards beside {shards[0]} differ in their columns: {error}. Load them apart."
        ) from error


def table_of_all(
    source: Path,
    shards: Sequence[Path],
    read: Callable[[Path], ShardTable],
    purpose: object,
    processes: int = 1,
) -> tuple[Any, list[dict[str, Any]]]:
    """Returns what `read` gives for all shards: one table, and each one's facts with its count of `rows`.

    One process reads them while others wait, and all map its file. `purpose` tells what is read.
    """
    import pyarrow.ipc

    if len(shards) <= _FEW_SHARDS and not is_remote(shards[0]):
        return _joined(shards, read, processes)

    def build(dest: Path) -> None:
        table, facts = _joined(shards, read, processes)
        dest.mkdir()
        (dest / "facts").write_text(json.dumps(facts))
        with pyarrow.ipc.new_stream(str(dest / "table"), table.schema) as file:
            file.write_table(table)

    home = downloads_folder() if is_remote(shards[0]) else cache_dir("indexes")
    folder = derived(
        home / f"{digest(purpose, *map(file_stamp, shards))}.shards", build, source=str(source)
    ).path
    table = pyarrow.ipc.open_stream(pyarrow.memory_map(str(folder / "table"))).read_all()
    return table, json.loads((folder / "facts").read_text())
