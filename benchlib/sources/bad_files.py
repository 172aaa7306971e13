"""`on_error="skip"`: find the bad files before loading starts, so that an epoch's length is known."""

import json
import warnings
from functools import partial

from benchlib.errors import BenchlibError
from benchlib.limits import usable_cores
from benchlib.parallel import ordered_map, spans
from benchlib.progress import Bar
from benchlib.sources.decode import BadImage, check_intact
from benchlib.sources.folder import ImageFiles
from benchlib.sources.samples import Samples
from benchlib.system import atomic, cache_dir

_FILES_PER_TASK = 64


def _bad_among(files: ImageFiles, indices: range) -> list[int]:
    bad = []
    for index in indices:
        try:
            files.image(index)
            check_intact(files.encoded(index), files.name(index))
        except BadImage:
            bad.append(index)
    return bad


def _find_bad(files: ImageFiles) -> list[int]:
    tasks = spans(len(files), _FILES_PER_TASK)
    found = ordered_map(partial(_bad_among, files), tasks, min(usable_cores(), len(tasks)))
    bad = []
    with Bar("Checking files", len(files)) as bar:
        for task, indices in zip(tasks, found, strict=True):
            bad += indices
            bar.update(len(task))
    return bad


def without_bad_files(files: Samples) -> Samples:
    """Decodes every file once, and remembers the outcome until a file changes."""
    if not isinstance(files, ImageFiles):
        return files
    record = cache_dir("screened") / f"{files.stamp}.json"
    try:
        bad = json.loads(record.read_text())
    except (OSError, ValueError):
        bad = _find_bad(files)
        with atomic(record) as unfinished:
            unfinished.write_text(json.dumps(bad))
    if not bad:
        return files
    if len(bad) == len(files):
        raise BenchlibError(
            f"None of the {len(bad):,} files in {files.path} can be decoded. Check the folder."
        )
    good = files.without(bad)
    more = f" and {len(bad) - 10:,} more (a loader lists all in .skipped)" if len(bad) > 10 else ""
    warnings.warn(f"Leaving out unreadable files: {', '.join(good.skipped[:10])}{more}", stacklevel=2)
    return good
