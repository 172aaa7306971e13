"""Decides whether a loader streams its shards."""

import sys
import warnings

from benchlib.base.errors import BenchlibError
from benchlib.data.formats.shard_stream import ShardStream
from benchlib.data.formats.table import FORMATS
from benchlib.data.stream_rows import NeedsIndex
from benchlib.loading.plan import Plan
from benchlib.loading.ranks import rank_and_world_size
from benchlib.loading.streaming.order import mixing_within_shards
from benchlib.order.quality import POOR_MIX

# So much is indexed in a few seconds, and an index gives exact epochs of a known length.
_MOST_INDEXED_BYTES, _MOST_INDEXED_SHARDS = 256 << 20, 64
_LEAST_SHARDS_PER_RANK = 8  # so that at most about one batch in nine repeats samples


def _needs_index(plan: Plan) -> str | None:
    """Returns what in a plan needs to know all samples beforehand, if anything does."""
    settings, reading = plan.settings, plan.source_options
    needs = {
        "a subset, sampling or a sampler": not settings.selection.is_everything,
        "with_index": settings.with_index,
        "on_error='skip'": reading.on_error == "skip",
        "a converted copy": plan.format_asked or plan.storage_options,
        "order=": "order" in plan.backend_options,
        **{
            f"{name}=": getattr(reading, name)
            for name in ("val_fraction", "columns", "masks", "palette", "axes")
        },
    }
    return next((what for what, is_given in needs.items() if is_given), None)


def _stream_for(plan: Plan) -> ShardStream:
    if plan.where.format not in FORMATS or not FORMATS[plan.where.format].stream:
        raise NeedsIndex("it is no set of tar or Parquet shards")
    if what := _needs_index(plan):
        raise NeedsIndex(f"{what} needs an index")
    stream = ShardStream(plan.where, plan.source_options)
    if plan.with_samples(stream).settings.mixes and not stream.classes:
        raise NeedsIndex("mixing needs classes=")
    return stream


def _is_much(plan: Plan, count: int) -> bool:
    first = (plan.where.files or [plan.where.path])[0]
    return count > _MOST_INDEXED_SHARDS or count * first.stat().st_size > _MOST_INDEXED_BYTES


def _suits_by_itself(plan: Plan, stream: ShardStream) -> bool:
    """Returns True for shards from elsewhere that are slow to index, and that stream well."""
    settings, count = plan.with_samples(stream).settings, len(stream.shards)
    shard = settings.selection.shard
    ranks = shard[1] if isinstance(shard, tuple) else rank_and_world_size()[1] if shard else 1
    if stream.record or not _is_much(plan, count) or (ranks > 1 and count < _LEAST_SHARDS_PER_RANK * ranks):
        return False
    return not settings.shuffle or mixing_within_shards(stream) >= POOR_MIX


def streamed_if_it_suits(plan: Plan) -> Plan:
    """Returns the plan bound to a `ShardStream`, if the user asked for one or the source calls for one."""
    where, asked = plan.where, plan.options.streams
    if asked is False or plan.stand_in is not None:
        return plan
    if asked:
        try:
            stream = _stream_for(plan)
        except NeedsIndex as error:
            raise BenchlibError(
                f"{where.name} cannot be streamed: {error}. Leave out stream=True."
            ) from error
        if (
            plan.with_samples(stream).settings.shuffle
            and (quality := mixing_within_shards(stream)) < POOR_MIX
        ):
            warnings.warn(
                f"The shards of {where.name} are sorted: neighbours hold only {quality:.0%} as many classes "
                "as after a true shuffle. Write them in shuffled order, or leave out stream=True.",
                stacklevel=5,
            )
        return plan.with_samples(stream)
    are_shards = where.format in FORMATS and FORMATS[where.format].stream
    if not (are_shards and where.is_remote and _is_much(plan, len(where.files) or 1)):
        return plan
    try:
        stream = _stream_for(plan)
        return plan.with_samples(stream) if _suits_by_itself(plan, stream) else plan
    except NeedsIndex as error:
        if rank_and_world_size()[0] == 0:
            print(f"benchlib: indexing {where.name}, which cannot be streamed: {error}", file=sys.stderr)
        return plan
