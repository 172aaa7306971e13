"""What a backend's engine is opened with."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import numpy as np

from benchlib.data.samples import Samples
from benchlib.loading.origin import Origin
from benchlib.loading.settings import Settings

Stored = TypeVar("Stored", bound=Samples, covariant=True)


@dataclass(frozen=True)
class Setup(Generic[Stored]):
    """The samples that a backend reads, how it is to load them, and how they belong to the user's source."""

    backend: str
    samples: Stored
    settings: Settings
    origin: Origin

    @cached_property
    def chosen(self) -> np.ndarray | None:
        """The source's samples that an epoch covers, in rising order. None for all."""
        return self.settings.selection.chosen(self.origin.source)

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, settings=replace(self.settings, **changes))
