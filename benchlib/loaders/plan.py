"""From the arguments of `load` to a loader, in steps that a benchmark can check, send and time apart."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchlib.data.recipe import resolve_recipe
from benchlib.data.samples import Samples
from benchlib.errors import BenchlibError, check_bool, check_choice, check_names, check_positive
from benchlib.formats.cache import Conversion, converted
from benchlib.formats.source import Source, locate, open_source
from benchlib.formats.storage import STORAGE_OPTIONS, Storage, storage_for
from benchlib.loaders.base import Loader
from benchlib.loaders.settings import Settings, resolve_device
from benchlib.loaders.table import BACKENDS, Backend, choose_backend
from benchlib.system import usable_cores

# The options that every backend takes, and their defaults.
COMMON: dict[str, Any] = {
    "split": "train",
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
}
# For the other options of a backend, None asks for the default.
_NONE_IS_A_VALUE = ("size", "chunk", "compression")


def option_names() -> list[str]:
    return list(dict.fromkeys([*COMMON, *(name for b in BACKENDS.values() for name in b.option_names)]))


@dataclass(frozen=True)
class Plan:
    path: Path
    backend: Backend
    settings: Settings
    source_options: Mapping[str, Any]
    storage_options: Mapping[str, Any]
    backend_options: Mapping[str, Any]

    def check_available(self) -> None:
        self.backend.check_available()
        resolve_device(self.settings.device)

    def source(self) -> Samples:
        return open_source(self.path, self.settings.split, **self.source_options)

    def storage(self, source: Samples) -> Storage | None:
        """How the source is converted for the backend. None if it is read as it is."""
        if source.format == self.backend.format and not self.storage_options:
            return None
        recipe = self.settings.recipe
        size = None if recipe is None else max(256, recipe.short_side)
        return storage_for(self.backend.format, source, self.storage_options, size)

    def conversion(self, source: Samples) -> Conversion | None:
        storage = self.storage(source)
        return None if storage is None else converted(source, self.backend.format, storage)

    def open(self) -> Loader:
        loader_class = self.backend.loader_class()
        self.check_available()  # before a conversion that may take hours
        source = self.source()
        conversion = self.conversion(source)
        loader = loader_class(
            conversion.samples if conversion else source, self.settings, **self.backend_options
        )
        loader.backend = self.backend.name
        return loader

    def with_settings(self, **changes: Any) -> "Plan":
        return replace(self, settings=replace(self.settings, **changes))

    def without_hooks(self) -> "Plan":
        kept = {k: v for k, v in self.backend_options.items() if k not in ("transform", "target_transform")}
        return replace(self, backend_options=kept)


def _check_own_options(backend: Backend, own: Mapping[str, Any]) -> None:
    for name, value in own.items():
        if name not in backend.option_names:
            takers = ", ".join(other.name for other in BACKENDS.values() if name in other.option_names)
            hint = " The size of the images in a batch is image_size." if name == "size" else ""
            raise BenchlibError(f"{backend.name} has no option {name!r}. It is for: {takers}.{hint}")
        if choices := backend.options.get(name):
            check_choice(name, value, choices)
        elif name == "buffer_mb":
            check_positive(name, value)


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
    path, format = locate(source)
    backend = choose_backend(backend_name, format, own)
    _check_own_options(backend, own)
    storage_options = {name: value for name, value in own.items() if name in STORAGE_OPTIONS[backend.format]}
    Storage(**storage_options)

    check_bool("exif", common["exif"])
    check_choice("on_error", common["on_error"], ("raise", "skip"))
    source_options = {name: common.pop(name) for name in ("exif", "on_error", "x", "y")}
    if own.get("mode") == "swmr":
        if format != "hdf5" or storage_options:
            raise BenchlibError(
                "mode='swmr' follows an HDF5 file as it is written, but this would read a converted copy. "
                "Give that file as the source, with no conversion options."
            )
        source_options["swmr"] = True
    common["recipe"] = resolve_recipe(common["recipe"], common.pop("image_size"))
    common["shuffle"] = _shuffles(common["shuffle"], own.get("order"), common["split"])
    common["workers"] = usable_cores() if common["workers"] is None else common["workers"]
    settings = Settings(augment=common["split"] == "train", **common)
    backend_options = {name: value for name, value in own.items() if name not in storage_options}
    return Plan(path, backend, settings, source_options, storage_options, backend_options)
