"""Sorts the arguments of `load`: those that every backend takes, and those that come with a DataLoader."""

from collections.abc import Callable, Mapping
from typing import Any

from benchlib.base.errors import BenchlibError, check_bool
from benchlib.data.datasets import OPAQUE, image_folder_in
from benchlib.data.formats.location import Location
from benchlib.data.options import SOURCE_OPTIONS
from benchlib.loading.selection import BALANCING, Selection

# The options that every backend takes, and their defaults.
COMMON: dict[str, Any] = {
    "split": None,
    "root": None,
    "recipe": None,
    "image_size": None,
    "batch_size": 64,
    "workers": None,
    "shuffle": None,
    "seed": 0,
    "drop_last": False,
    "dtype": None,
    "device": None,
    "channels_last": None,
    "copy": True,
    **SOURCE_OPTIONS,
    "exif": None,
}
HOOKS = ("transform", "target_transform", "batch_transform")  # they hold the user's own code
_SELECTING = ("subset", "sampling", "sampler", "batch_sampler", "shard")
# Every backend takes these too, but a registered one that has an option of the same name keeps that.
SHARED = (
    *HOOKS,
    *_SELECTING,
    *BALANCING,
    "with_index",
    "group_by_aspect",
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "in_order",
    "disk_cache_gb",
)
_FOR_IMAGES = ("recipe", "image_size", "dtype", "channels_last", *SOURCE_OPTIONS)


def recollated(collate: Callable[[list[Any]], Any], images: Any, labels: Any) -> Any:
    """Gives a `collate_fn` the samples of a batch that is made already."""
    each = zip(*images, strict=True) if isinstance(images, list) else images
    return collate(list(zip(each, labels.tolist(), strict=True)))


def selection_of(shared: Mapping[str, Any]) -> Selection:
    balancing = {name: shared[name] for name in BALANCING if name in shared}
    return Selection(**{name: shared[name] for name in _SELECTING if name in shared}, balancing=balancing)


def check_hooks(shared: Mapping[str, Any]) -> None:
    for name in HOOKS:
        if name in shared and not callable(shared[name]):
            raise BenchlibError(f"{name}={shared[name]!r} is not valid. Give a function.")


def with_dataloader_names(common: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    """`common`, where `num_workers` has become `workers`."""
    for name in {"persistent_workers", "in_order"} & shared.keys():  # batches are in order either way
        check_bool(name, shared[name])
    if "num_workers" in shared and common["workers"] not in (None, shared["num_workers"]):
        raise BenchlibError("workers and num_workers mean the same. Leave out one of the two.")
    if "batch_sampler" in shared and (common["drop_last"] or common["batch_size"] != COMMON["batch_size"]):
        raise BenchlibError(
            "A batch_sampler makes the batches by itself. Leave out batch_size and drop_last."
        )
    if shared.keys() & {"sampler", "batch_sampler"} and common["shuffle"]:
        raise BenchlibError("A sampler decides the order by itself. Leave out shuffle.")
    return {**common, "workers": shared.get("num_workers", common["workers"])}


def with_datasets_own(
    where: Location, common: Mapping[str, Any], shared: Mapping[str, Any]
) -> dict[str, Any]:
    """`shared`, with the transforms of an ImageFolder where no others were given."""
    if where.format == OPAQUE:
        idle = [name for name in _FOR_IMAGES if common[name] != COMMON[name]]
        if idle := idle + [name for name in HOOKS[:2] if name in shared]:
            raise BenchlibError(
                f"{idle[0]}= has no effect on a {where.name} that runs as it is. Leave it out."
            )
    elif where.given_id:
        folder = image_folder_in(where.given)
        return {**{name: hook for name in HOOKS[:2] if (hook := getattr(folder, name)) is not None}, **shared}
    return dict(shared)
