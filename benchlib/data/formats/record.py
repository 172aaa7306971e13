"""The record that benchlib writes into every converted file."""

import base64
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from benchlib.base.errors import BenchlibError
from benchlib.data.formats.storage import Storage
from benchlib.data.samples import Samples

NEWEST_VERSION = 3
Record = Mapping[str, Any]


def _about_annotations(samples: Samples) -> dict[str, Any]:
    if (annotations := samples.targets.annotations) is None:
        return {}
    names = ("holds", "palette", "mirrored_keypoints", "has_outlines")
    return {"annotations": {name: getattr(annotations, name) for name in names}}


def record_for(samples: Samples, storage: Storage) -> dict[str, Any]:
    """Returns what any copy of these samples notes about them, and about how it is stored."""
    return {
        "format_version": NEWEST_VERSION,
        "target": samples.targets.kind,
        "classes": samples.classes,
        "exif": samples.exif,
        **_about_annotations(samples),
        **({"bits": samples.bits} if samples.bits else {}),
        **asdict(storage),
    }


def packed_hashes(hashes: np.ndarray) -> str:
    return base64.b64encode(hashes.astype(">u4").tobytes()).decode()


def hashes_in(records: list[Record], count: int) -> np.ndarray | None:
    """Returns the `name_hashes` that the records of some files hold for their `count` samples, if they do."""
    try:
        hashes = np.frombuffer(b"".join(base64.b64decode(r.get("name_hashes", "")) for r in records), ">u4")
    except (ValueError, TypeError):
        return None
    return hashes if len(hashes) == count else None


def read_record(text: str | bytes, path: Path) -> dict[str, Any]:
    try:
        record = json.loads(text)
        newer = record["format_version"] > NEWEST_VERSION
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BenchlibError(f"benchlib's record in {path} is damaged. Convert the source again.") from error
    if newer:
        raise BenchlibError(
            f"{path} has format version {record['format_version']}, and this benchlib reads up to "
            f"{NEWEST_VERSION}. Upgrade benchlib."
        )
    return dict(record)


def recorded_kind(record: Record) -> str | None:
    """Returns the kind of target in a file that benchlib wrote. Version 1 had only classes."""
    return record.get("target", "class") if record else None
