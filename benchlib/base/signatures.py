"""A public function's arguments, from its signature and the `Args:` in its docstring."""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast, overload

Own = ParamSpec("Own")
Other = ParamSpec("Other")
Result = TypeVar("Result", covariant=True)

_ENTRY = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)


def explanations(function: Callable[..., Any]) -> dict[str, str]:
    """By the argument's name. They also cover those that it takes as `**options`."""
    return {name: " ".join(text.split()) for name, text in _ENTRY.findall(inspect.getdoc(function) or "")}


def defaults(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


class WithOptions(Protocol[Own, Other, Result]):
    """Editors that do not run the code offer the arguments of both signatures."""

    __name__: str

    @overload
    def __call__(self, *arguments: Own.args, **options: Own.kwargs) -> Result: ...
    @overload
    def __call__(self, *arguments: Other.args, **options: Other.kwargs) -> Result: ...


def takes_options_of(
    other: Callable[Other, Any],
) -> Callable[[Callable[Own, Result]], WithOptions[Own, Other, Result]]:
    """For a function whose `**options` are `other`'s keywords. `help` and editors then show them."""

    def complete(function: Callable[Own, Result]) -> WithOptions[Own, Other, Result]:
        signature = inspect.signature(function)
        *own, options = signature.parameters.values()
        parameters = inspect.signature(other).parameters.values()
        more = [p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in signature.parameters]
        lines = [
            textwrap.fill(f"{name}: {text}", 106, initial_indent=" " * 4, subsequent_indent=" " * 8)
            for name, text in explanations(other).items()
            if name not in explanations(function)
        ]
        function.__signature__ = signature.replace(parameters=[*own, *more, options])  # type: ignore[attr-defined]
        function.__doc__ = "\n".join(
            [inspect.getdoc(function) or "", "", f"Args, as in `{other.__name__}`:", *lines]
        )
        return cast("WithOptions[Own, Other, Result]", function)

    return complete
