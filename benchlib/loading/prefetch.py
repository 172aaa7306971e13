"""`benchlib.prefetch`."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchlib.base.errors import BenchlibError
from benchlib.loading.finish import Finisher
from benchlib.loading.settings import Settings, resolve_device
from benchlib.loading.transfer import CudaSender, each_array
from benchlib.transforms.recipe import Recipe, resolve_recipe


class Prefetcher:
    """Iterates as `loader` does, and has its attributes."""

    def __init__(self, loader: Iterable[Any], settings: Settings) -> None:
        self.loader, self.device = loader, resolve_device(settings.device)
        self._finish = Finisher(settings, self.device)

    def _finished(self, batch: Any) -> Any:
        found = False

        def first_images(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal found
            if found or tensor.ndim != 4:  # a later one may be a mask
                return tensor
            found = True
            return self._finish(tensor)

        batch = each_array(first_images, batch)
        if not found:
            raise BenchlibError("A batch holds no images. Yield a tensor shaped (N, C, H, W) in each.")
        return batch

    def __iter__(self) -> Iterator[Any]:
        if self.device.type == "cuda":
            pins_anew = type(self.loader) is DataLoader and self.loader.num_workers > 0
            return CudaSender(self.device, self._finished, pins_anew=pins_anew).one_ahead(self.loader)
        return map(self._finished, self.loader)

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name == "loader" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)


def prefetch(
    loader: Iterable[Any],
    *,
    device: str | torch.device = "cuda",
    recipe: Recipe | str | None = None,
    dtype: str | torch.dtype = "float32",
    channels_last: bool | None = None,
) -> Prefetcher:
    """Wraps your own loader, so that each batch goes to `device` while the one before it is in use.

    Args:
        loader: The first 4-D tensor in each of its batches is taken for the (N, C, H, W) images.
        device: Where all of a batch's tensors go.
        recipe: Its `mean` and `std` normalise uint8 images, on the device.
        dtype: Of the normalised images.
        channels_last: Their memory layout. By default it stays as it is.
    """
    if not isinstance(loader, Iterable) or isinstance(loader, str):
        raise BenchlibError(f"Cannot prefetch from a {type(loader).__name__}. Give a loader of batches.")
    output: dict[str, Any] = {"dtype": dtype, "device": device, "channels_last": channels_last, "copy": True}
    unused: dict[str, Any] = {"batch_size": 1, "workers": 0, "seed": 0, "shuffle": False, "drop_last": False}
    return Prefetcher(loader, Settings("val", resolve_recipe(recipe, None), False, **unused, **output))
