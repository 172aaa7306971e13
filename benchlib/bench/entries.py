"""Cases as a results file describes them, before anything is measured."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

from benchlib.bench.cases import Case, plain
from benchlib.bench.training_steps import TrainingStep
from benchlib.errors import BenchlibError, Unavailable, printable
from benchlib.formats.storage import describe
from benchlib.limits import usable_cores
from benchlib.loading.plan import Plan
from benchlib.sources.samples import Samples

NOT_REACHED = "the run ended before this case was timed"


@dataclass(eq=False)
class Entry:
    """A case, and its part of the results file."""

    case: Case
    record: dict[str, Any]
    step: TrainingStep | None = None
    converts: bool = False

    @property
    def plan(self) -> Plan:
        assert self.case.plan is not None
        return self.case.plan

    @property
    def alive(self) -> bool:
        return self.record["status"] == "ok" or self.record["reason"] == NOT_REACHED

    def loader_key(self) -> Plan:
        """Cases that differ only in workers read the same data, and are verified once."""
        return self.plan.with_settings(workers=0)


def describe_dataset(name: str, samples: Samples) -> dict[str, Any]:
    try:
        fingerprint = samples.fingerprint()
    except BenchlibError:  # each case will name the bad file
        fingerprint = None
    samples.close()
    return {
        "name": printable(name),
        "fingerprint": fingerprint,
        "samples": len(samples),
        "classes": len(samples.classes),
        "disk_bytes": samples.disk_bytes,
    }


def entries_for(
    cases: Iterable[Case],
    *,
    cores: int | None = None,
    caches: Sequence[str] = ("warm",),
    steps: Sequence[TrainingStep | None] = (None,),
    ranks: int = 1,
) -> list[Entry]:
    opened: dict[str, tuple[Samples, dict[str, Any]]] = {}
    entries = []
    for case, cache, step in product(cases, caches, steps):
        record: dict[str, Any] = {
            "backend": case.backend,
            "options": {name: plain(value) for name, value in case.options.items() if name != "root"},
            "cache": cache,
            "step": step and step.record,
            "ranks": ranks,
            "status": "skipped",
            "reason": case.conflict or NOT_REACHED,
            "repeats": [],
        }
        storage = None
        if plan := case.plan:
            key = repr((plan.where, plan.settings.split, plan.source_options, id(plan.stand_in)))
            if key not in opened:
                samples = plan.source()
                opened[key] = samples, describe_dataset(plan.where.name, samples)
            samples, record["dataset"] = opened[key]
            storage = plan.storage(samples)
            record["reads"] = (
                describe(storage.size, storage.encoding)
                if storage and plan.format != "files"
                else samples.reads
            )
            record["settings"] = asdict(plan.settings)
            record["cores"] = min(cores or max(1, plan.settings.workers), usable_cores())
            try:
                plan.check_available()
            except Unavailable as error:
                record["reason"] = str(error)
        entries.append(Entry(case, record, step, storage is not None))
    return entries
