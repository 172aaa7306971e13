"""Makes a `Plan` of the arguments of `load`, and checks them without reading the data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from benchlib.base.errors import BenchlibError, check_names
from benchlib.data.datasets import OPAQUE, image_folder_in, is_stream
from benchlib.data.formats.beton import BETON
from benchlib.data.formats.files import FILES
from benchlib.data.formats.location import Location, Source, locate, locate_dataset, runs_as_dataset
from benchlib.data.formats.source import read_source
from benchlib.data.formats.table import FORMATS, storage_option_names
from benchlib.data.options import SOURCE_ARGUMENTS, SourceOptions
from benchlib.data.remote.connect import connected
from benchlib.loading.annotated.settings import is_paired_recipe
from benchlib.loading.arguments import HOOKS, LOAD_ARGUMENTS, LoadArguments
from benchlib.loading.backend import Backend
from benchlib.loading.plan import Plan
from benchlib.loading.ranks import cores_per_rank
from benchlib.loading.registry import BACKENDS, choose_backend
from benchlib.loading.settings import Settings
from benchlib.transforms.recipe import resolve_recipe
from benchlib.transforms.users_transform import take_apart

# For the other options of a backend, None asks for the default.
_NONE_IS_A_VALUE = ("size", "chunk", "compression")
_ONLY_FOR_IMAGES = (
    *("recipe", "image_size", "dtype", "channels_last"),
    *(name for name in SOURCE_ARGUMENTS if name != "split"),
    *("transform", "target_transform"),
)


def option_names() -> list[str]:
    """Returns the name of every keyword of `load`, for any backend."""
    of_backends = (name for backend in BACKENDS.values() for name in backend.option_names)
    return list(dict.fromkeys([*LOAD_ARGUMENTS, "multiprocessing_context", *of_backends]))


def _parsed(options: Mapping[str, Any], backend: Backend | None) -> tuple[LoadArguments, dict[str, Any]]:
    """Returns the arguments for every backend, and a backend's own. One that has a name of both keeps it."""
    own_names = backend.option_names if backend else ()
    check_names("option", options, list(dict.fromkeys([*option_names(), *own_names])))
    shared = {name: options[name] for name in LOAD_ARGUMENTS if name in options and name not in own_names}
    own = {
        name: value
        for name, value in options.items()
        if name not in shared and (value is not None or name in _NONE_IS_A_VALUE)
    }
    if own.get("size") == "auto":
        del own["size"]
    if (context := own.pop("multiprocessing_context", None)) is not None:
        own["start_method"] = context if isinstance(context, str) else context.get_start_method()
    return LoadArguments(**shared), own


def _recollated(collate: Callable[[list[Any]], Any], images: Any, labels: Any) -> Any:
    """Gives a `collate_fn` the samples of a batch that is made already."""
    each = zip(*images, strict=True) if isinstance(images, list) else images
    return collate(list(zip(each, labels.tolist(), strict=True)))


def _for_dataset(
    where: Location, arguments: LoadArguments, own: dict[str, Any], backend: str
) -> tuple[Location, LoadArguments]:
    """Decides whether a Dataset runs as it is. An ImageFolder that need not is read with its transforms."""
    folder = image_folder_in(where.given)
    runs_as_it_is = folder is None or arguments.batch_size is None
    if "collate_fn" in own and not runs_as_it_is:
        runs_as_it_is = backend in ("auto", "pytorch") or bool(
            folder.target_transform or arguments.given(HOOKS)
        )
    if runs_as_it_is:
        where = replace(where, format=OPAQUE, path=Path(type(where.given).__name__))
        if idle := list(arguments.given(_ONLY_FOR_IMAGES)):
            raise BenchlibError(
                f"{idle[0]}= has no effect on a {where.name} that runs as it is. Leave it out."
            )
        return where, arguments
    hooks = {"transform": folder.transform, "target_transform": folder.target_transform}
    if "collate_fn" in own:
        hooks["batch_transform"] = partial(_recollated, own.pop("collate_fn"))
    return where, replace(arguments, **hooks | arguments.given(HOOKS))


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


