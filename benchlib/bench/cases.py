"""From the arguments of `run`, each a value or a list, to the cases that it measures."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import torch

from benchlib.base.errors import BenchlibError, check_choice, check_int, check_names, printable
from benchlib.data.datasets import OPAQUE
from benchlib.data.fingerprint import fingerprint_of
from benchlib.data.formats.location import Source, locate
from benchlib.data.formats.table import FORMATS, storage_option_names
from benchlib.data.remote.connect import connected
from benchlib.data.samples import Samples
from benchlib.loading.arguments import LOAD_ARGUMENTS
from benchlib.loading.backend import Backend
from benchlib.loading.plan import Plan
from benchlib.loading.planning import make_plan, option_names
from benchlib.loading.registry import BACKENDS, backend_names, choose_backend
from benchlib.results.records import BASELINE, DatasetRecord
from benchlib.transforms.recipe import Recipe

_NEVER_AXES = (
    "subset",
    "sampler",
    "batch_sampler",
    "classes",
    "palette",
    "columns",
    "shard",
)  # whose one value may be a list


@dataclass(frozen=True)
class Case:
    backend: str
    options: dict[str, Any]  # what `load` takes to give this loader
    plan: Plan | None  # None where the options are valid alone but not together
    conflict: str = ""
    dataset: DatasetRecord = field(default_factory=DatasetRecord)  # this and `scan_s` once it is `opened`
    scan_s: float = 0.0


class Columns(list[str]):
    """Names that make one value together."""


def as_list(name: str, value: Any) -> list[Any]:
    codec_with_level = name == "compression" and isinstance(value, tuple) and isinstance(value[-1], int)
    if not isinstance(value, list | tuple | range | np.ndarray) or codec_with_level or name in _NEVER_AXES:
        return [value]
    if not len(value):
        raise BenchlibError(f"{name} is an empty list. Give at least one value.")
    return value.tolist() if isinstance(value, np.ndarray) else list(value)


def chosen_backends(names: Any, format: str, options: Mapping[str, Any]) -> list[Backend]:
    chosen: list[Backend] = []
    for name in as_list("backend", names):
        check_choice("backend", name, ("usual", "all", *backend_names()))
        own = {option: value for option, value in options.items() if option not in LOAD_ARGUMENTS}
        if name in ("usual", "all"):
            chosen += [backend for backend in BACKENDS.values() if backend.is_usual or name == "all"]
        else:
            chosen.append(choose_backend(name, format, own))
    return list({backend.name: backend for backend in chosen}.values())


def backend_asked_alone(arguments: Mapping[str, Any]) -> str | None:
    """Returns a backend's name, if these arguments of `run` ask for just one."""
    source, options = connected(arguments["source"], arguments)
    format = locate(source, options.get("root")).format
    chosen = chosen_backends(arguments.get("backend", "auto"), format, {})
    return chosen[0].name if len(chosen) == 1 else None


