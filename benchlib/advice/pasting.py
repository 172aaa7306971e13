"""Code that runs when it is pasted: the user's objects appear under the names that they have there."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from benchlib.data.remote.address import holds_secrets
from benchlib.transforms.recipe import RECIPES, Recipe

_HOLDERS = ("dataset", "sampler", "batch_sampler", "collate_fn", "worker_init_fn", "generator", "transform")
_LONGEST_LIST = 20


def _callers_variables() -> dict[str, Any]:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "benchlib":
        frame = frame.f_back
    found = {**frame.f_globals, **frame.f_locals} if frame else {}
    # IPython's `_` and the like soon stand for something else.
    return {name: found[name] for name in sorted(found, key=lambda name: name.startswith("_"))}


def _literal(value: Any) -> str | None:
    if any(map(holds_secrets, value if isinstance(value, list | tuple) else [value])):
        return None
    if isinstance(value, os.PathLike | torch.device):
        return repr(str(value))
    if isinstance(value, Recipe):
        names = [name for name, recipe in RECIPES.items() if recipe == value]
        return repr(names[0]) if names else None
    if isinstance(value, list) and value and all(isinstance(part, str | os.PathLike) for part in value):
        return repr([*map(str, value)])
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool | int | float | str | range):
        return repr(value)
    if isinstance(value, torch.dtype):
        return repr(str(value).removeprefix("torch."))
    short = isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST
    return repr(value) if short and all(type(part) in (bool, int, float, str) for part in value) else None


class Paster:
    """Make it while the user's call is under way."""

    def __init__(self, *holders: Any) -> None:
        """Finds the names of the caller's variables.

        `holders` are the user's DataLoader and the like, whose attributes may have no other name.
        """
        self._names: dict[int, str] = {}
        variables = {name: value for name, value in _callers_variables().items() if name.isidentifier()}
        for name, value in variables.items():
            self._names.setdefault(id(value), name)
        for holder in holders:
            for attribute in _HOLDERS if id(holder) in self._names else ():
                if (part := getattr(holder, attribute, None)) is not None:
                    self._names.setdefault(id(part), f"{self._names[id(holder)]}.{attribute}")
        self._unnamed: dict[str, str] = {}

    def written(self, role: str, value: Any) -> str:
        if found := _literal(value) or self._names.get(id(value)):
            return found
        if isinstance(value, Recipe):
            return f"benchlib.Recipe(**{value.to_json()!r})"
        self._unnamed[f"my_{role}"] = getattr(value, "__name__", type(value).__name__)
        return f"my_{role}"

    def call(self, function: str, source: Any, arguments: Mapping[str, Any], **ready: str) -> str:
        """Returns the code that calls a function. `ready` are arguments that are code already."""
        parts = {name: self.written(name, value) for name, value in arguments.items()} | ready
        given = [self.written("dataset", source), *(f"{name}={code}" for name, code in parts.items())]
        notes = [f"# First set {name} to the {kind} that you gave." for name, kind in self._unnamed.items()]
        return "\n".join([*notes, f"loader = {function}({', '.join(given)})"])
