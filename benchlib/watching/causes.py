"""Names the likely cause of steady waiting, from the evidence."""

from typing import NamedTuple

from benchlib.base.errors import counted
from benchlib.watching.evidence import Evidence

_BUSY = 0.85  # of the cores' time
_LEAST_DISK_BYTES = 16 << 10  # for each batch. Less is a log or a library
_CHEAPER = "Make each sample cheaper, as benchlib.load does"


class Cause(NamedTuple):
    name: str
    why: str  # the evidence, and what to do


NO_EVIDENCE = Cause("unknown", "That takes a second of one epoch, on Linux")


def _main_thread(evidence: Evidence, workers: int) -> Cause | None:
    share = evidence.loop_cpu_s / evidence.wait_s if evidence.wait_s else 0.0
    in_workers = evidence.worker_cpu_s / evidence.seconds if evidence.seconds else 0.0
    if share < 0.2 or (share < 0.5 and share < in_workers):  # with busy cores, it gets only a part of one
        return None
    remedy = "Move that work into the workers" if workers else "Give the loader workers"
    return Cause(
        "the main thread", f"The loop's own thread computes during {share:.0%} of its waits. {remedy}"
    )


def _storage(evidence: Evidence, is_remote: bool) -> Cause | None:
    if evidence.disk_bytes > _LEAST_DISK_BYTES * evidence.batches:
        rate = evidence.disk_bytes / evidence.seconds / 1e6
        why = (
            f"The loader sleeps while a disk delivers {rate:,.1f} MB/s. Use a faster disk, or a smaller copy"
        )
        return Cause("storage", why)
    if is_remote or evidence.on_network_s > evidence.seconds / 2:
        why = "The loader sleeps while it reads from the network. Store shards, or keep a copy on local disk"
        return Cause("storage", why)
    return None


def cause_of(evidence: Evidence, workers: int, is_remote: bool) -> Cause:
    """Returns why a loop waits for a loader with that many workers."""
    if cause := _main_thread(evidence, workers):
        return cause
    if not evidence.seconds:
        return NO_EVIDENCE
    active = f"On average {evidence.active_workers():.1f} of {counted(workers, 'worker')} are at work"
    if not workers:
        active = f"On average {evidence.active_workers():.1f} other threads are at work"
    if evidence.are_idle(workers):
        remedy = "They may wait for a lock or a network disk. Give more workers, or prefetch more"
        return _storage(evidence, is_remote) or Cause("idle workers", f"{active}. {remedy}")
    busy = max(evidence.busy_core_s, evidence.worker_cpu_s) / evidence.seconds / evidence.cores
    if busy >= _BUSY or evidence.worker_queued_s > evidence.worker_cpu_s / 2:
        why = f"{active}, and the cores are {min(busy, 1):.0%} busy. More workers will not help. {_CHEAPER}"
        return Cause("busy cores", why)
    return Cause("too few workers", f"{active}, and the cores are only {busy:.0%} busy. Give more workers")
