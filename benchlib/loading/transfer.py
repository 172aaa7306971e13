"""Sends batches to a GPU one ahead of the training step. `CudaSender` has not yet run on a GPU."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.pin_memory import pin_memory


def each_array(work: Callable[[Any], Any], batch: Any, kind: Any = torch.Tensor) -> Any:
    """Returns the batch with `work` applied to its parts of that `kind`, in any tuples, lists and dicts."""
    if isinstance(batch, kind):
        return work(batch)
    if isinstance(batch, Mapping):
        changed = {key: each_array(work, part, kind) for key, part in batch.items()}
        if not isinstance(batch, MutableMapping):
            return changed
        same_type = copy.copy(batch)
        same_type.update(changed)
        return same_type
    if isinstance(batch, tuple | list):
        parts = [each_array(work, part, kind) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


class Sender:
    """Runs one batch ahead. A loader may overwrite a batch once the next is asked for, so each is copied."""

    def _own_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    def _send(self, batch: Any) -> Any:
        """Starts a batch on its way."""
        return batch

    def _receive(self, sent: Any) -> Any:
        """Returns a batch that was sent, once it is safe for the caller to use."""
        return sent

    def _copied_and_sent(self, batch: Any) -> Any:
        return self._send(each_array(self._own_copy, each_array(np.copy, batch, np.ndarray)))

    def _start(self, batch: Any, helper: ThreadPoolExecutor) -> Callable[[], Any]:
        """Returns a function that waits for the batch to be on its way."""
        on_gpu: list[bool] = []
        each_array(lambda tensor: on_gpu.append(tensor.is_cuda), batch)
        if not any(on_gpu):
            return helper.submit(self._copied_and_sent, batch).result
        sent = self._copied_and_sent(batch)  # here, on the stream that made it
        return lambda: sent

    def one_ahead(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields each batch while a thread copies the next. An error comes after the batches before it."""
        ready: list[Any] = []
        with ThreadPoolExecutor(1, "benchlib-sender") as helper:
            try:
                for batch in batches:
                    wait = self._start(batch, helper)
                    if ready:
                        yield self._receive(ready.pop())
                    ready.append(wait())
            except Exception:
                yield from map(self._receive, ready)
                raise
            yield from map(self._receive, ready)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns a device's one stream for copies. PyTorch would keep freed memory apart for each new one."""
    return torch.cuda.Stream(device)


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a pinned copy of a tensor's own values. PyTorch does not reuse that while a GPU reads it."""
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a small tensor on the device, without making the CPU wait for the GPU's earlier work."""
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    return pinned(tensor).to(device, non_blocking=True)


class Pinner(Sender):
    """Does for `pin_memory=True` what a DataLoader's pinning thread does."""

    def _copied_and_sent(self, batch: Any) -> Any:
        return pin_memory(batch)


class CudaSender(Sender):
    """Copies from pinned memory on a side stream, and finishes the batch there."""

    def __init__(self, device: torch.device, finish: Callable[[Any], Any], *, pins_anew: bool) -> None:
        """Prepares to send to a device.

        `pins_anew` says that the loader never writes to a pinned tensor again.
        """
        self._device, self._finish, self._pins_anew = device, finish, pins_anew
        self._side = _side_stream(device)

    def _own_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cuda:
            return tensor if self._pins_anew and tensor.is_pinned() else pinned(tensor)
        tensor = tensor.clone()  # on the stream that made it, and that may overwrite it
        self._side.wait_stream(torch.cuda.current_stream(tensor.device))
        tensor.record_stream(self._side)
        return tensor

    def _send(self, batch: Any) -> tuple[Any, torch.cuda.Event]:
        with torch.cuda.stream(self._side):
            batch = each_array(lambda tensor: tensor.to(self._device, non_blocking=True), batch)
            return self._finish(batch), self._side.record_event()

    def _receive(self, sent: tuple[Any, torch.cuda.Event]) -> Any:
        batch, done = sent
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(done)
        # Otherwise the side stream could reuse the memory while the caller's stream still reads it.
        each_array(lambda tensor: tensor.record_stream(stream) if tensor.is_cuda else None, batch)
        return batch
