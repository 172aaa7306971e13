"""Values as they are typed on a command line."""

import json
import os
import re
from typing import Any

from benchlib.base.errors import BenchlibError

_WORDS = {"true": True, "false": False, "none": None, "null": None}
# Taken as typed: a comma or a number in a name means nothing.
PATHS = ("source", "file", "root", "masks", "results_dir", "results", "old", "new", "export_dir", "bucket")
_JSON_EXAMPLES = {"storage_options": '{"anon": true}', "palette": "[[0, 0, 0], [128, 0, 0]]"}
MAY_HOLD_SECRETS = ("source", "file", "root", "bucket", "storage_options")


def value_of(text: Any) -> Any:
    """Returns the value that typed text stands for.

    papermill hands over `-p x false`, `-p x 1,2` and `-p x "[1, 2]"` as strings.
    """
    if isinstance(text, list | tuple):
        return [value_of(item) for item in text]
    if not isinstance(text, str):
        return text
    text = text.strip()
    if "," in text or text.startswith(("[", "(")):
        return [value_of(item) for item in text.strip("[]()").split(",") if item.strip()]
    text = text.strip("'\"")
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?\d*\.\d+", text) else _WORDS.get(text.lower(), text)


def argument_of(name: str, text: Any) -> Any:
    """Returns the value that `text` stands for. `env:NAME` takes the text from that environment variable."""
    if name in MAY_HOLD_SECRETS and isinstance(text, str) and text.startswith("env:"):
        if (variable := text.removeprefix("env:")) not in os.environ:
            raise BenchlibError(f"{name} is to come from the environment variable {variable}. Set it.")
        text = os.environ[variable]
    if name in PATHS and text is not None:
        return str(text)
    if name in _JSON_EXAMPLES and isinstance(text, str) and text != "auto":
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise BenchlibError(
                f"{name} is not valid. Give JSON, such as '{_JSON_EXAMPLES[name]}'."
            ) from None
    value = value_of(text)
    if name == "recipe":  # where "none" is a name, and None is the default
        return (
            [v or "none" for v in value]
            if isinstance(value, list)
            else "none"
            if text and not value
            else value
        )
    return value
