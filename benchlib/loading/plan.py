"""From the arguments of `load` to a loader, in steps that a benchmark can check, send and time apart."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from benchlib.base.errors import BenchlibError, Unavailable, check_names, check_positive
from benchlib.data.datasets import OPAQUE, image_folder_in, is_stream
from benchlib.data.formats.beton import BETON
from benchlib.data.formats.conversions import Conversion, converted
from benchlib.data.formats.files import FILES
from benchlib.data.formats.format import Format
from benchlib.data.formats.hdf5.format import HDF5
from benchlib.data.formats.location import Location, Source, locate, locate_dataset, runs_as_dataset
from benchlib.data.formats.source import open_source
from benchlib.data.formats.storage import ImageStorage, Storage
from benchlib.data.formats.table import FORMATS, storage_option_names
from benchlib.data.options import SOURCE_OPTIONS, SourceOptions
from benchlib.data.remote.connect import connected
from benchlib.data.remote.disk_cache import DiskCache
from benchlib.data.rows import Rows
from benchlib.data.samples import Part, Samples
from benchlib.loading import arguments
from benchlib.loading.annotated.settings import for_targets, is_paired_recipe
from benchlib.loading.arguments import COMMON, HOOKS, SHARED
from benchlib.loading.backend import Backend, Options
from benchlib.loading.band_settings import suited
from benchlib.loading.engine import Engine
from benchlib.loading.origin import Origin
from benchlib.loading.ranks import cores_per_rank
from benchlib.loading.registry import BACKENDS, choose_backend
from benchlib.loading.selection import Selection
from benchlib.loading.settings import Settings, resolve_device
from benchlib.transforms.recipe import Recipe, resolve_recipe
from benchlib.transforms.users_transform import take_apart

# For the other options of a backend, None asks for the default.
_NONE_IS_A_VALUE = ("size", "chunk", "compression")


def option_names() -> list[str]:
    return list(
        dict.fromkeys(
            [
                *COMMON,
                *SHARED,
                "storage_options",
                "multiprocessing_context",
                "generator",
                *(name for b in BACKENDS.values() for name in b.option_names),
            ]
        )
    )


def _keeping_the_edges(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the options for an HDF5 copy of photos. Raw rows have one shape, so only those are cropped."""
    asks_for_raw = given.keys() & {"size", "fit", "layout", "chunk", "compression"}
    if "encoding" not in given and not asks_for_raw:
        return {"encoding": "jpeg", "size": None, "quality": 100, **given}
    return {"fit": "short", **given} if given.get("encoding") == "jpeg" else given


