"""Cases as a results file describes them, before anything is measured."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from benchlib.base.errors import Unavailable, safe_to_show
from benchlib.base.limits import usable_cores
from benchlib.bench.cases import Case, plain
from benchlib.bench.training_steps import TrainingStep
from benchlib.loading.arguments import HOOKS
from benchlib.loading.plan import Plan
from benchlib.results.records import CaseResult, Repeat, Status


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

    def fail(self, error: Exception) -> None:
        self.update(
            status=Status.SKIPPED if isinstance(error, Unavailable) else Status.FAILED,
            reason=safe_to_show(error),
        )

    def add(self, timed: Repeat, round: int, repeat: int) -> None:
        """Makes what was timed in a round part of the repeat with that index, which may be a new one."""
        setup_s, repeats = (timed.setup_s or 0) + self.case.scan_s, list(self.result.repeats)
        timed = replace(timed, setup_s=setup_s, blocks=[[round, timed.images, timed.elapsed_s]])
        if repeat < len(repeats):
            repeats[repeat] = repeats[repeat].joined(timed)
        else:
            repeats.append(timed)
        self.update(status=Status.OK, reason="", repeats=tuple(repeats))

    def timed_s(self, repeat: int) -> float:
        return sum(timed.elapsed_s for timed in self.result.repeats[repeat : repeat + 1])

    @property
    def counts_labels(self) -> bool:
        """Whether each of its epochs has the stored labels."""
        settings = self.plan.settings
        hooks = self.case.options.keys() & HOOKS[1:] or settings.target_transform
        whole = settings.selection.is_everything and not settings.drop_last and self.result.ranks == 1
        whole = whole and self.plan.source().used is None
        return whole and not (hooks or settings.mixes or self.plan.source().targets.annotations)

    @property
    def reads_remotely(self) -> bool:
        return self.result.dataset.remote and not self.converts

    @property
    def can_be_stopped(self) -> bool:
        """A disk, a server, a GPU, a sleeping step and other ranks would all go on while it is."""
        on_gpu = self.plan.backend.needs_cuda or self.plan.settings.device not in (None, "cpu")
        waits = self.step or self.result.cache == "cold" or self.reads_remotely
        return not (on_gpu or waits or self.result.ranks > 1)

    def loader_key(self) -> Plan:
        """Cases that differ only in workers read the same data, and are verified once."""
        return self.plan.with_settings(workers=0)


def entries_for(
    cases: Iterable[Case],
    *,
    cores: int | None = None,
    caches: Sequence[str] = ("warm",),
    steps: Sequence[TrainingStep | None] = (None,),
    ranks: int = 1,
) -> list[Entry]:
    """Returns an entry for each case, cache and step. The cases must be `opened`."""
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
        samples = plan.source()
        storage = plan.storage(samples)
        entry.converts = storage is not None
        entry.update(
            dataset=case.dataset,
            samples_used=used if (used := len(samples.in_use())) != case.dataset.samples else None,
            fit=getattr(storage, "fit", None) if getattr(storage, "size", None) else None,
            reads=storage.reads(samples) if storage else samples.reads,
            settings=plan.settings.to_json(),
            cores=min(cores or max(1, plan.settings.workers), usable_cores()),
        )
        try:
            plan.check_available()
            if cache == "cold" and entry.reads_remotely:
                raise Unavailable(
                    "cache='cold' is for local disks. A URL's first epoch is always timed cold."
                )
        except Unavailable as error:
            entry.update(status=Status.SKIPPED, reason=str(error))
    return entries
