"""Sends batches to a GPU one ahead of the training step. `CudaLane` has not yet run on a GPU."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch


def each_tensor(work: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    """The batch with `work` applied to its tensors, in whatever tuples, lists and dicts they are."""
    if isinstance(batch, torch.Tensor):
        return work(batch)
    if isinstance(batch, Mapping):
        return {key: each_tensor(work, part) for key, part in batch.items()}
    if isinstance(batch, tuple | list):
        parts = [each_tensor(work, part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


class Lane(Protocol):
    def send(self, batch: Any) -> Any:
        """Starts a batch on its way. Once this returns, the batch's memory may be used again."""

    def receive(self, sent: Any) -> Any:
        """The batch, safe for the caller to use."""


def one_ahead(batches: Iterable[Any], lane: Lane) -> Iterator[Any]:
    """Yields each batch once the next is on its way. An error comes after the batches before it."""
    under_way: list[Any] = []
    sent = map(lane.send, batches)
    while True:
        try:
            under_way.append(next(sent))
        except StopIteration:
            yield from map(lane.receive, under_way)
            return
        except Exception:
            yield from map(lane.receive, under_way)
            raise
        if len(under_way) == 2:
            yield lane.receive(under_way.pop(0))


class CudaLane:
    """Copies from pinned memory on a side stream, and finishes the batch there."""

    def __init__(self, device: torch.device, finish: Callable[[Any], Any]) -> None:
        self._device, self._finish, self._side = device, finish, torch.cuda.Stream(device)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        # PyTorch keeps pinned memory from being handed out again until copies from it are done.
        pinned = tensor if tensor.is_cuda or tensor.is_pinned() else tensor.pin_memory()
        return pinned.to(self._device, non_blocking=True)

    def _adopt(self, tensor: torch.Tensor) -> None:
        if tensor.is_cuda:  # the caller's stream made it, and may not be done
            self._side.wait_stream(torch.cuda.current_stream(tensor.device))
            tensor.record_stream(self._side)

    def send(self, batch: Any) -> tuple[Any, torch.cuda.Event]:
        each_tensor(self._adopt, batch)
        with torch.cuda.stream(self._side):
            return self._finish(each_tensor(self._copy, batch)), self._side.record_event()

    def receive(self, sent: tuple[Any, torch.cuda.Event]) -> Any:
        batch, done = sent
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(done)
        # Otherwise the side stream could reuse the memory while the caller's stream still reads it.
        each_tensor(lambda tensor: tensor.record_stream(stream) if tensor.is_cuda else None, batch)
        return batch
