"""Runs papermill for `make bench`. Secrets go through the environment, so that no notebook saves them."""

import os
import sys
from itertools import pairwise

from benchlib.base.typed_values import MAY_HOLD_SECRETS
from benchlib.data.remote.address import holds_secrets

_SETTING_FLAGS = ("-p", "--parameters", "-r", "--parameters_raw")


def with_secrets_moved(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Returns papermill's arguments with `env:NAME` in place of each secret, and those variables."""
    safe, variables = list(arguments), {}
    for at, (flag, name) in enumerate(pairwise(arguments[:-1]), start=2):
        if flag in _SETTING_FLAGS and name in MAY_HOLD_SECRETS:
            text = arguments[at]
            if holds_secrets(text) or (name == "storage_options" and not text.startswith("env:")):
                variables[variable := f"BENCHLIB_{name.upper()}"] = text
                safe[at] = f"env:{variable}"
    return safe, variables


if __name__ == "__main__":
    arguments, variables = with_secrets_moved(sys.argv[1:])
    os.execve(sys.executable, [sys.executable, "-m", "papermill", *arguments], {**os.environ, **variables})