@dataclass(frozen=True)
class Plan:
    where: Location
    backend: Backend
    format: Format  # what it converts to, if it does
    settings: Settings
    source_options: SourceOptions
    storage_options: Mapping[str, Any]
    backend_options: Mapping[str, Any]
    copied_for: Recipe | None  # what decides the size of a copy
    format_asked: bool = False
    recipe_given: bool = False
    disk_cache_gb: float | None = None
    shuffle_given: bool = False
    stand_in: Samples | None = None  # the source, already opened, or something that is loaded in its place
    # The recipe and the image_size that the user gave, until the source's kind of target is known.
    given_recipe: tuple[Any, Any] | None = None

    @property
    def options(self) -> Options:
        return self.backend.options.of(self.backend_options)

    def check_available(self) -> None:
        self.backend.check_available()
        self.backend.check_can_run(self.settings)
        if self.where.format == OPAQUE and not self.backend.reads(OPAQUE):
            raise Unavailable(f"{self.backend.name} cannot run a {self.where.name}. Use backend='native'.")
        if self.source_options.columns and self.backend.owns_order:
            raise Unavailable(f"{self.backend.name} cannot deliver columns. Use backend='native'.")
        resolve_device(self.settings.device)
        if (source := self.stand_in) is not None:
            storage = self.storage(source)
            if source.targets.follow_geometry and (storage or not self.backend.moves_annotations):
                what = "read a copy of" if self.backend.moves_annotations else "load"
                raise Unavailable(
                    f"{self.backend.name} cannot {what} images with masks or objects. Use backend='native', "
                    "with no options for a copy."
                )
            holds_bands = self.backend.takes_bands and (storage is None or storage.takes_bands)
            if not source.are_pictures and not holds_bands:
                copy_kind = f"{self.backend.name} on {'JPEG' if self.format is HDF5 else self.format.name}"
                raise source.no_pictures(copy_kind if self.backend.takes_bands else self.backend.name)
            is_cropped = isinstance(storage, ImageStorage) and storage.size and storage.fit == "crop"
            if is_cropped and self.settings.users and "fit" not in self.storage_options:
                raise Unavailable(
                    "A raw HDF5 copy would cut each image to its centre square before your transform sees "
                    "it. Give encoding='jpeg' to keep the whole image, or fit='crop' to accept that."
                )

    def on(self, source: Samples) -> "Plan":
        """For its source once that is open, or for something that is loaded in its place."""
        settings = self.settings
        if settings.split == "train" and source.split != "train":  # no split was given, and its name says one
            shuffle = settings.shuffle and self.shuffle_given
            settings = replace(settings, split=source.split, augment=bool(settings.users), shuffle=shuffle)
        copied_for = self.copied_for
        if self.given_recipe:
            settings = for_targets(settings, source, *self.given_recipe)
            if settings.gives_captions and not settings.users and settings.recipe and settings.recipe.crops:
                copied_for = settings.recipe
        settings = suited(settings, source, self.recipe_given)
        return replace(self, stand_in=source, settings=settings, copied_for=copied_for, given_recipe=None)

    def source(self) -> Samples:
        if self.stand_in is not None:
            return self.stand_in
        return open_source(self.where, **asdict(self.source_options))

    def storage(self, source: Samples) -> Storage | None:
        """How the source is converted for the backend. None if it is read as it is."""
        readable = (
            source.format == self.format.name if self.format_asked else self.backend.reads(source.format)
        )
        readable = readable and (self.backend.reads_urls or not source.is_remote)
        if source.targets.follow_geometry and not self.format_asked:  # its workers read any format
            readable = self.backend.moves_annotations
        if source.format == OPAQUE or (readable and not self.storage_options):
            return None
        recipe, given = self.copied_for, self.storage_options
        if self.backend.owns_order and self.settings.shuffle and "preshuffle" in self.format.options.names():
            given = {"preshuffle": True, **given}  # a buffer cannot mix shards that are sorted by class
        # A recipe that never enlarges a part of the image would leave more pixels unused.
        preferred: dict[str, Any] = {"size": recipe and max(256 if recipe.scale else 0, recipe.short_side)}
        # With its long side capped, evaluation would enlarge the copy again.
        if (
            getattr(self.format.options, "fit", None) == "long"
            and recipe
            and not (recipe.scale and "size" in given)
        ):
            preferred["fit"] = "short"
        if self.format is HDF5 and source.are_pictures and (source.are_originals or source.shapes_differ):
            given = _keeping_the_edges(given)
        return self.format.options.for_source(source, given, **preferred)

    def _copies_only_used(self, source: Samples) -> bool:
        return bool(source.skipped) or self.backend.owns_order

    def conversion(self, source: Samples) -> Conversion | None:
        """The splits that are carved from a file share one copy. Bad samples never get into it."""
        storage = self.storage(source)
        copied = source.in_use() if self._copies_only_used(source) else source
        return None if storage is None else converted(copied, self.format, storage)

    def rows(self, source: Samples) -> np.ndarray | None:
        """The source's index for each row of the copy, if there is one."""
        if (storage := self.storage(source)) is None:
            return None
        if source.used is None or not self._copies_only_used(source):
            return storage.rows(len(source))
        used = np.flatnonzero(source.used)
        return used[storage.rows(len(used))]

    def open(self) -> Engine:
        loader_class = self.backend.loader_class()
        self.check_available()
        plan = self.on(source := self.source())
        plan.check_available()  # before a conversion that may take hours
        conversion = plan.conversion(source)
        if conversion is None and self.stand_in is not None and isinstance(source, Rows):
            source = copy.deepcopy(source)  # a loader sets up how its rows are cached
        if self.disk_cache_gb and source.is_remote and not conversion:
            source.keep_on_disk(DiskCache(str(source.path), 1e9 * self.disk_cache_gb))
        loader = loader_class(conversion.samples if conversion else source, plan.settings, self.options)
        try:
            loader.attach(self.backend.name, Origin(source, plan.rows(source), self.where.given))
        except BenchlibError:
            loader.close()
            raise
        return loader

    def on_sample(self, whole: Samples, sample: Samples) -> "Plan":
        """The plan for `whole.sample(...)`. A file that needs no converting is still read whole."""
        return self.on(whole if isinstance(sample, Part) and self.storage(whole) is None else sample)

    def with_settings(self, **changes: Any) -> "Plan":
        return replace(self, settings=replace(self.settings, **changes))

    def without_own_code(self) -> "Plan":
        """Every sample once, with its stored label, through as much of the transform as steps can do."""
        own, recipe = self.settings.own_code, self.settings.recipe
        if own and self.settings.bands:
            recipe = None
        elif own and self.settings.shape:
            recipe = own.recipe(recipe)
        plain: dict[str, Any] = {"users": None, "target_transform": None, "batch_transform": None}
        plain |= {"gives_captions": False, "caption_transform": None, "group_by_aspect": False}
        plan = self.with_settings(
            **plain,
            recipe=recipe and replace(recipe, mixup=0, cutmix=0),
            selection=Selection(),
            with_index=False,
        )
        return replace(
            plan, backend_options={k: v for k, v in self.backend_options.items() if k not in HOOKS}
        )


