"""What a backend declares. docs/architecture.md has an example."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, NoReturn

import torch

from benchlib.base.errors import Unavailable
from benchlib.data.datasets import OPAQUE
from benchlib.data.formats.table import FORMATS, storage_option_names
from benchlib.loading.engine import Engine
from benchlib.loading.options import Options
from benchlib.loading.settings import Settings
from benchlib.transforms.steps import Step, Steps


@dataclass(frozen=True)
class Backend:
    name: str
    # Called with a `Setup` and its options. "module:Class" is imported only once chosen.
    loader: str | Callable[..., Engine]
    formats: tuple[str, ...]  # what it reads as it is. It converts to the first that suits
    options: type[Options] = Options
    # Finds the first of a view's steps that it cannot compile. None if it runs any through torchvision.
    first_unsupported: Callable[[Steps], Step | None] | None = None
    tries_steps_with: str | None = None  # "module:function" that tries a user's step against its own
    runs_own_code: bool = False  # what is left of a user's transform after the steps
    makes_views: bool = True  # several from one image
    also_reads: tuple[str, ...] = ()  # as they are, but it converts to none of them
    reads_any_format: bool = False
    reads_urls: bool = False  # if not, it reads a local copy of a remote source
    takes_bands: bool = False  # values that are not 8-bit pictures
    moves_annotations: bool = False  # whether it takes masks and objects through the steps
    owns_order: bool = False  # whether its library decides which samples make each batch
    takes_any_batches: bool = True  # False if all but the last must have one size
    has_stages: bool = False
    has_index: bool = False  # which makes its later epochs faster
    # The values that `run` measures for an option that it was not given.
    lineup: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    is_usual: bool = True  # whether `run` measures it by default, and not only for backend="all"
    in_full_lineup: Mapping[str, Any] = field(default_factory=dict)  # the options of one more case, for "all"
    requires: str | None = None  # an optional library
    install: str = ""
    needs_cuda: bool = False

    @property
    def option_names(self) -> tuple[str, ...]:
        return (*self.options.choices(), *storage_option_names(f for f in self.formats if f in FORMATS))

    def reads(self, format: str) -> bool:
        return format in (*self.formats, *self.also_reads) or (self.reads_any_format and format != OPAQUE)

    def takes(self, options: Mapping[str, Any]) -> bool:
        """Returns whether the backend takes these options, which may hold lists of values."""
        for name, given in options.items():
            values = given if isinstance(given, list | tuple) else [given]
            choices = self.options.choices().get(name)
            if name not in self.option_names or (choices and any(value not in choices for value in values)):
                return False
        return True

    def format_for(self, source_format: str, storage_options: Iterable[str]) -> str:
        """Returns the format that it converts such a source to, if it must or these options ask for that."""
        candidates = [source_format, *self.formats] if source_format in self.formats else self.formats
        return next(
            f for f in candidates if f in FORMATS and {*storage_options} <= {*FORMATS[f].options.names()}
        )

    def check_available(self) -> None:
        if self.requires and not _installed(self.requires):
            raise Unavailable(f"{self.name} is not installed. To get it: {self.install}")
        if self.needs_cuda and not torch.cuda.is_available():
            raise Unavailable(f"{self.name} needs a CUDA GPU, and PyTorch finds none. Use dali-cpu here.")

    def check_can_run(self, settings: Settings) -> None:
        def refuse(what: str, other: str = "'native' or 'pytorch'") -> NoReturn:
            raise Unavailable(f"{self.name} cannot {what}. Use backend={other}.")

        if settings.own_code and not self.runs_own_code:
            refuse(f"run the step {settings.own_code.stopped_at}")
        for steps in dict.fromkeys(settings.views):
            if self.first_unsupported and (step := self.first_unsupported(steps)):
                refuse(f"run the step {step}", "'pytorch'" if self.runs_own_code else "'native'")
        if len(settings.views) > 1 and not self.makes_views:
            refuse("make several views")
        if settings.selection.batch_sampler is not None and not self.takes_any_batches:
            refuse("take a batch_sampler")
        if self.owns_order and (settings.with_index or not settings.selection.is_everything):
            refuse("take subset, sampling or with_index, since it decides the order itself")

    def loader_class(self) -> Callable[..., Engine]:
        self.check_available()
        try:
            if self.requires and not isinstance(self.loader, str):
                import_module(self.requires)
            return resolve_name(self.loader) if isinstance(self.loader, str) else self.loader
        except (ImportError, OSError) as error:
            if self.requires is None:
                raise
            raise Unavailable(f"{self.name} fails to import ({error}). To mend it: {self.install}") from error


def _installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ImportError:  # its parent package is missing
        return False
