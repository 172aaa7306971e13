"""The errors that a user can cause, and the argument checks that raise them."""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

_LONGEST_EXCERPT = 200
_LONGEST_MESSAGE = 4000
_AFTER_SCHEME = re.compile(r":/[^\s'\"]*+")


def printable(text: object) -> str:
    """Returns text that can be shown.

    A file name that is not UTF-8 holds characters that no terminal, notebook or plot takes.
    """
    return str(text).encode(errors="backslashreplace").decode()


def _without_secrets(url: re.Match[str]) -> str:
    address, _, query = url[0].partition("?")
    ending = query[len(query.rstrip(".,:;)")) :]
    is_signed = "=" in query or url.string.endswith(("http", "https"), 0, url.start())
    return re.sub(r"^(:/++)[^/]*@", r"\1", address + ending if is_signed else url[0])


def safe_to_show(message: object) -> str:
    """Returns the text without the login or query of any URL in it, and with its middle cut out if long."""
    text = printable(_AFTER_SCHEME.sub(_without_secrets, str(message)))
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} ... {text[-half:]}"


class BenchlibError(Exception):
    """A problem that the user can mend. The message names the value or file, the cause and the fix."""

    def __init__(self, message: object = "") -> None:
        super().__init__(safe_to_show(message))


class Unavailable(BenchlibError):
    """A backend cannot run on this machine. A benchmark reports it as `skipped`."""


class BadImage(BenchlibError):
    """One sample cannot be read. `on_error="skip"` leaves out the files that raise this."""


class WrongData(Exception):
    """A loader under test delivered something wrong. It ends up in a verdict or a `failed` row."""


class ShortEpoch(BenchlibError, WrongData):
    """A backend ended an epoch before it had delivered every sample."""


def _suggestion(value: object, choices: Iterable[object]) -> str:
    close = difflib.get_close_matches(
        str(value)[:_LONGEST_EXCERPT].lower(), [str(choice) for choice in choices], n=1
    )
    return f" Did you mean {close[0]!r}?" if close else ""


def check_choice(name: str, value: object, choices: Collection[Any]) -> None:
    if not any(value is choice or (isinstance(value, str) and value == choice) for choice in choices):
        listed = ", ".join(str(choice) for choice in choices)
        raise BenchlibError(f"{name}={value!r} is not valid.{_suggestion(value, choices)} Choices: {listed}.")


def check_names(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise BenchlibError(
                f"Unknown {kind} {name!r}.{_suggestion(name, known)} Choices: {', '.join(known)}."
            )


def check_int(name: str, value: object, low: int, high: float = math.inf) -> int:
    """Returns a plain int, also for a NumPy integer."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise BenchlibError(f"{name}={value!r} is not valid. Give a whole number {bounds}.")
    return int(value)


def check_positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise BenchlibError(f"{name}={value!r} is not valid. Give a number above 0.")
    return float(value)


def check_bool(name: str, value: object) -> None:
    check_choice(name, value, (True, False))


def counted(count: int, thing: str) -> str:
    """Returns a count with its noun, as in "1 image" or "2,000 images"."""
    return f"{count:,} {thing}" + ("" if count == 1 else "es" if thing.endswith(("s", "ch")) else "s")


def excerpt(value: object) -> str:
    """Returns the repr of a user's value, cut short if it is long."""
    text = repr(value[: _LONGEST_EXCERPT + 1] if isinstance(value, str) else value)
    return text if len(text) <= _LONGEST_EXCERPT else f"{text[:_LONGEST_EXCERPT]}..."


def listed(names: Sequence[object], most: int = 10) -> str:
    """Returns the first names with commas between them, and how many more there are."""
    shown = ", ".join(str(name)[:_LONGEST_EXCERPT] for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