def _combinations(backend: Backend, format: str, given: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    # A source that is already stored for speed is read as it is, unless the user asks otherwise.
    stored = format not in FORMATS or (FORMATS[format].suffixes and backend.reads(format))
    as_it_is = storage_option_names() if stored else []
    axes = {name: list(values) for name, values in backend.lineup.items() if name not in as_it_is}
    if "transform" in given and axes.get("encoding") == ["raw"]:  # which would be cropped before it
        del axes["encoding"]
    if "format" in given and "encoding" in axes:
        axes["encoding"] = list(filter(None, axes["encoding"]))
    axes |= {
        name: values
        for name, values in given.items()
        if name in LOAD_ARGUMENTS or name in backend.option_names
    }
    # Each backend has variants of its own, and those of another leave it as it is.
    if "variant" in given and (own := backend.options.choices().get("variant")):
        others = {v for other in BACKENDS.values() for v in other.options.choices().get("variant", ())} - {
            *own
        }
        axes["variant"] = [value for value in given["variant"] if value not in others] or [
            *backend.lineup.get("variant", ())
        ]
    axes = {name: values for name, values in axes.items() if values}
    for values in product(*axes.values()):
        options = dict(zip(axes, values, strict=True))
        unconverted = options.get("encoding", "raw") is None and None in backend.lineup.get("encoding", ())
        left_out = (*storage_option_names(), "format") if unconverted else ()
        yield {name: value for name, value in options.items() if name not in left_out}


def _without_idle(options: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what has no effect, so that one loader is not measured under two names."""
    idle = {name for format in FORMATS.values() for name in format.options.without_effect(options)}
    return {name: value for name, value in options.items() if name not in idle}


def _case(source: Source, backend: str, options: dict[str, Any]) -> Case:
    try:
        effective = _without_idle(options)
        for name in options.keys() - effective:
            make_plan(
                source, backend, {name: options[name], "root": options.get("root")}
            )  # idle here, but a typo is still a typo
        return Case(backend, effective, make_plan(source, backend, effective))
    except BenchlibError as error:
        return Case(backend, options, None, str(error))


def _alike(one: Case, other: Case) -> bool:
    options = [{k: v for k, v in case.options.items() if k not in _NEVER_AXES} for case in (one, other)]
    return (one.backend, options[0], one.plan) == (other.backend, options[1], other.plan)


def expand(source: Source, backend: Any, options: Mapping[str, Any], *, baseline: bool) -> list[Case]:
    """Raises for a bad name or value, before any work is done."""
    check_names("option", options, option_names())
    source, options = connected(source, options)
    given = {name: as_list(name, value) for name, value in options.items()}
    format = locate(source, given.get("root", [None])[0]).format
    # A list of y is several columns of one target. For HDF5 and beton, it says so by naming the kind.
    if isinstance(options.get("y"), list | tuple) and (
        format not in ("hdf5", "beton") or options.get("target")
    ):
        given["y"] = [Columns(options["y"])]
    if format == OPAQUE:
        raise BenchlibError(
            f"This {type(source).__name__} reads its own data, so there are no formats to compare. "
            "Give it to diagnose or recommend, or time its DataLoader with measure."
        )
    backends = chosen_backends(backend, format, options)
    for name in given:
        if name not in LOAD_ARGUMENTS and not any(name in chosen.option_names for chosen in backends):
            make_plan(
                source, backends[0].name, {name: given[name][0], "root": given.get("root", [None])[0]}
            )  # raises, saying who takes it

    wanted = [(chosen.name, combo) for chosen in backends for combo in _combinations(chosen, format, given)]
    for chosen in backends * ("all" in as_list("backend", backend) and "variant" not in given):
        if more := {name: [value] for name, value in chosen.in_full_lineup.items()}:
            more = more if not chosen.reads(format) else {"variant": more["variant"]}
            wanted += [(chosen.name, combo) for combo in _combinations(chosen, format, more | given)]
    if baseline:
        common = {name: values for name, values in given.items() if name in LOAD_ARGUMENTS}
        textbook = _combinations(BACKENDS[BASELINE[0]], format, common | {"variant": [BASELINE[1]]})
        wanted = [(BASELINE[0], combo) for combo in textbook] + wanted
    tried = [(combo, _case(source, name, combo)) for name, combo in wanted]

    # A value that works in no combination is a mistake. Otherwise a conflict only skips its own case.
    for name, values in given.items():
        for value in values:
            using = [case for combo, case in tried if name in combo and combo[name] is value]
            if name == "variant" and not using:
                make_plan(source, backends[0].name, {name: value, "root": given.get("root", [None])[0]})
            if using and all(case.plan is None for case in using):
                raise BenchlibError(using[0].conflict)
    cases: list[Case] = []
    for _, case in tried:
        if not any(_alike(case, other) for other in cases):
            cases.append(case)
    return cases


def _describe(name: str, samples: Samples) -> DatasetRecord:
    try:
        fingerprint = fingerprint_of(samples)
    except BenchlibError:  # each case will name the bad file
        fingerprint = None
    samples.close()
    return DatasetRecord(
        printable(name),
        fingerprint,
        len(samples.in_use()),
        len(samples.classes),
        samples.disk_bytes,
        samples.is_remote,
    )


def opened(cases: Iterable[Case], sample: int | None = None) -> list[Case]:
    """Scans each source once, and gives it to the plans. They load at most `sample` of its images."""
    most = math.inf if sample is None else check_int("sample", sample, 1)
    sources: dict[object, tuple[Samples, Samples, DatasetRecord, float]] = {}

    def with_source(case: Case, plan: Plan) -> Case:
        if (key := (plan.where, repr(plan.source_options))) not in sources:
            began, whole = time.perf_counter(), plan.source()
            scan_s = time.perf_counter() - began
            part = whole.sample(int(most)) if most < len(whole) else whole
            sources[key] = whole, part, _describe(plan.where.name, whole), scan_s
        whole, part, dataset, scan_s = sources[key]
        if plan.settings.selection.subset is not None or plan.settings.selection.sampler is not None:
            part = whole  # their indices count in that
        return replace(case, plan=plan.on_sample(whole, part), dataset=dataset, scan_s=scan_s)

    return [with_source(case, case.plan) if case.plan else case for case in cases]


def check_one_job(cases: Iterable[Case]) -> None:
    plans = [case.plan for case in cases if case.plan]
    if len({(p.where, p.settings.split, p.settings.batch_size, p.settings.recipe) for p in plans}) > 1:
        raise BenchlibError("This is for one training job. Give one root, split, batch size and recipe.")


def plain(value: Any) -> Any:
    """Returns an option's value as results store it."""
    if isinstance(value, Recipe):
        return value.to_json()
    if isinstance(value, Columns):
        return list(value)
    if isinstance(value, list | range | np.ndarray | torch.Tensor | set):
        return f"{len(value):,} values"
    if hasattr(value, "__iter__") and not isinstance(value, str | tuple):  # a sampler
        return type(value).__name__
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple):
        return ":".join(map(str, value))
    return (
        getattr(value, "__name__", type(value).__name__)
        if callable(value)
        else str(value).removeprefix("torch.")
    )
