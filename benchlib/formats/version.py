"""The record that benchlib writes into every converted file."""

import json
from pathlib import Path
from typing import Any

from benchlib.errors import BenchlibError

FORMAT_VERSION = 1


def write_record(**content: Any) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **content})


def read_record(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        record = json.loads(text)
        newer = record["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise BenchlibError(f"benchlib's record in {path} is damaged. Convert the source again.") from error
    if newer:
        raise BenchlibError(
            f"{path} has format version {record['format_version']}, and this benchlib reads up to "
            f"{FORMAT_VERSION}. Upgrade benchlib."
        )
    return dict(record)
