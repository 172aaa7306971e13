"""Seeds the albumentations pipelines that a user's code holds.

Each has generators of its own, which every worker would inherit in the same state.
"""

import os
import random
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_DEEPEST = 10
_MOST_ITEMS = 100  # that are looked at in a list, which may have one for each sample
_INSTALLED = ("site-packages", "dist-packages", os.path.dirname(os.__file__))


def is_users(module_name: str | None) -> bool:
    """Returns True for a module that is neither installed nor part of Python."""
    if module_name in sys.builtin_module_names:
        return False
    file = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    return not any(folder in file for folder in _INSTALLED)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else ()


def _held_by_function(function: FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it is still empty
            continue
    names = set(_names_in(function.__code__))
    for value in [function.__globals__[name] for name in sorted(names & function.__globals__.keys())]:
        if isinstance(value, ModuleType):
            yield from (vars(value).get(name) for name in sorted(names) if is_users(value.__name__))
        elif is_users(function.__module__) or not isinstance(value, FunctionType | type):
            yield value


def _held_by(value: Any) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        yield from _held_by_function(value)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, dict | list | tuple):
        yield from islice(value.values() if isinstance(value, Mapping) else value, _MOST_ITEMS)
    elif isinstance(value, type):
        for kind in value.__mro__:
            yield from vars(kind).values() if is_users(kind.__module__) else ()
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif not isinstance(value, ModuleType):
        yield from [*getattr(value, "__dict__", {}).values(), type(value)]


def _pipelines_within(roots: tuple[Any, ...]) -> list[Any]:
    found, seen, level = [], set[int](), list(roots)
    for _ in range(_DEEPEST):
        level = [value for value in {id(value): value for value in level}.values() if id(value) not in seen]
        seen.update(map(id, level))
        found += [value for value in level if hasattr(type(value), "set_random_state")]
        level = [part for value in level for part in _held_by(value)]
    return found


class PipelineGenerators:
    """One pair of generators for all pipelines that can be reached from the `roots`, and all their steps."""

    def __init__(self, *roots: Any) -> None:
        self._pipelines = []
        if "albumentations" in sys.modules:
            self._pipelines = [
                pipeline
                for pipeline in _pipelines_within(roots)
                if any(kind.__module__.startswith("albumentations.") for kind in type(pipeline).__mro__)
            ]
        self._of_numpy, self._of_python = np.random.default_rng(), random.Random()

    def seed(self, seed: int) -> None:
        if not self._pipelines:
            return
        self._of_python.seed(seed + (1 << 32))  # not the stream that `random` itself has
        state = {"state": self._of_python.getrandbits(128), "inc": self._of_python.getrandbits(128) | 1}
        self._of_numpy.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": state,
            "has_uint32": 0,
            "uinteger": 0,
        }
        for pipeline in self._pipelines:
            if getattr(pipeline, "py_random", None) is not self._of_python:
                pipeline.set_random_state(self._of_numpy, self._of_python)
