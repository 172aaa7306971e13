"""The parts of a transform that can only be called: their names, and how to tell two of them apart."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_DEPTH = 12


@dataclass(frozen=True)
class OnPictures:
    """An albumentations pipeline or step, as a function of a PIL image."""

    pipeline: Any

    def call_with(self, run: Callable[[dict[str, Any]], Any], picture: Any) -> Any:
        """Returns the image that `run` makes of the pipeline's keywords."""
        image = run({"image": np.array(picture)})["image"]
        return np.atleast_3d(image) if isinstance(image, np.ndarray) else image

    def __call__(self, picture: Any) -> Any:
        return self.call_with(lambda data: self.pipeline(**data), picture)


def callable_on_pictures(part: Any) -> Any:
    theirs = any(kind.__module__.startswith("albumentations.") for kind in type(part).__mro__)
    return OnPictures(part) if theirs else part


def name_of(part: Any) -> str:
    if isinstance(part, OnPictures) or callable_on_pictures(part) is not part:
        return f"albumentations' {type(getattr(part, 'pipeline', part)).__name__}"
    return getattr(part, "__name__", type(part).__name__)


def _contents(value: Any, depth: int) -> Any:
    def each(*parts: Any) -> list[Any]:
        return [_contents(part, depth - 1) for part in parts] if depth else []

    if isinstance(value, FunctionType):
        used = [value.__globals__.get(name) for name in value.__code__.co_names]
        constants = [found for found in used if isinstance(found, int | float | str | tuple)]
        held = [cell.cell_contents for cell in value.__closure__ or ()]
        return each(value.__code__, value.__defaults__, constants, held)
    if isinstance(value, CodeType):
        return each(value.co_code, value.co_names, value.co_consts)
    if isinstance(value, partial):
        return each(value.func, value.args, value.keywords)
    if isinstance(value, MethodType):
        return each(value.__func__, value.__self__)
    if isinstance(value, Mapping):
        return each(*value.items())
    if isinstance(value, list | tuple):
        return each(*value)
    if isinstance(value, ModuleType | type):
        return value.__name__
    # An object's text says more than its attributes, which may hold its random state, unless it is silent.
    text = re.sub(r" at 0x\w+", "", repr(value))
    says_enough = re.search(r"\w=", text) or not getattr(value, "__dict__", None) or not callable(value)
    parts = getattr(value, "transforms", None)
    return [text, each(parts)] if says_enough else [text, each(vars(value))]


def fingerprint(parts: list[Any]) -> str:
    return hashlib.sha256(ascii(_contents(parts, _DEPTH)).encode()).hexdigest()[:12]
