"""A public function's arguments: their dataclasses, their defaults, and the `Args:` in their docstrings."""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Protocol, TypeVar, cast, overload

from benchlib.base.errors import check_names

Own = ParamSpec("Own")
Other = ParamSpec("Other")
Result = TypeVar("Result", covariant=True)
Arguments = TypeVar("Arguments")

_ENTRY = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)


def explanations(function: Callable[..., Any]) -> dict[str, str]:
    """Returns what a docstring says of each argument. For a class, those of its bases count too."""
    owners = reversed(function.__mro__) if isinstance(function, type) else [function]
    docs = [inspect.cleandoc(o.__doc__ or "") for o in owners if o.__module__.startswith("benchlib")]
    return {name: " ".join(text.split()) for doc in docs for name, text in _ENTRY.findall(doc)}


def defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """Returns the default of each argument that has one."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def keywords(function: Callable[..., Any]) -> list[str]:
    """Returns the names of the arguments that can only be given by keyword."""
    return [p.name for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY]


def parsed(
    kind: Callable[..., Arguments], options: Mapping[str, Any], function: Callable[..., Any] | None = None
) -> Arguments:
    """Returns a call's `**options` as that dataclass. A typo gets a hint from the `function`'s keywords."""
    check_names("option", options, keywords(function or kind))
    return kind(**options)


def show_options_of(other: Callable[..., Any], function: Callable[..., Any]) -> None:
    """Adds `other`'s keywords to the signature and the docstring of a function that passes them on."""
    signature = inspect.signature(function)
    *own, options = signature.parameters.values()
    parameters = inspect.signature(other).parameters.values()
    more = [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in signature.parameters]
    lacking = {field.name for field in getattr(other, "__dataclass_fields__", {}).values() if not field.init}
    lines = [
        textwrap.fill(f"{name}: {text}", 106, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, text in explanations(other).items()
        if name not in explanations(function) and name not in lacking
    ]
    function.__signature__ = signature.replace(parameters=[*own, *more, options])  # type: ignore[attr-defined]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", *lines])


class WithOptions(Protocol[Own, Other, Result]):
    """Editors that do not run the code offer the arguments of both signatures."""

    __name__: str

    @overload
    def __call__(self, source: Any, /, *arguments: Other.args, **options: Other.kwargs) -> Result: ...
    @overload
    def __call__(self, *arguments: Own.args, **options: Own.kwargs) -> Result: ...


def takes_options_of(
    other: Callable[Other, Any],
) -> Callable[[Callable[Own, Result]], WithOptions[Own, Other, Result]]:
    """Decorates a function whose `**options` are `other`'s keywords, so that `help` and editors show them."""

    def complete(function: Callable[Own, Result]) -> WithOptions[Own, Other, Result]:
        show_options_of(other, function)
        return cast("WithOptions[Own, Other, Result]", function)

    return complete
