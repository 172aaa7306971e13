"""Advice on a user's own DataLoader. Its remedies are timed in this process, where its objects are."""

import math
import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

from benchlib.advice import ranking
from benchlib.advice.advice import Advice
from benchlib.advice.pasting import Paster
from benchlib.advice.remedies import SETTINGS, Native, Remedy, Tuned
from benchlib.base.errors import BenchlibError, Unavailable
from benchlib.bench.machine import libraries, machine
from benchlib.bench.measure import time_loader
from benchlib.bench.resources import Resources
from benchlib.bench.rounds import in_order_of_round
from benchlib.bench.training_steps import TrainingStep
from benchlib.bench.watcher import Progress, Watcher
from benchlib.data.datasets import is_stream
from benchlib.loading.ranks import cores_per_rank
from benchlib.results.ratios import Ratio, paired_ratio
from benchlib.results.records import CaseResult, DatasetRecord, Method, Status
from benchlib.results.store import RunFile
from benchlib.results.table import table_of
from benchlib.verification.judge import Judge
from benchlib.verification.verify import FEW_SAMPLES, verify_plan

_FED = 0.9  # of the time, the step is busy
_SEARCH_SHARE = 0.7  # of the budget. The rest is for the final rounds
_LEAST_ROUNDS = 3


@dataclass(eq=False)
class _Trial:
    remedy: Remedy | None
    result: CaseResult

    @property
    def rate(self) -> float:
        rates = self.result.rates_by_round
        return float(np.median(rates)) if self.result.status is Status.OK else 0.0

    def gain_over(self, other: "_Trial") -> Ratio:
        return paired_ratio(self.result.rates_by_round, other.result.rates_by_round)