def _check_own_options(backend: Backend, own: Iterable[str]) -> None:
    for name in own:
        if name not in backend.option_names:
            takers = ", ".join(other.name for other in BACKENDS.values() if name in other.option_names)
            hint = " The size of the images in a batch is image_size." if name == "size" else ""
            raise BenchlibError(f"{backend.name} has no option {name!r}. It is for: {takers}.{hint}")


def _shuffles(shuffle: bool | None, order: str | None, split: str) -> bool:
    if order is not None and shuffle is (order == "sequential"):
        raise BenchlibError(f"order={order!r} contradicts shuffle={shuffle}. Leave out one of the two.")
    if shuffle is not None:
        return shuffle
    return split == "train" if order is None else order != "sequential"


def _channels(where: Location, source_options: SourceOptions, storage_options: Mapping[str, Any]) -> int:
    if storage_options.get("channels") or where.format == FILES.name:
        return storage_options.get("channels") or 3
    samples = open_source(where, **asdict(source_options))
    samples.close()
    return samples.channels if samples.are_pictures else 3


def _with_transform(plan: Plan, transform: Any) -> Plan:
    """It takes the place of the recipe's steps, in every split."""
    given = plan.settings.recipe
    agrees = resolve_name(plan.backend.tries_steps_with) if plan.backend.tries_steps_with else None
    users = take_apart(transform, _channels(plan.where, plan.source_options, plan.storage_options), agrees)
    if users.known.form == "floats" and plan.settings.dtype == "uint8":
        raise BenchlibError("dtype='uint8' was asked for, but the transform gives torch.float32.")
    if users.known.form != "floats" and not users.rest and given and given.channels != users.known.channels:
        users = users.as_own_code()  # whose batches the recipe cannot normalise, as `Finisher` will say
    recipe = users.recipe(given)
    if not recipe.crops:  # a smaller copy would change what it does. Raw HDF5 has one shape, in any case
        copied_for = given if plan.backend.first_unsupported is None else None
    else:
        copied_for = max(recipe, given or recipe, key=lambda either: either.short_side)
    if users.known.form == "bytes" and not users.rest and not plan.settings.dtype_is_given:
        plan = plan.with_settings(dtype="uint8")
    plan = plan.with_settings(users=users, augment=True, recipe=given if users.rest else recipe)
    return replace(plan, copied_for=copied_for)


