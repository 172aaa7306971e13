"""The record that benchlib writes into every converted file."""

import json
from pathlib import Path
from typing import Any

from benchlib.errors import BenchlibError
from benchlib.sources.samples import Samples

NEWEST_VERSION = 2


def version_for(samples: Samples) -> int:
    """Version 2 has other targets than classes, and other values than pictures. Whatever can be is 1."""
    return 1 if samples.are_pictures and samples.targets.kind == "class" else 2


def write_record(version: int, **content: Any) -> str:
    return json.dumps({"format_version": version, **content})


def read_record(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        record = json.loads(text)
        newer = record["format_version"] > NEWEST_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise BenchlibError(f"benchlib's record in {path} is damaged. Convert the source again.") from error
    if newer:
        raise BenchlibError(
            f"{path} has format version {record['format_version']}, and this benchlib reads up to "
            f"{NEWEST_VERSION}. Upgrade benchlib."
        )
    return dict(record)
