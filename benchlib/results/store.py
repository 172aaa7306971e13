"""Results on disk. docs/results.md has the schema."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from PIL import Image

from benchlib import __version__
from benchlib.base.errors import BenchlibError
from benchlib.base.system import atomic
from benchlib.results.records import CaseResult, Json, Method

FORMAT_VERSION = 1
_RUN_ID = re.compile(r"\d{8}-\d{6}-\w+")


def default_folder() -> Path:
    """Returns `results/local`, which git ignores: in the checkout when working inside one, else here."""
    here = Path.cwd()
    checkout = next(
        (p for p in (here, *here.parents) if (p / "benchlib" / "results" / "store.py").is_file()), here
    )
    return checkout / "results" / "local"


class RunFile:
    """One run's JSON file. Its pictures go into a folder of the same name."""

    def __init__(
        self, folder: Path, machine: Mapping[str, Json], libraries: Mapping[str, Json], method: Method
    ) -> None:
        started = datetime.now(UTC)
        name = re.sub(r"[^a-z0-9]+", "-", f"{machine['cpu']} {machine['cores']} cores".lower())
        self.path = folder / name / f"{started:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}.json"
        self._pictures = 0
        self._content = {
            "format_version": FORMAT_VERSION,
            "benchlib_version": __version__,
            "started": started.isoformat(timespec="seconds"),
            "finished": False,
            "machine": machine,
            "libraries": libraries,
            "method": asdict(method),
        }

    def save(self, cases: Iterable[CaseResult], finished: bool = False) -> None:
        """Writes the cases as they now are. A crash at any moment leaves the last save whole."""
        content = self._content | {"finished": finished, "cases": [case.to_json() for case in cases]}
        text = json.dumps(content, indent=1, allow_nan=False)
        # One line per list of numbers, not one per number.
        text = re.sub(r"\[\n[-\d\s.,e]+\]", lambda numbers: "".join(numbers[0].split()), text)
        with atomic(self.path) as unfinished:
            unfinished.write_text(text + "\n")

    def save_samples(self, images: np.ndarray) -> str:
        """Saves (N, H, W, C) images side by side, and returns the name relative to the JSON file."""
        self._pictures += 1
        name = f"{self.path.stem}/samples-{self._pictures}.png"
        spaced = np.pad(
            images, ((0, 0), (0, 0), (0, max(1, images.shape[2] // 32)), (0, 0)), constant_values=255
        )
        strip = np.concatenate(list(spaced), axis=1)
        with atomic(self.path.parent / name) as unfinished:
            Image.fromarray(strip[..., 0] if strip.shape[2] == 1 else strip).save(
                unfinished, "PNG", compress_level=1
            )
        return name


def runs_in(path: Path) -> list[Path]:
    """Returns `path` if it is a file, else the runs below it, oldest first. It may also be a run's id."""
    if _RUN_ID.fullmatch(str(path)) and not path.exists():
        return [*default_folder().parent.rglob(f"{path}.json")][:1] or [path]
    if not path.is_dir():
        return [path]
    runs = [file for file in path.rglob("*.json") if _RUN_ID.fullmatch(file.stem)]
    if not runs:
        raise BenchlibError(f"There are no results in {path}. Run a benchmark first.")
    return sorted(runs, key=lambda file: (file.stem[:15], file.stat().st_mtime_ns))


def read_run(path: Path) -> dict[str, Json]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        newer = content["format_version"] > FORMAT_VERSION
    except OSError as error:
        raise BenchlibError(f"Cannot read {path}: {error.strerror}. Give a results file or folder.") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BenchlibError(
            f"{path} is damaged or is not a results file ({error!r}). Run the benchmark again."
        ) from error
    if newer:
        raise BenchlibError(
            f"{path} has format version {content['format_version']}, and this benchlib reads up to "
            f"{FORMAT_VERSION}. Upgrade benchlib."
        )
    return dict(content)
