"""Changes the libraries in a worker process, so that a user's Dataset runs compiled without knowing.

Nothing here is ever undone, so it must not run in the user's own process.
"""

import random
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torchvision import transforms
from torchvision.transforms import _presets, v2

from benchlib.compiled.albumentations_pipeline import is_pipeline, run_pipeline
from benchlib.compiled.context import Context, users_line
from benchlib.compiled.images import takes_image
from benchlib.compiled.paired.run import run_on_sample, takes_sample
from benchlib.compiled.torchvision_parts import run_parts
from benchlib.compiled.undecoded import opencv, pictures, torchvision_io
from benchlib.compiled.undecoded.arrays import decoded
from benchlib.compiled.undecoded.stand_ins import StandIns
from benchlib.transforms.reading.parts import parts_of_preset

# Who calls these wants the library's very draws: to crop a mask as its image was, for example.
_SEEDING: tuple[tuple[str, Any, tuple[str, ...]], ...] = (
    ("torchvision", torch, ("manual_seed", "get_rng_state")),
    ("torchvision", torch.random, ("manual_seed", "get_rng_state")),
    ("timm", random, ("seed", "getstate")),
    ("timm", np.random, ("seed", "get_state")),
)


class Interception:
    """The changes to one worker process."""

    def __init__(self, context: Context) -> None:
        self._context, self._stand_ins, self._seed = context, StandIns(context), torch.initial_seed()
        self._waiting: dict[str, Callable[[], None]] = {  # for libraries that may not be imported yet
            "cv2": partial(opencv.defer_decoding, context, self._stand_ins),
            "albumentations": self._compile_albumentations,
        }
        pictures.defer_decoding(context)
        torchvision_io.defer_decoding(context, self._stand_ins)
        self._compile(transforms.Compose, "__call__", lambda compose: compose.transforms)
        self._compile(v2.Compose, "forward", lambda compose: compose.transforms)
        self._compile(torch.nn.Sequential, "forward", list)
        self._compile(_presets.ImageClassification, "forward", parts_of_preset)
        for library, module, names in _SEEDING:
            for name in names:
                setattr(module, name, self._noting_seeds(library, getattr(module, name)))

    def _leave_draws_to(self, library: str) -> None:
        line = users_line() if self._context.notes is not None else "your code"
        self._context.draws_itself.setdefault(
            library, f"{line} sets or saves the seed, and so needs its draws"
        )

    def _noting_seeds(self, library: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def noting(*arguments: Any, **options: Any) -> Any:
            if not sys._getframe(1).f_globals.get("__name__", "").startswith("benchlib."):
                self._leave_draws_to(library)
            return function(*arguments, **options)

        return noting

    def _compile(self, kind: type, method: str, parts_of: Callable[[Any], Any]) -> None:
        own = getattr(kind, method)

        @wraps(own)
        def compiled(transform: Any, *inputs: Any, **options: Any) -> Any:
            if takes_sample(transform, inputs) and not options:
                run = partial(run_on_sample, parts_of(transform), inputs, self._context)
                return self._stand_ins.run_transform(inputs[0], run)
            is_a_model = kind is torch.nn.Sequential and not (inputs and takes_image(inputs[0]))
            if len(inputs) != 1 or options or is_a_model:
                return own(transform, *inputs, **options)
            if torch.initial_seed() != self._seed:
                self._leave_draws_to("torchvision")
            run = partial(run_parts, parts_of(transform), inputs[0], self._context)
            return self._stand_ins.run_transform(inputs[0], run)

        setattr(kind, method, compiled)

    def _compile_albumentations(self) -> None:
        compose = sys.modules["albumentations"].Compose
        own = compose.__call__

        @wraps(own)
        def compiled(pipeline: Any, *arguments: Any, **data: Any) -> Any:
            if arguments or not is_pipeline(pipeline) or not isinstance(data.get("image"), np.ndarray):
                return own(pipeline, *arguments, **{name: decoded(value) for name, value in data.items()})
            run = partial(run_pipeline, pipeline, own, data, self._context)
            return self._stand_ins.run_transform(data["image"], run)

        compose.__call__ = compiled

    def start_anew(self) -> None:
        """Forgets that the user's code has seeded a generator, and changes libraries that it has imported."""
        self._context.draws_itself, self._seed = {}, torch.initial_seed()
        for name in [name for name in self._waiting if name in sys.modules]:
            self._waiting.pop(name)()

    def sample(self, seed: Callable[[], None], make: Callable[[], Any]) -> Any:
        """Returns the sample that `make` gives after `seed`."""

        def seeded() -> Any:
            seed()
            self.start_anew()
            return make()

        return self._stand_ins.sample(seeded)
