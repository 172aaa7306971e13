"""Cases as a results file describes them, before anything is measured."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

from benchlib.bench.cases import Case, plain
from benchlib.bench.training_steps import TrainingStep
from benchlib.errors import BenchlibError, Unavailable, printable
from benchlib.limits import usable_cores
from benchlib.loading.plan import Plan
from benchlib.results.records import CaseResult, DatasetRecord, Status
from benchlib.sources.samples import Samples


@dataclass(eq=False)
class Entry:
    """A case, and its part of the results file."""

    case: Case
    result: CaseResult
    step: TrainingStep | None = None
    converts: bool = False

    @property
    def plan(self) -> Plan:
        assert self.case.plan is not None
        return self.case.plan

    @property
    def alive(self) -> bool:
        return self.result.alive

    def update(self, **changes: Any) -> None:
        self.result = replace(self.result, **changes)

    def loader_key(self) -> Plan:
        """Cases that differ only in workers read the same data, and are verified once."""
        return self.plan.with_settings(workers=0)


def describe_dataset(name: str, samples: Samples) -> DatasetRecord:
    try:
        fingerprint = samples.fingerprint()
    except BenchlibError:  # each case will name the bad file
        fingerprint = None
    samples.close()
    return DatasetRecord(printable(name), fingerprint, len(samples), len(samples.classes), samples.disk_bytes)


def entries_for(
    cases: Iterable[Case],
    *,
    cores: int | None = None,
    caches: Sequence[str] = ("warm",),
    steps: Sequence[TrainingStep | None] = (None,),
    ranks: int = 1,
) -> list[Entry]:
    opened: dict[object, tuple[Samples, DatasetRecord]] = {}
    entries = []
    for case, cache, step in product(cases, caches, steps):
        options = {name: plain(value) for name, value in case.options.items() if name != "root"}
        entry = Entry(
            case,
            CaseResult(case.backend, options, cache=cache, step=step.record if step else None, ranks=ranks),
            step,
        )
        entries.append(entry)
        if not (plan := case.plan):
            entry.update(status=Status.SKIPPED, reason=case.conflict)
            continue
        if (key := (plan.where, repr(plan.source_options), id(plan.stand_in))) not in opened:
            opened[key] = (samples := plan.source()), describe_dataset(plan.where.name, samples)
        samples, dataset = opened[key]
        storage = plan.storage(samples)
        entry.converts = storage is not None
        entry.update(
            dataset=dataset,
            reads=storage.reads(samples) if storage else samples.reads,
            settings=asdict(plan.settings),
            cores=min(cores or max(1, plan.settings.workers), usable_cores()),
        )
        try:
            plan.check_available()
        except Unavailable as error:
            entry.update(status=Status.SKIPPED, reason=str(error))
    return entries
