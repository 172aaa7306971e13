"""The context of `benchlib.compile`, in a process of which it knows nothing else."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch

from benchlib.base.errors import BenchlibError
from benchlib.compiled.context import Context
from benchlib.native.buffers import Buffers
from benchlib.native.jpeg_index import JpegIndex

_MOST_KEPT = 256  # results, which is a large batch of them


class OwnLoaderContext(Context):
    """Refuses a compiled and an uncompiled call that start from the same seed.

    People do that to crop a mask as its image. But compiled steps draw in their own way, so the two would
    silently differ.
    """

    _last: ClassVar[tuple[int, bool]] = (-1, False)  # a call's first draw, and whether it was compiled

    def __init__(self, jpeg_index: JpegIndex | None) -> None:
        super().__init__(jpeg_index)
        self._buffers = Buffers(_MOST_KEPT)

    def allocate(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """Returns memory that an earlier result has left, since new memory costs a fault for every page."""
        return self._buffers.take(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)

    @staticmethod
    def _check_against_last_call(draws: int, is_compiled: bool) -> None:
        last, OwnLoaderContext._last = OwnLoaderContext._last, (draws, is_compiled)
        if last == (draws, not is_compiled):
            raise BenchlibError(
                "Two images got the same seed, but only one is 8-bit RGB or gray and so runs compiled. They "
                "would be cropped differently. Give both to the transform itself, without benchlib.compile."
            )

    def draws(self) -> int:
        draws = super().draws()
        self._check_against_last_call(draws, is_compiled=True)
        return draws

    def run_uncompiled(self, transform: Callable[[], Any]) -> Any:
        """Returns what the transform gives for an image that the kernel does not take."""
        state, last = torch.get_rng_state(), OwnLoaderContext._last
        first_draw = super().draws()
        torch.set_rng_state(state)
        result = transform()
        # Its own code may have made an image of it that the kernel does take.
        if OwnLoaderContext._last is last and not torch.equal(state, torch.get_rng_state()):
            self._check_against_last_call(first_draw, is_compiled=False)
        return result
