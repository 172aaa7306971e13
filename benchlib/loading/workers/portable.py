"""Getting users' own code into workers that are started afresh, by spawn or forkserver."""

import ctypes
import os
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchlib.base.errors import BenchlibError
from benchlib.base.parallel import start_method_of

_REMEDY = "Define it in a module that can be imported, or use the start method 'fork' or no workers."


class Portable:
    """A function that is pickled with its code, so that lambdas and a notebook's classes can travel."""

    def __init__(self, name: str, function: Callable[[Any], Any]) -> None:
        self._name, self.function = name, function

    def __call__(self, value: Any) -> Any:
        return self.function(value)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        try:
            return cloudpickle.loads, (cloudpickle.dumps(self.function),)
        except Exception as error:  # whatever it holds may raise anything
            raise BenchlibError(
                f"The {self._name} cannot be sent to worker processes: {error}. Let it open files and make "
                "locks on first use, or use start_method='fork' or workers=0."
            ) from error


class _Rehearsal(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        from_main = isinstance(value, type | types.FunctionType) and value.__module__ == "__main__"
        if from_main and not hasattr(sys.modules["__main__"], "__file__"):
            raise pickle.PicklingError(
                f"{value.__qualname__} is defined in a notebook, where they cannot find it"
            )
        # Shared memory, locks and queues can be pickled only while a process starts.
        skipped = isinstance(value, torch.Tensor | np.ndarray | ctypes.Array | ctypes._SimpleCData)
        return (
            (int, ()) if skipped or type(value).__module__.startswith("multiprocessing") else NotImplemented
        )


def check_can_start(loader: object) -> None:
    """Raises if the workers of a user's DataLoader cannot start. They would die without saying why."""
    if not isinstance(loader, DataLoader) or hasattr(loader, "backend") or not loader.num_workers:
        return
    context = loader.multiprocessing_context
    if (method := start_method_of(context and context.get_start_method())) == "fork":
        return
    for part in ("dataset", "collate_fn", "worker_init_fn"):
        try:
            with open(os.devnull, "wb") as nowhere:
                _Rehearsal(nowhere).dump(getattr(loader, part))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise BenchlibError(
                f"This DataLoader's workers start by {method}, and its {part} cannot be sent to them: "
                f"{error}. {_REMEDY}"
            ) from error
