"""Shared memory in which a worker process makes its batches, and which it uses again.

New shared memory costs a page fault for every page, which takes longer than making the batch. So a worker
keeps its blocks. It lends one to the training process with each batch, and gets it back when the last tensor
on it has gone there.
"""

import math
import os
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor
from torchvision import tv_tensors

_HEADER_BYTES = 64  # starts with how often the block has come back, which only the borrower writes
_LEAST_BYTES = 1 << 18  # of a batch that is worth a block
_LEAST_SHARED_BYTES = 1 << 15  # of a tensor
_OF_NUMPY = {torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64}
_MOST_BLOCKS, _MOST_VIEWS = 64, 16
_BATCHES_UNTIL_SENT = 4


def _give_back(header: np.ndarray, borrower: int) -> None:
    if os.getpid() == borrower:  # and not a process that was forked from it
        header[0] += 1


def _borrowed(memory: torch.Tensor, start: int, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    """Makes a tensor again, in the process that it was sent to."""
    whole = memory.numpy()
    size = (len(whole) - start) // dtype.itemsize * dtype.itemsize
    borrowed = np.frombuffer(whole.data, np.uint8, size, start)
    weakref.finalize(borrowed, _give_back, whole[:8].view(np.int64), os.getpid()).atexit = False  # type: ignore[misc]
    return torch.from_numpy(borrowed).view(dtype).as_strided(shape, strides)


class _Block:
    def __init__(self, size: int) -> None:
        storage = torch.UntypedStorage._new_shared(_HEADER_BYTES + size)
        self.memory, self.size, self.times_sent = torch.empty(0, dtype=torch.uint8).set_(storage), size, 0
        self._bytes, self.address = self.memory.numpy(), self.memory.data_ptr()
        self._users: list[weakref.ref[np.ndarray]] = []

    def use(self, size: int) -> np.ndarray:
        """Returns its first bytes. It is in use until they, and every view and tensor of them, have gone."""
        used = np.frombuffer(self._bytes.data, np.uint8, size, _HEADER_BYTES)
        self._users = [*(user for user in self._users if user() is not None), weakref.ref(used)]
        return used

    @property
    def is_free(self) -> bool:
        # In this order, since a tensor is counted as sent before it goes.
        is_unused = all(user() is None for user in self._users)
        return is_unused and self.times_sent == self._bytes[:8].view(np.int64)[0]


class _Rows:
    """A block that is handed out one sample at a time."""

    def __init__(self, block: _Block, count: int, shape: tuple[int, ...], dtype: type) -> None:
        self.block, self.shape, self.dtype, self.taken = block, shape, dtype, 0
        self.row_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        used = block.use(count * self.row_bytes)
        self.rows: np.ndarray = used.view(dtype).reshape(count, *shape)
        self.user = weakref.ref(used)

    def are(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Returns True if the tensors, which have one shape and dtype, are its rows in order."""
        first = self.block.address + _HEADER_BYTES
        return tensors[0].nbytes == self.row_bytes and all(
            tensor.data_ptr() == first + number * self.row_bytes and tensor.is_contiguous()
            for number, tensor in enumerate(tensors)
        )


class _Heap:
    """A block that is handed out in pieces of any size, for images that do not stack."""

    def __init__(self, block: _Block) -> None:
        self.rest = block.use(block.size)
        self.user = weakref.ref(self.rest)

    def piece(self, size: int) -> np.ndarray:
        piece, self.rest = self.rest[:size], self.rest[-(-size // 64) * 64 :]
        return piece


def _from_array(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array)


def _with_type(tensor: torch.Tensor, kind: type, attributes: dict[str, Any]) -> Any:
    typed: Any = tensor.as_subclass(kind)
    vars(typed).update(attributes)
    return typed


def _reduce_typed(tensor: torch.Tensor) -> Any:
    return _with_type, (tensor.as_subclass(torch.Tensor), type(tensor), vars(tensor))


class SharedBatches:
    """The blocks of one worker process."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._rows: dict[int, _Rows] = {}  # for each view of a sample
        self._given_whole: list[weakref.ref[np.ndarray]] = []
        self._count = self._view = self._taken = 0
        self._lends_rows, self._stack = True, torch.stack
        self._heap: _Heap | None = None
        self._ragged_views = set[int]()
        self._ragged_bytes = self._ragged_bytes_before = 0  # in this batch, and in the last
        self._earlier = deque[list[weakref.ref[np.ndarray]]]()  # what each of the last batches has handed out
        ForkingPickler.register(torch.Tensor, self._reduce)
        for kind in tv_tensors.TVTensor.__subclasses__():
            ForkingPickler.register(kind, _reduce_typed)

    def _reduce(self, tensor: torch.Tensor) -> Any:
        is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
        if is_plain and not tensor.requires_grad and not tensor.is_quantized:
            for block in self._blocks:
                if (
                    tensor.numel()
                    and 0 < (start := tensor.data_ptr() - block.address) < _HEADER_BYTES + block.size
                ):
                    block.times_sent += 1
                    return _borrowed, (
                        block.memory,
                        start,
                        tensor.dtype,
                        tuple(tensor.shape),
                        tensor.stride(),
                    )
            if tensor.nbytes < _LEAST_SHARED_BYTES and tensor.dtype in _OF_NUMPY and not tensor.is_shared():
                return _from_array, (tensor.numpy(),)  # in the message, which saves passing a file
        return reduce_tensor(tensor)

    def _take(self, size: int) -> _Block | None:
        """Returns a free block, or None if shared memory has run out."""
        self._taken += 1
        if fitting := [block for block in self._blocks if size <= block.size <= 4 * size and block.is_free]:
            return min(fitting, key=lambda block: block.size)
        with suppress(RuntimeError):
            self._blocks = [*self._blocks[1 - _MOST_BLOCKS :], _Block(size)]
            return self._blocks[-1]
        return None

    def start_batch(self, count: int) -> None:
        """Prepares rows for that many samples, and lets go of more free blocks than two batches take."""
        spare = [block for block in self._blocks if block.is_free][: -2 * self._taken or None]
        self._blocks = [block for block in self._blocks if block not in spare]
        self._rows, self._given_whole, self._count, self._taken = {}, [], count, 0
        self._ragged_bytes_before, self._ragged_bytes = self._ragged_bytes, 0
        self._earlier.append([])
        if len(self._earlier) > _BATCHES_UNTIL_SENT and any(
            user() is not None for user in self._earlier.popleft()
        ):
            self._lends_rows = False  # the user's code keeps results, each of which would hold a whole block

    def _piece(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _LEAST_SHARED_BYTES or not (self._lends_rows and self._count):
            return np.empty(shape, dtype)
        if self._heap is None or len(self._heap.rest) < size:
            expected = max(
                self._ragged_bytes_before - self._ragged_bytes, self._ragged_bytes_before // 4, 4 * size
            )
            if (block := self._take(1 << (expected - 1).bit_length())) is None:
                return np.empty(shape, dtype)
            self._heap = _Heap(block)
            self._earlier[-1].append(self._heap.user)
        self._ragged_bytes += size
        return self._heap.piece(size).view(dtype).reshape(shape)

    def start_sample(self) -> None:
        self._view = 0

    def row(self, shape: tuple[int, ...], dtype: type, is_next_view: bool) -> np.ndarray:
        """Returns memory for one image, in its place in the batch if that can be foreseen."""
        view, size = self._view, self._count * math.prod(shape) * np.dtype(dtype).itemsize
        self._view += is_next_view
        is_worth_it = (
            self._lends_rows
            and view < _MOST_VIEWS
            and size >= _LEAST_BYTES
            and view not in self._ragged_views
        )
        if view not in self._rows and is_worth_it and (block := self._take(size)):
            self._rows[view] = _Rows(block, self._count, shape, dtype)
            self._earlier[-1].append(self._rows[view].user)
        rows = self._rows.get(view)
        if rows and (rows.shape, rows.dtype) != (shape, dtype):
            self._ragged_views.add(view)
        if view in self._ragged_views:
            return self._piece(shape, dtype)
        if rows is None or rows.taken == self._count:
            return np.empty(shape, dtype)
        rows.taken += 1
        return rows.rows[rows.taken - 1]

    def whole(self, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        block = self._take(size) if size >= _LEAST_BYTES else None
        return block.use(size).view(dtype).reshape(shape) if block else np.empty(shape, dtype)

    def stacked(self, tensors: Sequence[Any], may_share: bool) -> torch.Tensor | None:
        """Returns the tensors as one batch in a block, or None if they are not worth one or do not stack.

        With `may_share`, tensors that are the rows of a block are not copied.
        """
        first = tensors[0]
        for tensor in tensors:
            if type(tensor) not in (torch.Tensor, tv_tensors.Image) or tensor.layout != torch.strided:
                return None
            if tensor.is_nested or tensor.requires_grad or tensor.is_quantized or not tensor.is_cpu:
                return None
            if (tensor.shape, tensor.dtype) != (first.shape, first.dtype):
                return None
        if (size := len(tensors) * first.nbytes) < _LEAST_BYTES:
            return None
        tensors = [
            tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor) for tensor in tensors
        ]
        shape = (len(tensors), *first.shape)
        for view, rows in self._rows.items():
            if may_share and rows.are(tensors):
                self._given_whole.append(self._rows.pop(view).user)
                return torch.from_numpy(rows.block.use(size)).view(first.dtype).view(shape)
        if (block := self._take(size)) is None:
            return None
        return self._stack(tensors, out=torch.from_numpy(block.use(size)).view(first.dtype).view(shape))

    def end_batch(self) -> bool:
        """Returns True if the batch shares memory with samples that the user's code has kept."""
        self._rows, self._heap = {}, None
        is_kept = any(user() is not None for user in self._given_whole)
        self._lends_rows &= not is_kept
        return is_kept
