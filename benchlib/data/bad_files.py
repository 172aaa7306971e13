"""`on_error="skip"`: find the bad files before loading starts, so that an epoch's length is known."""

import warnings
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from benchlib.base.cache import cache_dir, derived
from benchlib.base.digest import digest
from benchlib.base.errors import BadImage, BenchlibError
from benchlib.base.parallel import over_spans
from benchlib.data.decoding.decode import check_intact, reads_heif
from benchlib.data.fetching import fetched_in_turn
from benchlib.data.left_out import keeping
from benchlib.data.samples import Samples

_FILES_PER_TASK = 64
_RULES_VERSION = 2  # raise it with any change to what counts as bad


def _bad_among(files: Samples, indices: range) -> list[int]:
    bad = []
    for index in fetched_in_turn(files, indices):
        try:
            check_intact(files.item_and_bytes(index)[1], files.name(index))
        except BadImage:
            bad.append(index)
    return bad


def _list_bad(files: Samples, dest: Path) -> None:
    found = over_spans(partial(_bad_among, files), len(files), _FILES_PER_TASK, "Checking files")
    dest.write_text(" ".join(map(str, chain(*found))))


def without_bad_files(files: Samples) -> Samples:
    """Decodes every file once, and remembers the outcome until a file changes."""
    if not files.are_originals:
        return files
    record = derived(
        cache_dir("bad-files") / digest(_RULES_VERSION, files.stamp, reads_heif()),
        partial(_list_bad, files),
        source=str(files.path),
    )
    bad = list(map(int, record.path.read_text().split()))
    if not bad:
        return files
    if len(bad) == len(files):
        raise BenchlibError(
            f"None of the {len(bad):,} files in {files.path} can be decoded. Check the folder."
        )
    good, names = keeping(files, ~np.isin(np.arange(len(files)), bad)), [*map(files.name, bad)]
    good.skipped = (*files.skipped, *names)
    more = f" and {len(bad) - 10:,} more (a loader lists all in .skipped)" if len(bad) > 10 else ""
    warnings.warn(f"Leaving out unreadable files: {', '.join(names[:10])}{more}", stacklevel=2)
    return good
