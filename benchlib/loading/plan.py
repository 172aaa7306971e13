"""From the arguments of `load` to a loader, in steps that a benchmark can check, send and time apart."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from benchlib.errors import BenchlibError, check_names
from benchlib.formats.beton import BETON
from benchlib.formats.conversions import Conversion, converted
from benchlib.formats.format import Format, SourceOptions
from benchlib.formats.source import Location, Source, locate, open_source
from benchlib.formats.storage import Storage
from benchlib.formats.table import FORMATS, storage_option_names
from benchlib.loading.backend import HOOKS, Backend, Options
from benchlib.loading.loader import Loader
from benchlib.loading.ranks import cores_per_rank
from benchlib.loading.registry import BACKENDS, choose_backend
from benchlib.loading.settings import Settings, resolve_device
from benchlib.recipes.recipe import resolve_recipe
from benchlib.sources.samples import Samples, Spread

# The options that every backend takes, and their defaults.
COMMON: dict[str, Any] = {
    "split": "train",
    "root": None,
    "recipe": None,
    "image_size": None,
    "batch_size": 64,
    "workers": None,
    "shuffle": None,
    "seed": 0,
    "drop_last": False,
    "dtype": "float32",
    "device": None,
    "channels_last": None,
    "copy": True,
    "exif": True,
    "on_error": "raise",
    "x": None,
    "y": None,
    "unlabelled": False,
}
# For the other options of a backend, None asks for the default.
_NONE_IS_A_VALUE = ("size", "chunk", "compression")


def option_names() -> list[str]:
    return list(dict.fromkeys([*COMMON, *(name for b in BACKENDS.values() for name in b.option_names)]))


@dataclass(frozen=True)
class Plan:
    where: Location
    backend: Backend
    format: Format  # what it converts to, if it does
    settings: Settings
    source_options: SourceOptions
    storage_options: Mapping[str, Any]
    backend_options: Mapping[str, Any]
    format_asked: bool = False
    stand_in: Samples | None = None  # the source, already opened, or something that is loaded in its place

    @property
    def options(self) -> Options:
        return self.backend.options.of(self.backend_options)

    def check_available(self) -> None:
        self.backend.check_available(self.settings.steps)
        resolve_device(self.settings.device)

    def source(self) -> Samples:
        if self.stand_in is not None:
            return self.stand_in
        return open_source(self.where, **asdict(self.source_options))

    def storage(self, source: Samples) -> Storage | None:
        """How the source is converted for the backend. None if it is read as it is."""
        readable = (
            source.format == self.format.name if self.format_asked else self.backend.reads(source.format)
        )
        if readable and not self.storage_options:
            return None
        recipe, given = self.settings.recipe, self.storage_options
        # A recipe that never enlarges a part of the image would leave more pixels unused.
        preferred: dict[str, Any] = {"size": recipe and max(256 if recipe.scale else 0, recipe.short_side)}
        # With its long side capped, evaluation would enlarge the copy again.
        if (
            getattr(self.format.options, "fit", None) == "long"
            and recipe
            and not (recipe.scale and "size" in given)
        ):
            preferred["fit"] = "short"
        return self.format.options.for_source(source, given, **preferred)

    def conversion(self, source: Samples) -> Conversion | None:
        storage = self.storage(source)
        return None if storage is None else converted(source, self.format, storage)

    def open(self) -> Loader:
        loader_class = self.backend.loader_class()
        self.check_available()  # before a conversion that may take hours
        source = self.source()
        conversion = self.conversion(source)
        if conversion is None and self.stand_in is not None and source.blocks():
            source = copy.deepcopy(source)  # a loader sets up how its blocks are cached
        loader = loader_class(conversion.samples if conversion else source, self.settings, self.options)
        loader.backend = self.backend.name
        return loader

    def on_sample(self, whole: Samples, sample: Samples) -> "Plan":
        """The plan for `whole.sample(...)`. A file that needs no converting is still read whole."""
        as_it_is = isinstance(sample, Spread) and self.storage(whole) is None
        return replace(self, stand_in=whole if as_it_is else sample)

    def with_settings(self, **changes: Any) -> "Plan":
        return replace(self, settings=replace(self.settings, **changes))

    def without_hooks(self) -> "Plan":
        kept = {k: v for k, v in self.backend_options.items() if k not in HOOKS}
        return replace(self, backend_options=kept)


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


def make_plan(source: Source, backend_name: str, options: Mapping[str, Any]) -> Plan:
    """Checks every argument without reading the data."""
    check_names("option", options, option_names())
    common = {name: options.get(name, default) for name, default in COMMON.items()}
    own = {k: v for k, v in options.items() if k not in COMMON and (v is not None or k in _NONE_IS_A_VALUE)}
    if own.get("size") == "auto":
        del own["size"]
    where = locate(source, common.pop("root"))
    backend = choose_backend(backend_name, where.format, own)
    _check_own_options(backend, own)
    storage_options = {name: own.pop(name) for name in storage_option_names() if name in own}
    follows_writer, format_asked = backend.options.of(own).follows_writer, "format" in own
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
        **{name: common.pop(name) for name in ("exif", "on_error", "x", "y", "unlabelled")},
        swmr=follows_writer,
        prefer_beton=needs_beton and not storage_options,
    )
    common["recipe"] = resolve_recipe(
        where.dataset if common["recipe"] is None else common["recipe"], common.pop("image_size")
    )
    common["shuffle"] = _shuffles(common["shuffle"], own.get("order"), common["split"])
    common["workers"] = cores_per_rank() if common["workers"] is None else common["workers"]
    settings = Settings(augment=common["split"] == "train", **common)
    return Plan(where, backend, format, settings, source_options, storage_options, own, format_asked)