@dataclass
class OwnLoaderSearch:
    own: DataLoader
    step: TrainingStep | None
    method: Method
    budget_s: float
    watch: Watcher
    limits: ranking.Limits = field(default_factory=ranking.Limits)
    judge: Judge | None = None
    fixed_workers: bool = False

    def __post_init__(self) -> None:
        self._began, self._trials, self._done = time.monotonic(), list[_Trial](), 0
        self._paster = Paster(self.own, self.own.dataset)
        self._samples = None if is_stream(self.own.dataset) else len(self.own.dataset)  # type: ignore[arg-type]

    def _in_time(self, share: float) -> bool:
        return time.monotonic() - self._began < share * self.budget_s

    def _add(self, remedy: Remedy | None) -> _Trial:
        result = CaseResult(
            remedy.backend if remedy else Native.backend,
            getattr(remedy, "changes", {}),
            step=self.step.record if self.step else None,
            dataset=DatasetRecord(type(self.own.dataset).__name__, samples=self._samples),
            settings={"workers": remedy.workers if remedy else None, "batch_size": self.own.batch_size},
            reads="its own data",
            convert_s=0.0,
        )
        self._trials.append(_Trial(remedy, result))
        return self._trials[-1]

    def _time(self, trial: _Trial) -> None:
        assert trial.remedy
        self._done += 1
        self.watch(Progress(self._done, max(self._done, 10 + 3 * self.method.repeats), str(trial.remedy)))
        loader: Any = None
        try:
            # More workers than cores are tried on purpose.
            with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                timed = time_loader(loader := trial.remedy.open(), self.method.seconds, self.step)
            trial.result = replace(
                trial.result, status=Status.OK, reason="", repeats=(*trial.result.repeats, timed)
            )
        except Exception as error:  # the user's code may raise anything under another setting
            if trial is self._trials[0]:
                raise
            status = Status.SKIPPED if isinstance(error, Unavailable) else Status.FAILED
            trial.result = replace(trial.result, status=status, reason=str(error).strip().splitlines()[-1])
        finally:
            getattr(loader, "close", lambda: None)()
            del loader
            Resources().wait_until_idle()

    def _table(self, trials: Iterable[_Trial], epochs: int = 1) -> pd.DataFrame:
        results = [trial.result for trial in trials]
        table = ranking.judged(
            table_of(results), results, ranking.Job(self._samples or 0, epochs, math.inf), self.limits
        )
        return table.assign(fed=table["utilisation"] >= _FED) if "utilisation" in table else table

    def _beats(self, trial: _Trial, other: _Trial) -> bool:
        over, other_over = (bool(limit) for limit in self._table([trial, other])["over_limit"])
        return (
            bool(trial.rate) and not over and (other_over or trial.rate > (1 + ranking.AS_GOOD) * other.rate)
        )

    def _native(self) -> _Trial:
        try:
            remedy = Native.like(self.own, self.own.num_workers if self.fixed_workers else cores_per_rank())

            self.watch(Progress(self._done, 10 + 3 * self.method.repeats, f"verifying {remedy}"))
            verdict = verify_plan(remedy.plan(), FEW_SAMPLES, 2 * self.method.seconds, self.judge)
        except BenchlibError as error:
            trial = self._add(None)
            trial.result = replace(trial.result, status=Status.SKIPPED, reason=str(error))
            return trial
        trial = self._add(remedy)
        trial.result = replace(trial.result, verification=verdict.as_stored())
        if verdict:
            self._time(trial)
        else:
            trial.result = replace(trial.result, status=Status.FAILED, reason="; ".join(verdict.problems))
        return trial

    def _tune(self, best: _Trial) -> _Trial:
        """Tries one setting after another, and keeps each change that helps."""
        for setting in SETTINGS[self.fixed_workers :]:
            assert isinstance(best.remedy, Tuned)
            for remedy in best.remedy.alternatives(setting):
                if remedy.workers > 2 * cores_per_rank() > best.remedy.workers:
                    continue  # twice the cores did not help
                trial = self._add(remedy)
                if self._in_time(_SEARCH_SHARE):
                    self._time(trial)
                best = trial if self._beats(trial, best) else best
        return best

    def _time_anew(self, finalists: list[_Trial]) -> None:
        """Times the finalists again, in turns. Their earlier figures may have been luck, and are left out."""
        for trial in finalists:
            trial.result = replace(trial.result, repeats=())
        for round in range(max(_LEAST_ROUNDS, self.method.repeats)):
            if round >= _LEAST_ROUNDS and not self._in_time(1):
                break
            for trial in in_order_of_round(finalists, round):
                if trial.result.alive:
                    self._time(trial)

    def _why(self, pick: _Trial, yours: _Trial, table: pd.DataFrame) -> str:
        rows = table.loc[[self._trials.index(trial) for trial in (pick, yours)]]
        busy = [f" and keeps the step {share:.0%} busy" for share in rows.get("utilisation", [])] or ["", ""]
        if pick is yours:
            return (
                f"Keep your DataLoader: it delivers {yours.rate:,.0f} images/s{busy[1]}, and nothing "
                "that was tried is clearly faster."
            )
        assert pick.remedy
        gain = pick.gain_over(yours)
        return (
            f"Use {pick.remedy}: it delivers {pick.rate:,.0f} images/s{busy[0]}. That is {gain.value:.2f}x "
            f"({gain.low:.2f} to {gain.high:.2f}) your DataLoader as it is, which delivers "
            f"{yours.rate:,.0f}{busy[1]}."
        )

    def advice(self, epochs: int = 90, folder: Path | None = None) -> Advice:
        """Runs the search, and returns its outcome. With a `folder`, the run is stored there."""
        self._time(pick := (yours := self._add(Tuned(self.own))))
        native = self._native()
        finalists = [yours, *(t for t in (self._tune(yours), native) if self._beats(t, yours))]
        if len(finalists) > 1:
            self._time_anew(finalists)
        for trial in finalists[1:]:
            sure = trial.gain_over(yours).low > 1 or bool(self._table([yours])["over_limit"][0])
            pick = trial if sure and self._beats(trial, pick) else pick
        table = self._table(self._trials, epochs)
        if over := table["over_limit"][self._trials.index(pick)]:
            raise BenchlibError(f"No loader ran within {over}.\n" + "\n".join(ranking.why_not(table)))
        table["case"] = [str(trial.remedy or Native.backend) for trial in self._trials]
        table["speedup"] = table["images_per_s"] / yours.rate
        for trial in finalists[1:]:
            gain = trial.gain_over(yours)
            table.loc[self._trials.index(trial), ["speedup", "speedup_low", "speedup_high"]] = list(gain)
        if folder:
            file = RunFile(folder, machine(), libraries(), self.method)
            file.save([trial.result for trial in self._trials], finished=True)
            table.attrs["path"] = str(file.path)
        assert pick.remedy
        cautions = pick.remedy.cautions()
        if missed := [str(t.remedy) for t in self._trials if t.result.status is Status.PENDING]:
            cautions.append(f"Time ran out before: {'; '.join(missed)}. Raise budget_s.")
        ties = tuple(str(t.remedy) for t in finalists if t is not pick and not t.gain_over(pick).is_clear)
        order = sorted(range(len(table)), key=lambda n: (self._trials[n] is not pick, -self._trials[n].rate))
        why, code = self._why(pick, yours, table), pick.remedy.code(self._paster)
        return Advice(table.iloc[order], why, code, ties, tuple(cautions), pick.remedy.open)
