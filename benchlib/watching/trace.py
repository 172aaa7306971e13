"""A watched run in Chrome's trace event format, which Perfetto opens."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchlib.base.errors import BenchlibError
from benchlib.watching.record import STEADY, STEP, Record

_START = b'{"otherData": {"benchlib": "watch", "version": 1}'


def _events(rank: int, record: Record) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank}"}}
    free_from = 0
    for span in sorted({*record.latest, *record.longest}, key=lambda span: span.start_s):
        # A GPU's spans are timed apart from their starts, and a viewer drops those that overlap.
        start = max(free_from, round(1e6 * span.start_s))
        free_from = start + int(1e6 * span.seconds)
        yield {
            "ph": "X",
            "name": "wait" if span.kind == STEADY else span.kind,
            "cat": "training" if span.kind == STEP else "data",
            "pid": rank + 1,  # 0 is the system's own
            "tid": rank + 1,
            "ts": start,
            "dur": free_from - start,
            "args": {"epoch": span.epoch, "batch": span.batch},
        }


def write_trace(records: Mapping[int, Record], path: str | os.PathLike[str], overwrite: bool) -> None:
    """Writes the record of each rank. Without `overwrite`, it replaces only an earlier trace."""
    file = Path(path).expanduser()
    if file.exists() and not overwrite:
        with file.open("rb") as earlier:
            if earlier.read(len(_START)) != _START:
                raise BenchlibError(
                    f"{file} is no trace of benchlib's. Give another name, or overwrite=True."
                )
    events = [event for rank, record in records.items() for event in _events(rank, record)]
    file.write_bytes(_START + b', "traceEvents": ' + json.dumps(events).encode() + b"}")
