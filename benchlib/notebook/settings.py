"""A notebook's parameters, as people and papermill set them."""

import ast
import os
import sys
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from benchlib.base.errors import BenchlibError, check_names
from benchlib.base.limits import usable_cores
from benchlib.base.signatures import defaults, explanations
from benchlib.base.typed_values import MAY_HOLD_SECRETS, PATHS, argument_of
from benchlib.bench.isolation import keep_host
from benchlib.data.remote.address import holds_secrets

_NAMES = (*PATHS, "x", "y", "group")  # whose values are text, whatever they look like


def _injected_names() -> list[str]:
    """Returns the names that papermill set. It only warns about one that the notebook does not have."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cells = [cell for cell in (shell.user_ns["In"] if shell else []) if cell.startswith("# Parameters\n")]
    nodes = ast.walk(ast.parse(cells[-1])) if cells else ()
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _value(name: str, value: Any) -> Any:
    """Returns a parameter's value.

    papermill makes 202401 of `-p source 2024_01`. Its command line, above this kernel, has the text.
    """
    if name not in _NAMES or not isinstance(value, int | float) or name not in _injected_names():
        return argument_of(name, value)
    import psutil

    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            for (flag, given), (_, text) in pairwise(pairwise(process.cmdline())):
                if flag in ("-p", "--parameters") and given == name:
                    return text
    return argument_of(name, value)


def parameters(**given: Any) -> dict[str, Any]:
    """Turns a notebook's parameters into arguments. "auto" leaves one to its default, or is a backend.

    With BENCHLIB_QUICK set, as in `make test`, timing is cut to the least that still runs every step.
    """
    check_names("parameter", _injected_names(), given)
    parsed = {name: _value(name, value) for name, value in given.items()}
    for name in set(_injected_names()).intersection(MAY_HOLD_SECRETS):
        if holds_secrets(parsed[name]) and not str(given[name]).startswith("env:"):
            raise BenchlibError(
                f"{name} holds a secret, which papermill has saved in its output notebook. Delete that. Put "
                f"the value into an environment variable, and give -p {name} env:NAME."
            )
    if parsed.get("workers") == "auto" and "step" not in parsed:  # a diagnosis is of all cores
        ranks = parsed["ranks"] if isinstance(parsed.get("ranks"), int) else 1
        parsed["workers"] = sorted({1, max(1, usable_cores() // max(1, ranks))})
    if plugins := [
        name for name in np.atleast_1d(parsed.pop("plugin", None)).tolist() if name not in (None, "auto")
    ]:
        from benchlib.loading.registry import import_plugins

        import_plugins(plugins)
    if os.environ.get("BENCHLIB_QUICK"):
        least: dict[str, Any] = {
            "repeats": 1,
            "seconds": 0.05,
            "workers": usable_cores(),
            "seeds": 2,
            "steps": 50,
            "budget_s": 1,
            "sample": 40,
            "max_images": 100,
            "batch_size": 16,
            "start": True,
            "formats": ["tar"],
        }
        least |= {
            name: [v[0], v[-1]]
            for name in ("chunk", "compression")
            if isinstance(v := parsed.get(name), list)
        }
        if parsed.get("chunk") == "usual":
            least["chunk"] = [1, 50]
        if "step" in parsed:  # bench.ipynb shows that the others run
            least["backend"] = ["pytorch", "native"]
        parsed |= {name: value for name, value in least.items() if name in parsed}
    return {name: value for name, value in parsed.items() if value != "auto" or name == "backend"}


def tidy(
    variables: MutableMapping[str, Any], *shown: str, others: Callable[..., Any] | Iterable[str] = ()
) -> dict[str, Any]:
    """Makes values of the variables in `shown`, which papermill sets to text, such as "1,2" or "none".

    Returns any further parameters that papermill set. `others` names those that may be, or is the function
    that takes them.
    """
    keep_host()  # a notebook runs several benchmarks, and is run again
    usual, known = (defaults(others), [*explanations(others), "plugin"]) if callable(others) else ({}, others)
    check_names("parameter", injected := _injected_names(), list(dict.fromkeys([*shown, *known])))
    parsed = parameters(**{name: variables[name] for name in (*shown, *injected)})
    variables.update({name: parsed.pop(name, usual.get(name)) for name in shown})
    return parsed
