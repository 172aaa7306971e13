"""The last step of every backend: a batch gets the device, dtype and memory format that were asked for."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from benchlib.base.errors import BenchlibError
from benchlib.loading.settings import Settings
from benchlib.loading.transfer import each_array

# On the CPU this step stays off torch's thread pool, whose idle threads spin and so take CPU time
# from the workers. NumPy does the arithmetic, and torch copies at most this many elements without the pool.
SERIAL_ELEMENTS = 32_768
_WORKERS_PER_THREAD = 8  # one thread normalises about as fast as this many workers crop


def _copy(dest: torch.Tensor, source: torch.Tensor) -> None:
    """Copies one flat tensor into another, without torch's thread pool."""
    for into, part in zip(dest.split(SERIAL_ELEMENTS), source.split(SERIAL_ELEMENTS), strict=True):
        into.copy_(part)


@lru_cache(maxsize=4)
def _scale_and_shift(
    mean: tuple[float, ...], std: tuple[float, ...], pixels: int, planar: bool
) -> np.ndarray:
    """Returns terms for each element of an image, since broadcasting over 3 channels does not vectorise."""
    terms = np.array([1 / (255 * np.array(std)), -np.array(mean) / std], np.float32)
    return terms.repeat(pixels, axis=1) if planar else np.tile(terms, pixels)


@cache
def _terms_on_gpu(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(_scale_and_shift(mean, std, 1, True)).to(device)


def _normalise(terms: np.ndarray, rows: torch.Tensor, out: torch.Tensor) -> None:
    direct = out.dtype == torch.float32
    scratch = np.empty(rows.shape[1], np.float32)
    for row, dest in zip(rows.numpy(), out.numpy() if direct else out, strict=True):
        floats = dest if direct else scratch  # an image at a time, so that all three passes run in cache
        floats[:] = row
        floats *= terms[0]
        floats += terms[1]
        if not direct:
            _copy(dest, torch.from_numpy(floats))


class AsGiven(NamedTuple):
    """What a user's own code returned, which no later step may change."""

    value: Any


class Finisher:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._settings, self._device = settings, device
        self._reused = np.empty(0, np.uint8)
        self._of_views: list[Finisher] = []

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(self._device, non_blocking=self._device.type == "cuda" and tensor.is_pinned())
        if tensor.ndim != 4 or self._settings.channels_last is None:
            return tensor
        last = self._settings.channels_last
        return tensor.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)

    def __call__(self, images: Any) -> Any:
        """Takes (N, C, H, W), or a list of them. uint8 is normalised unless it was asked for; floats are."""
        if isinstance(images, AsGiven):
            return each_array(self._placed, images.value)
        if isinstance(images, list):
            self._of_views += [Finisher(self._settings, self._device) for _ in images[len(self._of_views) :]]
            return [finish(view) for finish, view in zip(self._of_views, images, strict=False)]
        dtype = self._settings.torch_dtype
        channels_last = False if self._settings.planar else self._settings.channels_last
        if dtype == torch.uint8 and images.dtype != torch.uint8:
            raise BenchlibError(f"dtype='uint8' was asked for, but the transform gives {images.dtype}.")
        if channels_last is None and images.dtype == dtype and images.device == self._device:
            return images
        images = images.to(self._device, non_blocking=self._device.type == "cuda" and images.is_pinned())
        if channels_last is not None:
            memory_format = torch.channels_last if channels_last else torch.contiguous_format
            images = images.contiguous(memory_format=memory_format)
        if images.dtype != torch.uint8 or dtype == torch.uint8:
            return images.to(dtype)
        mean, std = self._settings.mean_std(images.shape[1])
        if len(mean) != images.shape[1]:
            raise BenchlibError(
                f"The transform gives {images.shape[1]} channels, but the recipe normalises {len(mean)}. "
                "Normalise in the transform, or use recipe='none'."
            )
        if self._device.type == "cuda":
            terms = _terms_on_gpu(mean, std, self._device)
            return images.float().mul_(terms[0, :, None, None]).add_(terms[1, :, None, None]).to(dtype)
        return self._normalised_on_cpu(images, mean, std)

    def _normalised_on_cpu(
        self, images: torch.Tensor, mean: tuple[float, ...], std: tuple[float, ...]
    ) -> torch.Tensor:
        count, channels, height, width = images.shape
        planar = images.is_contiguous()
        rows = (images if planar else images.permute(0, 2, 3, 1)).reshape(count, -1)
        out = self._output(rows.numel()).view(rows.shape)
        work = partial(_normalise, _scale_and_shift(mean, std, height * width, planar))
        threads = self._settings.workers // _WORKERS_PER_THREAD + 1
        if threads == 1:
            work(rows, out)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(work, rows.chunk(threads), out.chunk(threads)))
        return (
            out.view(images.shape) if planar else out.view(count, height, width, channels).permute(0, 3, 1, 2)
        )

    def _output(self, elements: int) -> torch.Tensor:
        # NumPy asks for huge pages. With torch's allocator, page faults take five times the arithmetic.
        dtype = self._settings.torch_dtype
        size = elements * dtype.itemsize
        if self._settings.copy:
            return torch.from_numpy(np.empty(size, np.uint8)).view(dtype)
        if len(self._reused) < size:
            self._reused = np.empty(size, np.uint8)
        return torch.from_numpy(self._reused[:size]).view(dtype)
