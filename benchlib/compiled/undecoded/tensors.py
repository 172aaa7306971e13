"""A stand-in for the tensor that `torchvision.io` would decode."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from benchlib.compiled.undecoded.arrays import Watcher
from benchlib.native.photo import Photo

_NEEDING_NO_PIXELS = {
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("shape", "dtype", "device", "ndim", "is_cpu", "is_cuda")
    ),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.__len__),
}


class UndecodedTensor(torch.Tensor):
    """A (C, H, W) uint8 tensor without memory. Any use beyond its shape goes to the decoded tensor."""

    photo: Photo | None  # until it is decoded
    _decode: Callable[[], torch.Tensor]
    _tensor: torch.Tensor
    _watcher: Watcher

    def __new__(
        cls, photo: Photo, channels: int, decode: Callable[[], torch.Tensor], watcher: Watcher
    ) -> Any:
        stand_in = cls._make_wrapper_subclass(cls, (channels, photo.height, photo.width), dtype=torch.uint8)
        stand_in.photo, stand_in._decode, stand_in._watcher = photo, decode, watcher
        watcher.made(stand_in)
        return stand_in

    def decoded(self) -> torch.Tensor:
        if self.photo:
            self._watcher.decoded("torchvision.io")
            self._tensor, self.photo = self._decode(), None
        return self._tensor

    def as_subclass(self, cls: Any) -> Any:
        return self.decoded().as_subclass(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        arguments, options = tree_map_only(cls, cls.decoded, (args, kwargs or {}))
        return function(*arguments, **options)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NEEDING_NO_PIXELS and args[0].photo:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        return cls.__torch_dispatch__(function, types, args, kwargs)
