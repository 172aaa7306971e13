"""`benchlib.register_backend`."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from benchlib.errors import BenchlibError, check_choice, check_int
from benchlib.formats.storage import STORAGE_OPTIONS
from benchlib.loading.epochs import Batches
from benchlib.loading.loader import Loader
from benchlib.loading.plan import COMMON
from benchlib.loading.registry import BACKENDS, BUILT_IN_NAMES, Backend
from benchlib.loading.settings import Settings
from benchlib.loading.transfer import pinned
from benchlib.sources.samples import Samples

MakeBatches = Callable[..., Iterable[tuple[Any, Any]]]


class CustomLoader(Loader):
    def __init__(
        self, make: MakeBatches, ahead: int, samples: Samples, settings: Settings, **options: Any
    ) -> None:
        super().__init__(samples, settings)
        self._make, self.batches_ahead = partial(make, samples, settings, **options), ahead

    def _batches(self, batches: list[np.ndarray], epoch: int) -> Batches:
        made = iter(self._make(batches, epoch))
        try:
            for batch in made:
                if not isinstance(batch, tuple | list) or len(batch) != 2:
                    raise BenchlibError(
                        f"{self.backend} yields {type(batch).__name__}. Yield (images, labels)."
                    )
                tensors = torch.as_tensor(batch[0]), torch.as_tensor(batch[1])
                if self.device.type == "cpu":
                    yield tensors[0], tensors[1].cpu()
                else:  # its own pinned memory may be written to again while the GPU reads it
                    yield tuple(pinned(part) if part.is_pinned() else part for part in tensors)
        finally:
            getattr(made, "close", lambda: None)()


def register_backend(
    name: str, batches: MakeBatches, *, reads: str = "files", options: Sequence[str] = (), ahead: int = 0
) -> None:
    """Makes `name` a backend for `load`, `verify`, `run`, `diagnose` and `recommend`, or replaces your own.

    `batches(samples, settings, batches, epoch, **options)` yields `(images, labels)` for each array of
    indices in `batches`. `reads` is the format that it needs: `files`, `hdf5` or `beton`. `options` names
    its keyword arguments, and `ahead` is the most batches that it can hold ready. docs/architecture.md
    has an example.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w.-]*", name):
        raise BenchlibError(f"name={name!r} is not valid. Give a word, such as 'my-loader'.")
    if name in BUILT_IN_NAMES:
        raise BenchlibError(f"{name!r} is one of benchlib's own backends. Choose another name.")
    if not callable(batches):
        raise BenchlibError(f"batches={batches!r} is not valid. Give a function that yields batches.")
    check_choice("reads", reads, STORAGE_OPTIONS)
    options = [options] if isinstance(options, str) else options
    if taken := set(options) & {
        *COMMON,
        *STORAGE_OPTIONS["hdf5"],
        "format",
        "order",
        "mode",
        "cache",
        "step",
    }:
        raise BenchlibError(f"The option {min(taken)!r} has a meaning in benchlib already. Rename it.")
    loader = partial(CustomLoader, batches, check_int("ahead", ahead, 0))
    BACKENDS[name] = Backend(name, loader, (reads,), options=dict.fromkeys(options))
