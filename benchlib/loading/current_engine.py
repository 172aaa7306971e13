"""Keeps a loader's engine true to the user's objects, which may change between epochs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from benchlib.base.errors import BenchlibError, check_int
from benchlib.data.datasets import OPAQUE, is_stream, within_subsets
from benchlib.loading.backend import Backend
from benchlib.loading.engine import Engine
from benchlib.loading.plan import Plan
from benchlib.loading.planning import make_plan
from benchlib.loading.ranks import cores_per_rank
from benchlib.loading.resuming import order_version_in
from benchlib.loading.seeds import Seeds
from benchlib.loading.streaming.choice import streamed_if_it_suits
from benchlib.transforms.users_transform import take_apart


def _snapshot(plan: Plan, options: Mapping[str, Any]) -> list[Any]:
    """Returns what an engine has copied from the user's objects, and so would not see change."""
    found: list[Any] = []
    transform, given = options.get("transform"), plan.where.given
    if plan.where.given_id and not is_stream(given):
        inner, chosen = within_subsets(given)
        found += [len(given), None if chosen is None else np.asarray(chosen).tobytes()]
        if plan.where.format != OPAQUE:
            found += [list(inner.samples), inner.loader, inner.target_transform]
            transform = inner.transform if transform is None else transform
    if transform is not None:
        users = take_apart(transform, plan.settings.users.channels if plan.settings.users else 3)
        found += [transform, users.known, users.rest]
    return found


class CurrentEngine:
    """The engine for a call of `load`. It is opened again when that call would now give another."""

    def __init__(self, source: Any, backend: str | Backend, options: Mapping[str, Any], seeds: Seeds) -> None:
        self.call, self.seeds = (source, backend, options), seeds
        self.gathered_as: tuple[int, int] | None = None  # the rank and their number, under Accelerate
        self.device: str | None = None  # in place of the call's
        self._open(self._new_plan())

    def _new_plan(self) -> Plan:
        source, backend, options = self.call
        device = {"device": self.device} if self.device else {}
        return streamed_if_it_suits(
            make_plan(source, backend, {**options, **device, "seed": self.seeds.seed})
        )

    def _open(self, plan: Plan) -> None:
        self.engine, self.plan = plan.open(), plan
        self._seen = _snapshot(plan, self.call[2])
        if self.gathered_as:
            self.engine.order.share_for_gathering(*self.gathered_as)

    def _reopen(self, plan: Plan) -> None:
        earlier = self.engine
        self._open(plan)
        earlier.close()
        self.engine.bookmark = earlier.bookmark

    def _reopen_with(self, **settings: Any) -> None:
        is_read_again = self.plan.where.given_id or self.plan.options.follows_writer
        plan = self.plan if is_read_again else replace(self.plan, stand_in=self.engine.source)
        self._reopen(plan.with_settings(**settings))

    def gather_as(self, rank: int, world_size: int, device: str | None) -> None:
        """Takes the share and the device that Accelerate would give a DataLoader."""
        self.gathered_as = rank, world_size
        self.engine.order.share_for_gathering(rank, world_size)
        if device and self.plan.settings.device is None:
            self.device = device
            self._reopen_with(device=device)

    @property
    def _sees_changes(self) -> bool:
        return not (self.call[2].get("persistent_workers") and self.plan.settings.workers)

    def refreshed(self) -> Engine:
        """Returns the engine for the epoch under way, or else for the next."""
        options = self.call[2]
        if self.engine.closed or not self.engine.is_between_epochs():
            return self.engine
        if self._sees_changes and _snapshot(self.plan, options) != self._seen:
            self._reopen(self._new_plan())
        has_own_count = options.get("workers") is not None or options.get("num_workers") is not None
        if not has_own_count and self.plan.settings.workers > (cores := cores_per_rank()):
            self._reopen_with(workers=cores)  # other ranks have started since
        return self.engine

    def ready(self) -> Engine:
        """Returns that engine, with the seeds that the ranks have agreed on."""
        engine = self.refreshed()
        engine.join_ranks()
        is_paired = self.gathered_as or isinstance(engine.settings.selection.shard, tuple)
        if (is_paired or (engine.world_size > 1 and engine.order.is_random)) and not engine.is_stream:
            self.seeds.agree(
                f"{len(engine.source) if engine.has_length else 0}-{engine.batch_size}", engine.world_size
            )
        engine.reseed(self.seeds)
        return engine

    def for_new_epoch(self) -> Engine:
        self.engine.stop_epoch()
        engine = self.ready()
        settings = engine.settings
        users = settings.users or (settings.paired and settings.paired.transform)
        has_own_code = users or settings.target_transform or self.plan.where.given_id
        if self._sees_changes and has_own_code:
            engine.restart_workers()
        return engine

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved state. A loader that was given no seed takes the state's."""
        if not isinstance(state, Mapping):
            raise BenchlibError(f"A {type(state).__name__} is no state. Give what state_dict returned.")
        self.engine.stop_epoch()
        if self.plan.options.streams is None and ("streamed" in state) == self.engine.has_length:
            source, backend, options = self.call  # it goes on in the way that the state began
            self.call = source, backend, {**options, "stream": "streamed" in state}
            self._reopen(self._new_plan())
        engine, seeds = self.refreshed(), self.seeds
        if not seeds.is_given:
            seeds = Seeds(check_int("seed", state.get("seed"), 0), False, state.get("order_seed"), True)
        seeds = replace(seeds, order_version=order_version_in(state))
        engine.reseed(seeds)
        engine.load_state_dict(state)
        self.seeds = seeds
