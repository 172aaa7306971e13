"""A loader that is not open yet, in steps that a benchmark can check, send and time apart."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from benchlib.base.errors import BenchlibError, Unavailable
from benchlib.data.datasets import OPAQUE
from benchlib.data.formats.conversions import Conversion, converted
from benchlib.data.formats.format import Format
from benchlib.data.formats.hdf5.format import HDF5
from benchlib.data.formats.location import Location
from benchlib.data.formats.shard_stream import ShardStream
from benchlib.data.formats.source import read_source
from benchlib.data.formats.storage import ImageStorage, Storage
from benchlib.data.not_pictures import no_pictures
from benchlib.data.options import SourceOptions
from benchlib.data.remote.disk_cache import DiskCache
from benchlib.data.rows import Rows
from benchlib.data.samples import Part, Samples
from benchlib.loading.annotated.settings import for_targets
from benchlib.loading.arguments import HOOKS
from benchlib.loading.backend import Backend
from benchlib.loading.band_settings import suited
from benchlib.loading.engine import Engine
from benchlib.loading.options import Options
from benchlib.loading.origin import Origin
from benchlib.loading.selection import Selection
from benchlib.loading.settings import Settings, resolve_device
from benchlib.loading.setup import Setup
from benchlib.transforms.recipe import Recipe


def _keeping_the_edges(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the options for an HDF5 copy of photos. Raw rows have one shape, so only those are cropped."""
    asks_for_raw = given.keys() & {"size", "fit", "layout", "chunk", "compression"}
    if "encoding" not in given and not asks_for_raw:
        return {"encoding": "jpeg", "size": None, "quality": 100, **given}
    return {"fit": "short", **given} if given.get("encoding") == "jpeg" else given


@dataclass(frozen=True)
class Plan:
    """Says which backend reads which source, with which settings, and whether through a copy."""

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
        if self.options.streams and not isinstance(self.stand_in, ShardStream):
            raise Unavailable("stream=True is only for load, since all else needs an index. Leave it out.")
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
                raise no_pictures(source, copy_kind if self.backend.takes_bands else self.backend.name)
            is_cropped = isinstance(storage, ImageStorage) and storage.size and storage.fit == "crop"
            if is_cropped and self.settings.users and "fit" not in self.storage_options:
                raise Unavailable(
                    "A raw HDF5 copy would cut each image to its centre square before your transform sees "
                    "it. Give encoding='jpeg' to keep the whole image, or fit='crop' to accept that."
                )

    def with_samples(self, source: Samples) -> "Plan":
        """Returns this plan bound to samples that are already open."""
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
        return read_source(self.where, self.source_options)

    def storage(self, source: Samples) -> Storage | None:
        """Returns how the source is converted for the backend, or None if it is read as it is."""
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
        """Returns the copy that the backend reads, if any. Splits that are carved from a file share one."""
        storage = self.storage(source)
        copied = source.in_use() if self._copies_only_used(source) else source
        return None if storage is None else converted(copied, self.format, storage)

    def rows(self, source: Samples) -> np.ndarray | None:
        """Returns the source's index for each row of the copy, if there is one."""
        if (storage := self.storage(source)) is None:
            return None
        if source.used is None or not self._copies_only_used(source):
            return storage.rows(len(source))
        used = np.flatnonzero(source.used)
        return used[storage.rows(len(used))]

    def open(self) -> Engine:
        loader_class = self.backend.loader_class()
        self.check_available()
        plan = self.with_samples(source := self.source())
        plan.check_available()  # before a conversion that may take hours
        conversion = plan.conversion(source)
        if conversion is None and self.stand_in is not None and isinstance(source, Rows):
            source = copy.deepcopy(source)  # a loader sets up how its rows are cached
        if self.disk_cache_gb and source.is_remote and not conversion:
            source.keep_on_disk(DiskCache(str(source.path), 1e9 * self.disk_cache_gb))
        origin = Origin(source, plan.rows(source), self.where.given)
        setup = Setup(self.backend.name, conversion.samples if conversion else source, plan.settings, origin)
        try:
            return loader_class(setup, self.options)
        except BenchlibError:
            setup.samples.close()
            source.close()
            raise

    def on_sample(self, whole: Samples, sample: Samples) -> "Plan":
        """Returns the plan for `whole.sample(...)`. A file that needs no converting is still read whole."""
        return self.with_samples(
            whole if isinstance(sample, Part) and self.storage(whole) is None else sample
        )

    def with_settings(self, **changes: Any) -> "Plan":
        return replace(self, settings=replace(self.settings, **changes))

    def without_own_code(self) -> "Plan":
        """Returns a plan for every sample once, with its stored label, through the compiled steps alone."""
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
