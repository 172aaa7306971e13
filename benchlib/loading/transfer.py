"""Sends batches to a GPU one ahead of the training step. `CudaSender` has not yet run on a GPU."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch


def each_array(work: Callable[[Any], Any], batch: Any, kind: Any = torch.Tensor) -> Any:
    """The batch with `work` applied to its parts of that `kind`, in any tuples, lists and dicts."""
    if isinstance(batch, kind):
        return work(batch)
    if isinstance(batch, Mapping):
        return {key: each_array(work, part, kind) for key, part in batch.items()}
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
        """The batch, safe for the caller to use."""
        return sent

    def one_ahead(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields each batch once the next is on its way. An error comes after the batches before it."""
        under_way: list[Any] = []
        sent = (
            self._send(each_array(self._own_copy, each_array(np.copy, batch, np.ndarray)))
            for batch in batches
        )
        while True:
            try:
                under_way.append(next(sent))
            except StopIteration:
                yield from map(self._receive, under_way)
                return
            except Exception:
                yield from map(self._receive, under_way)
                raise
            if len(under_way) == 2:
                yield self._receive(under_way.pop(0))


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good: PyTorch keeps freed memory apart for each stream, so every new one would need its own."""
    return torch.cuda.Stream(device)


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of just its own values. PyTorch does not hand such memory out again while a GPU reads it."""
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


class CudaSender(Sender):
    """Copies from pinned memory on a side stream, and finishes the batch there."""

    def __init__(self, device: torch.device, finish: Callable[[Any], Any], *, pins_anew: bool) -> None:
        """`pins_anew` says that the loader never writes to a pinned tensor again."""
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
