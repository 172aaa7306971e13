"""Decides when a stand-in may take the place of an array or a tensor, and undoes that where it shows.

Unlike an undecoded image of Pillow's, a stand-in is not the real thing: `type` tells them apart, and C code
may refuse one. So they are handed out only after a sample has shown that its images go to a transform and
are not kept. While one is in use, the user's code is traced. If it may have noticed, the sample is made
again with real images, and so are all after it.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch

from benchlib.compiled.context import Context, users_line
from benchlib.compiled.undecoded.arrays import UndecodedArray, Watcher
from benchlib.compiled.undecoded.tensors import UndecodedTensor
from benchlib.transforms.pipeline_generators import is_users

_KINDS = (UndecodedArray, UndecodedTensor)
_ENOUGH_TO_JUDGE = 16  # samples


class _Noticed(BaseException):
    """Ends a sample in which a stand-in has shown. The user's `except Exception` does not catch it."""


def _asks_for_types(frame: FrameType) -> bool:
    if "type" not in frame.f_code.co_names:
        return False
    return not str(frame.f_globals.get("__name__")).startswith(("benchlib.", "torch.", "numpy.", "PIL."))


def _holds_stand_in(frame: FrameType) -> bool:
    return any(type(value) in _KINDS for value in frame.f_locals.values())


def _without_stand_ins(value: Any) -> Any:
    """Returns the value with real images in place of stand-ins. A container that holds none stays."""
    if type(value) in _KINDS:
        return value.decoded()
    if not isinstance(value, dict | list | tuple):
        return value
    old = dict(value.items() if isinstance(value, dict) else enumerate(value))
    new = {key: _without_stand_ins(part) for key, part in old.items()}
    if all(new[key] is old[key] for key in old):
        return value
    if isinstance(value, dict):
        value.update(new)
        return value
    return type(value)(*new.values()) if hasattr(value, "_fields") else type(value)(new.values())


class StandIns(Watcher):
    """The stand-ins of one worker process."""

    def __init__(self, context: Context) -> None:
        self._context, self._thread = context, threading.get_ident()
        self._images: list[weakref.ref[Any]] = []  # real or not, that this sample has opened or transformed
        self._kept: list[weakref.ref[Any]] = []  # stand-ins that earlier samples have left behind
        self._outermost: FrameType | None = None  # the frame that runs the sample
        self._is_proven = self._is_ruled_out = self._is_noticed = self._is_transformed = False
        self._is_tracing = self._is_decoded = False
        self._samples = self._samples_decoded = 0

    def _rule_out(self, reason: str) -> None:
        self._is_ruled_out = True
        self._context.note(f"Decoding: in full, since {reason}")

    def _frames_of_sample(self) -> Iterator[FrameType]:
        frame = sys._getframe(1).f_back
        while frame and frame is not self._outermost:
            yield frame
            frame = frame.f_back

    @property
    def are_allowed(self) -> bool:
        """Whether the code that is running may be given a stand-in."""
        if self._is_ruled_out or not self._is_proven or self._outermost is None:
            return False
        if threading.get_ident() != self._thread or (sys.gettrace() and not self._is_tracing):
            return False
        for frame in self._frames_of_sample():
            if _asks_for_types(frame) and is_users(frame.f_globals.get("__name__")):
                self._rule_out(f"{frame.f_code.co_name} uses type(). Use isinstance there")
        return not self._is_ruled_out

    def watch(self, image: Any) -> Any:
        """Returns a real image, and remembers to look whether it outlives the sample."""
        is_on_trial = self._outermost and not self._is_proven and not self._is_ruled_out
        if is_on_trial and isinstance(image, np.ndarray | torch.Tensor):
            self.made(image)
        return image

    def made(self, stand_in: Any) -> None:
        self._images.append(weakref.ref(stand_in))
        if self._outermost and threading.get_ident() == self._thread and not sys.gettrace():
            self._start_tracing()

    def decoded(self, opener: str) -> None:
        self._is_decoded = True
        self._context.note_decoded(opener)

    def run_transform(self, image: Any, transform: Callable[[], Any]) -> Any:
        """Returns what a compiled transform gives. It shows no stand-in to other code, so needs no trace."""
        if threading.get_ident() != self._thread or self._outermost is None:
            return transform()
        self._is_transformed = True
        self.watch(image)
        outermost, self._outermost = self._outermost, None
        if self._is_tracing:
            sys.settrace(None)
        try:
            return transform()
        finally:
            self._outermost = outermost
            if self._is_tracing:
                sys.settrace(self._on_call)

    def _start_tracing(self) -> None:
        self._is_tracing = True
        for frame in self._frames_of_sample():
            frame.f_trace, frame.f_trace_lines = self._on_event, False
        sys.settrace(self._on_call)

    def _notice(self, reason: str) -> None:
        self._rule_out(reason)
        if any(type(image()) in _KINDS for image in (*self._images, *self._kept)):
            self._is_noticed = True
            raise _Noticed

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._kept and all(image() is None for image in self._images):
            sys.settrace(None)
            self._is_tracing = False
            return None
        if _asks_for_types(frame) and (is_users(frame.f_globals.get("__name__")) or _holds_stand_in(frame)):
            self._notice(f"{frame.f_code.co_name} uses type(). Use isinstance there")
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            kind, error, _ = argument
            is_refusal = kind.__module__ == "cv2" or (issubclass(kind, TypeError) and _holds_stand_in(frame))
            if kind is not _Noticed and (is_refusal or "Undecoded" in str(error)):
                self._notice(f"{users_line()} needs a real array")
        return self._on_event

    def _traced(self, make: Callable[[], Any]) -> Any:
        self._outermost, self._is_noticed = sys._getframe(), False
        try:
            if self._kept and not sys.gettrace():
                self._start_tracing()
            return make()
        except BaseException:
            if not self._is_noticed:
                raise
            return None
        finally:
            if self._is_tracing:
                sys.settrace(None)
            self._outermost, self._is_tracing = None, False

    def sample(self, make: Callable[[], Any]) -> Any:
        """Returns what `make` gives, without any stand-in. It may call it a second time."""
        self._images, self._is_transformed, self._is_decoded = [], False, False
        sample = self._traced(make)
        if self._is_noticed:
            return make()
        if not self._images and not self._kept:
            return sample
        if alive := [image for image in self._images if image() is not None]:
            self._rule_out("the image is kept, or returned as it is")
        self._kept = [image for image in (*self._kept, *alive) if type(image()) in _KINDS]
        self._is_proven |= self._is_transformed
        self._samples += 1
        self._samples_decoded += self._is_decoded
        is_no_use = 2 * self._samples_decoded > self._samples or not self._is_proven
        self._is_ruled_out |= is_no_use and self._samples >= _ENOUGH_TO_JUDGE
        return _without_stand_ins(sample) if self._kept else sample
