"""What tells one dataset from another in stored results."""

from benchlib.base.digest import digest
from benchlib.data.fetching import fetched_in_turn
from benchlib.data.samples import Samples
from benchlib.order.spread import spread

_SAMPLES_READ = 32


def fingerprint_of(samples: Samples) -> str:
    """Returns a digest of the data. Unlike `Samples.stamp`, it is the same for a copy on another machine."""
    parts = [samples.labels.tobytes(), samples.classes, samples.disk_bytes]
    for index in fetched_in_turn(samples, spread(len(samples), _SAMPLES_READ)):
        parts.append(samples.encoded(index) or samples.array(index).tobytes())
    if samples.used is not None:
        parts.append(samples.used)
    return digest(*parts)