def make_plan(source: Source | Location, backend_name: str, options: Mapping[str, Any]) -> Plan:
    """Checks every argument without reading the data."""
    check_names("option", options, option_names())
    source, options = connected(source, options)
    common = {name: options.get(name, default) for name, default in COMMON.items()}
    if (generator := options.pop("generator", None)) is not None:  # nothing is drawn, since a run must repeat
        common["seed"] = generator.initial_seed()
    elif common["seed"] is None:
        common["seed"] = COMMON["seed"]
    own = {k: v for k, v in options.items() if k not in COMMON and (v is not None or k in _NONE_IS_A_VALUE)}
    if own.get("size") == "auto":
        del own["size"]
    root = common.pop("root")
    where = locate_dataset(source, root) if runs_as_dataset(source, options) else locate(source, root)
    if (context := own.pop("multiprocessing_context", None)) is not None:
        own["start_method"] = context if isinstance(context, str) else context.get_start_method()
    if is_unbatched := bool(where.given_id) and common["batch_size"] is None:
        where, common["batch_size"] = replace(where, format=OPAQUE, path=Path(type(where.given).__name__)), 1
    elif where.given_id and "collate_fn" in own:
        folder = image_folder_in(where.given)
        if (
            backend_name in ("auto", "pytorch")
            or folder is None
            or folder.target_transform
            or HOOKS & own.keys()
        ):
            where = replace(where, format=OPAQUE, path=Path(type(where.given).__name__))
        else:
            own["batch_transform"] = partial(arguments.recollated, own.pop("collate_fn"))
    backend = choose_backend(backend_name, where.format, {k: v for k, v in own.items() if k not in SHARED})
    shared = {name: own.pop(name) for name in SHARED if name in own and name not in backend.option_names}
    shared = arguments.with_datasets_own(where, common, shared)
    arguments.check_hooks(shared)
    common = arguments.with_dataloader_names(common, shared)
    common["exif"] = not where.given_id if common["exif"] is None else common["exif"]  # as torchvision has it
    _check_own_options(backend, own)
    storage_options = {name: own.pop(name) for name in storage_option_names() if name in own}
    follows_writer, format_asked = backend.options.of(own).follows_writer, "format" in own
    if where.format == OPAQUE and (idle := storage_options or own.keys() & {"format", "order", "buffer_mb"}):
        raise BenchlibError(f"A {where.name} reads its own data. Leave out {min(idle)}.")
    if where.format != OPAQUE and "collate_fn" in own and backend.reads(OPAQUE):
        raise BenchlibError(
            "collate_fn is for a Dataset of your own. For another source, use batch_transform."
        )
    format = FORMATS[own.get("format") or backend.format_for(where.format, storage_options)]
    check_names(f"{format.name} option", storage_options, format.options.names())
    format.options(**storage_options)
    if follows_writer and (storage_options or not backend.reads(where.format)):
        raise BenchlibError(
            "mode='swmr' follows an HDF5 file as it is written, but this would read a converted copy. "
            "Give that file as the source, with no conversion options."
        )
    needs_beton = format is BETON and (format_asked or not backend.reads(where.format))
    source_options = SourceOptions(
        common["split"],
        **{name: common.pop(name) for name in SOURCE_OPTIONS},
        swmr=follows_writer,
        prefer_beton=needs_beton and not storage_options,
        is_chosen=bool(shared.keys() & {"subset", "sampler", "batch_sampler"}),
        is_frame=where.is_frame,
    )
    shuffle_given = common["shuffle"] is not None or "order" in own or "sampling" in shared
    only_evaluates = bool(where.given_id) and (common["shuffle"], common["split"], common["drop_last"]) == (
        False,
        None,
        False,
    )
    dtype_is_given = common["dtype"] is not None
    common["split"], common["dtype"] = common["split"] or "train", common["dtype"] or "float32"
    recipe_given = common["recipe"] is not None or common["image_size"] is not None
    given_recipe = recipe, image_size = common["recipe"], common.pop("image_size")
    if not is_paired_recipe(recipe):
        recipe = resolve_recipe(where.dataset if recipe is None else recipe, image_size)
    common["recipe"] = None if is_paired_recipe(recipe) else recipe
    common["shuffle"] = _shuffles(common["shuffle"], own.get("order"), common["split"])
    if common["workers"] is None:  # each worker of a stream gives all of it, unless the stream sees to that
        common["workers"] = 1 if where.given_id and is_stream(where.given) else cores_per_rank()
    kept = {
        name: shared[name]
        for name in (*HOOKS[1:], "with_index", "pin_memory", "group_by_aspect")
        if name in shared
    }
    settings = Settings(
        augment=common["split"] == "train",
        selection=arguments.selection_of(shared),
        dtype_is_given=dtype_is_given,
        only_evaluates=only_evaluates,
        is_unbatched=is_unbatched,
        given_exif=options.get("exif"),
        **common,
        **kept,
    )
    if settings.selection.sampling != "shuffle" and not settings.shuffle:
        raise BenchlibError(
            f"sampling={settings.selection.sampling!r} needs shuffle=True. Leave out one of the two."
        )
    copied_for = settings.recipe if settings.recipe and settings.recipe.crops else None
    if (cache_gb := shared.get("disk_cache_gb")) is not None and not where.is_remote:
        raise BenchlibError("disk_cache_gb is for a URL, and the source is none. Leave it out.")
    plan = Plan(
        where,
        backend,
        format,
        settings,
        source_options,
        storage_options,
        own,
        copied_for,
        format_asked,
        recipe_given,
        None if cache_gb is None else check_positive("disk_cache_gb", cache_gb),
        shuffle_given,
        given_recipe=given_recipe,
    )
    return _with_transform(plan, shared["transform"]) if "transform" in shared else plan
