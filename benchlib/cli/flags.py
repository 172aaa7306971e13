"""A function's arguments as flags: reading them, and listing them for `--help`."""

import inspect
import shutil
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchlib.base.errors import BenchlibError, check_names
from benchlib.base.signatures import defaults, explanations
from benchlib.base.typed_values import argument_of

# What cannot be typed, and what a command takes by its place.
_NO_FLAGS = (
    "transform", "target_transform", "batch_transform", "sampler", "source", "dest", "path", "out_dir", "old",
    "new",
)  # fmt: skip
_INDENT = 24


def options_in(flags: Sequence[str], function: Callable[..., Any] | None) -> dict[str, Any]:
    """`--batch-size 32`, `--workers=1,2`, and `--overwrite` for true."""
    texts: dict[str, Any] = {}
    name = None
    for word in flags:
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            texts[name := flag.replace("-", "_")] = value if equals else True
        elif name is not None and texts[name] is True:
            texts[name] = word
        else:
            raise BenchlibError(
                f"Cannot place {word!r}. Give options as --name value, and lists with commas."
            )
    parameters = inspect.signature(function).parameters.values() if function else []
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        check_names("option", texts, [p.name for p in parameters if p.kind is p.KEYWORD_ONLY])
    return {name: argument_of(name, text) for name, text in texts.items()}


def listing(function: Callable[..., Any], own_defaults: Mapping[str, Any]) -> str:
    """Each flag with its meaning, and its default where its text does not say that."""
    usual, width = defaults(function) | dict(own_defaults), min(shutil.get_terminal_size().columns, 120) - 2
    lines = ["flags (a list is written 1,2):"]
    for name, text in explanations(function).items():
        if name not in _NO_FLAGS:
            value = usual.get(name)
            default = (
                ""
                if value in (None, ()) or "default" in text
                else f" (default: {str(value).lower() if isinstance(value, bool) else value})"
            )
            flag = f"  --{name.replace('_', '-')} ".ljust(_INDENT)
            lines.append(
                textwrap.fill(
                    text.replace("`", "") + default,
                    width,
                    initial_indent=flag,
                    subsequent_indent=" " * _INDENT,
                )
            )
    return "\n".join(lines)
