"""From the arguments of `run`, each a value or a list, to the cases that it measures."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from benchlib.errors import BenchlibError, check_choice, check_int, check_names
from benchlib.formats.source import Source, locate
from benchlib.formats.table import FORMATS, storage_option_names
from benchlib.loading.backend import Backend
from benchlib.loading.plan import COMMON, Plan, make_plan, option_names
from benchlib.loading.registry import BACKENDS, backend_names, choose_backend
from benchlib.recipes.recipe import Recipe
from benchlib.results.records import BASELINE


@dataclass(frozen=True)
class Case:
    backend: str
    options: dict[str, Any]  # what `load` takes to give this loader
    plan: Plan | None  # None where the options are valid alone but not together
    conflict: str = ""


def as_list(name: str, value: Any) -> list[Any]:
    codec_with_level = name == "compression" and isinstance(value, tuple) and isinstance(value[-1], int)
    if not isinstance(value, list | tuple | range | np.ndarray) or codec_with_level:
        return [value]
    if not len(value):
        raise BenchlibError(f"{name} is an empty list. Give at least one value.")
    return value.tolist() if isinstance(value, np.ndarray) else list(value)


def chosen_backends(names: Any, format: str, options: Mapping[str, Any]) -> list[Backend]:
    chosen: list[Backend] = []
    for name in as_list("backend", names):
        check_choice("backend", name, ("all", *backend_names()))
        own = {option: value for option, value in options.items() if option not in COMMON}
        chosen += BACKENDS.values() if name == "all" else [choose_backend(name, format, own)]
    return list({backend.name: backend for backend in chosen}.values())


def backend_asked_alone(arguments: Mapping[str, Any]) -> str | None:
    """Its name, if these arguments of `run` ask for just one."""
    format = locate(arguments["source"], arguments.get("root")).format
    chosen = chosen_backends(arguments.get("backend", "auto"), format, {})
    return chosen[0].name if len(chosen) == 1 else None


def _combinations(backend: Backend, format: str, given: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    # A source that is already stored for speed is read as it is, unless the user asks otherwise.
    stored = format not in FORMATS or (FORMATS[format].suffixes and backend.reads(format))
    as_it_is = storage_option_names() if stored else []
    axes = {name: list(values) for name, values in backend.lineup.items() if name not in as_it_is}
    if "format" in given and "encoding" in axes:
        axes["encoding"] = list(filter(None, axes["encoding"]))
    axes |= {name: values for name, values in given.items() if name in COMMON or name in backend.option_names}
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


def expand(source: Source, backend: Any, options: Mapping[str, Any], *, baseline: bool) -> list[Case]:
    """Raises for a bad name or value, before any work is done."""
    check_names("option", options, option_names())
    given = {name: as_list(name, value) for name, value in options.items()}
    format = locate(source, given.get("root", [None])[0]).format
    backends = chosen_backends(backend, format, options)
    for name in given:
        if name not in COMMON and not any(name in chosen.option_names for chosen in backends):
            make_plan(
                source, backends[0].name, {name: given[name][0], "root": given.get("root", [None])[0]}
            )  # raises, saying who takes it

    wanted = [(chosen.name, combo) for chosen in backends for combo in _combinations(chosen, format, given)]
    if baseline:
        common = {name: values for name, values in given.items() if name in (*COMMON, "transform")}
        textbook = _combinations(BACKENDS[BASELINE[0]], format, common | {"variant": [BASELINE[1]]})
        wanted = [(BASELINE[0], combo) for combo in textbook] + wanted
    tried = [(combo, _case(source, name, combo)) for name, combo in wanted]

    # A value that works in no combination is a mistake. Otherwise a conflict only skips its own case.
    for name, values in given.items():
        for value in values:
            using = [case for combo, case in tried if name in combo and combo[name] is value]
            if using and all(case.plan is None for case in using):
                raise BenchlibError(using[0].conflict)
    cases: list[Case] = []
    for _, case in tried:
        if case not in cases:
            cases.append(case)
    return cases


def on_sample(cases: list[Case], count: int) -> tuple[list[Case], int]:
    """The cases on at most `count` images of their source, and how many it has."""
    plans = [case.plan for case in cases if case.plan]
    if (
        len(
            {
                (plan.where, plan.settings.split, plan.settings.batch_size, plan.settings.recipe)
                for plan in plans
            }
        )
        > 1
    ):
        raise BenchlibError("This is for one training job. Give one root, split, batch size and recipe.")
    whole = plans[0].source()
    if check_int("sample", count, 1) >= len(whole):
        return cases, len(whole)
    part = whole.sample(count)
    return [replace(case, plan=case.plan and case.plan.on_sample(whole, part)) for case in cases], len(whole)


def plain(value: Any) -> Any:
    """An option's value as results store it."""
    if isinstance(value, Recipe):
        return asdict(value)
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