def _settings(where: Location, arguments: LoadArguments, order: str | None) -> Settings:
    split, seed, workers = arguments.split or "train", arguments.seed, arguments.workers
    if arguments.generator is not None:  # nothing is drawn, since a run must repeat
        seed = arguments.generator.initial_seed()
    if workers is None:  # each worker of a stream gives all of it, unless the stream sees to that
        workers = 1 if where.given_id and is_stream(where.given) else cores_per_rank()
    recipe = None
    if not is_paired_recipe(arguments.recipe):
        recipe = resolve_recipe(
            where.dataset if arguments.recipe is None else arguments.recipe, arguments.image_size
        )
    is_unbatched = bool(where.given_id) and arguments.batch_size is None
    is_in_order = arguments.shuffle is False and arguments.split is None and not arguments.drop_last
    settings = Settings(
        split=split,
        recipe=recipe,
        augment=split == "train",
        batch_size=1 if is_unbatched else arguments.batch_size,  # type: ignore[arg-type]
        workers=workers,
        shuffle=_shuffles(arguments.shuffle, order, split),
        seed=0 if seed is None else seed,
        drop_last=arguments.drop_last,
        dtype=str(arguments.dtype or "float32"),
        device=arguments.device,  # type: ignore[arg-type]
        channels_last=arguments.channels_last,
        copy=arguments.copy,
        selection=arguments.selection,
        dtype_is_given=arguments.dtype is not None,
        only_evaluates=bool(where.given_id) and is_in_order,
        is_unbatched=is_unbatched,
        given_exif=arguments.exif,
        **arguments.given(
            ("target_transform", "batch_transform", "with_index", "pin_memory", "group_by_aspect")
        ),
    )
    if settings.selection.sampling != "shuffle" and not settings.shuffle:
        raise BenchlibError(
            f"sampling={settings.selection.sampling!r} needs shuffle=True. Leave out one of the two."
        )
    return settings


def _channels(where: Location, source_options: SourceOptions, storage_options: Mapping[str, Any]) -> int:
    if storage_options.get("channels") or where.format == FILES.name:
        return storage_options.get("channels") or 3
    samples = read_source(where, source_options)
    samples.close()
    return samples.channels if samples.are_pictures else 3


def _with_transform(plan: Plan, transform: Any) -> Plan:
    """Returns the plan with the user's transform in place of the recipe's steps, in every split."""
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


def make_plan(source: Source | Location | Any, backend: str | Backend, options: Mapping[str, Any]) -> Plan:
    """Returns the plan for `load(source, backend=backend, **options)`."""
    name = backend if isinstance(backend, str) else getattr(backend, "name", repr(backend))
    named = backend if isinstance(backend, Backend) else BACKENDS.get(name)
    source, options = connected(source, options)
    arguments, own = _parsed(options, named)
    where = (locate_dataset if runs_as_dataset(source, options) else locate)(source, arguments.root)
    if where.given_id:
        where, arguments = _for_dataset(where, arguments, own, name)
    backend = named or choose_backend(name, where.format, own)
    _check_own_options(backend, own)
    storage_options = {option: own.pop(option) for option in storage_option_names() if option in own}
    follows_writer, format_asked = backend.options.of(own).follows_writer, "format" in own
    if where.format == OPAQUE and (idle := storage_options or own.keys() & {"format", "order", "buffer_mb"}):
        raise BenchlibError(f"A {where.name} reads its own data. Leave out {min(idle)}.")
    if where.format != OPAQUE and "collate_fn" in own and backend.reads(OPAQUE):
        raise BenchlibError(
            "collate_fn is for a Dataset of your own. For another source, use batch_transform."
        )
    if arguments.disk_cache_gb is not None and not where.is_remote:
        raise BenchlibError("disk_cache_gb is for a URL, and the source is none. Leave it out.")
    format = FORMATS[own.get("format") or backend.format_for(where.format, storage_options)]
    check_names(f"{format.name} option", storage_options, format.options.names())
    format.options(**storage_options)
    if follows_writer and (storage_options or not backend.reads(where.format)):
        raise BenchlibError(
            "mode='swmr' follows an HDF5 file as it is written, but this would read a converted copy. "
            "Give that file as the source, with no conversion options."
        )
    source_options = arguments.for_reader(
        exif=not where.given_id if arguments.exif is None else arguments.exif,  # as torchvision has it
        swmr=follows_writer,
        prefer_beton=format is BETON
        and (format_asked or not backend.reads(where.format))
        and not storage_options,
        is_chosen=arguments.has_own_sampler or arguments.subset is not None,
        is_frame=where.is_frame,
    )
    settings = _settings(where, arguments, own.get("order"))
    plan = Plan(
        where,
        backend,
        format,
        settings,
        source_options,
        storage_options,
        own,
        copied_for=settings.recipe if settings.recipe and settings.recipe.crops else None,
        format_asked=format_asked,
        recipe_given=arguments.recipe is not None or arguments.image_size is not None,
        disk_cache_gb=arguments.disk_cache_gb,
        shuffle_given=arguments.shuffle is not None or "order" in own or arguments.sampling is not None,
        given_recipe=(arguments.recipe, arguments.image_size),
    )
    return plan if arguments.transform is None else _with_transform(plan, arguments.transform)
