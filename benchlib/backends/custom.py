"""`benchlib.register_backend`."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any, ClassVar, Self

import numpy as np
import torch

from benchlib.base.errors import BenchlibError, ShortEpoch, check_choice, check_int
from benchlib.base.signatures import keywords
from benchlib.data.formats.table import FORMATS, storage_option_names
from benchlib.loading.arguments import BatchArguments
from benchlib.loading.backend import Backend
from benchlib.loading.batch import Batches
from benchlib.loading.engine import Engine
from benchlib.loading.options import Options
from benchlib.loading.orders.planned import PlannedBatches
from benchlib.loading.registry import BACKENDS, BUILT_IN_NAMES
from benchlib.loading.setup import Setup
from benchlib.loading.transfer import each_array, pinned

MakeBatches = Callable[..., Iterable[tuple[Any, Any]]]


@dataclass(frozen=True)
class _UsersOptions(Options):
    """Their names are known only once the backend is registered, and their values are not ours to check."""

    given: Mapping[str, Any]
    names: ClassVar[Sequence[str]] = ()

    @classmethod
    def choices(cls) -> dict[str, tuple[Any, ...]]:
        return dict.fromkeys(cls.names, ())

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        return cls(given)


class CustomLoader(Engine):
    compiles = _owns_batches = False

    def __init__(self, make: MakeBatches, ahead: int, setup: Setup, options: _UsersOptions) -> None:
        samples, settings = setup.samples, setup.settings
        super().__init__(setup)
        self._make, self.batches_ahead = partial(make, samples, settings, **options.given), ahead

    def _batches(self, batches: PlannedBatches, epoch: int) -> Batches:
        made, count = iter(self._make(batches, epoch)), 0
        try:
            for indices, batch in zip(chain(batches, repeat(None)), made, strict=False):
                if not isinstance(batch, tuple | list) or len(batch) != 2:
                    raise BenchlibError(
                        f"{self.backend} yields {type(batch).__name__}. Yield (images, labels)."
                    )
                views = len(self.settings.views) > 1 and isinstance(batch[0], list | tuple)
                images = [*map(torch.as_tensor, batch[0])] if views else torch.as_tensor(batch[0])
                tensors = images, torch.as_tensor(batch[1])
                count += len(tensors[1]) if tensors[1].ndim else 1
                if self.settings.with_index and not np.array_equal(
                    tensors[1].cpu(), self.samples.labels[indices]
                ):
                    raise BenchlibError(
                        f"with_index needs {self.backend} to keep to the indices that it is given."
                    )
                if self.device.type == "cpu":
                    yield tensors[0], tensors[1].cpu()
                else:  # its own pinned memory may be written to again while the GPU reads it
                    yield each_array(lambda part: pinned(part) if part.is_pinned() else part, tensors)
            if count < (expected := sum(map(len, batches))):
                raise ShortEpoch(f"{self.backend} delivered {count:,} of {expected:,} samples in an epoch.")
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
    check_choice("reads", reads, FORMATS)
    options = [options] if isinstance(options, str) else options
    if taken := {*options} & {
        *keywords(BatchArguments),
        *storage_option_names(),
        "format",
        "order",
        "mode",
        "cache",
        "step",
    }:
        raise BenchlibError(f"The option {min(taken)!r} has a meaning in benchlib already. Rename it.")
    loader = partial(CustomLoader, batches, check_int("ahead", ahead, 0))
    BACKENDS[name] = Backend(
        name, loader, (reads,), type("Options", (_UsersOptions,), {"names": tuple(options)})
    )
