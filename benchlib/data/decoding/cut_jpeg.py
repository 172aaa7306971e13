"""Finds JPEGs that end as they should, but lack part of their data. Decoders fill that in without a word."""

import io
import re
from itertools import product

import numpy as np
from PIL import Image

_START_OF_SCAN, _END = 0xDA, b"\xff\xd9"
_PROGRESSIVE_FRAME, _RESTART_INTERVAL = 0xC2, 0xDD
_HUFFMAN_FRAMES = (0xC0, 0xC1, _PROGRESSIVE_FRAME)
_SCAN = re.compile(rb"\xff\xda")
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_FILLER = bytes(range(1, 255)) * 4


def _segments(data: bytes) -> tuple[dict[int, bytes], int]:
    """Returns the header's segments by their markers, and where the first scan starts."""
    segments, at = {}, 2
    while 0 <= (at := data.find(b"\xff", at)) < len(data) - 3 and data[at + 1] != _START_OF_SCAN:
        if data[at + 1] in (0, 0xFF):  # padding
            at += 1
            continue
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        segments[data[at + 1]], at = data[at + 4 : end], end
    return segments, at


def _lacks_scans(data: bytes, start: int, components: int) -> bool:
    """Returns True unless the scans of a progressive JPEG give every bit of every coefficient."""
    lowest_bits: dict[tuple[int, int], int] = {}  # so far, by component and coefficient
    for scan in _SCAN.finditer(data, start, data.find(_END, start)):
        header = data[scan.end() + 3 : scan.end() + int.from_bytes(data[scan.end() : scan.end() + 2])]
        first, last, bits = header[-3:].ljust(3, b"\0")
        for key in product(header[:-3:2], range(first, min(last, 63) + 1)):
            if bits >> 4 != lowest_bits.get(key, 0):
                return True
            lowest_bits[key] = bits & 0x0F
    return len(lowest_bits) < 64 * components or any(lowest_bits.values())


def _lacks_restarts(data: bytes, start: int, frame: bytes, interval: int) -> bool:
    height, width, samplings = int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5]), frame[7::3]
    across, down = max(one >> 4 for one in samplings), max(one & 0x0F for one in samplings)
    units = -(-width // (8 * across)) * -(-height // (8 * down))
    return len(_RESTART.findall(data, start)) < (units - 1) // interval


def _lacks_markers(data: bytes) -> bool:
    segments, start = _segments(data)
    if frame := segments.get(_PROGRESSIVE_FRAME):
        return _lacks_scans(data, start, frame[5])
    frame = next((segments[marker] for marker in _HUFFMAN_FRAMES if marker in segments), b"")
    interval = int.from_bytes(segments.get(_RESTART_INTERVAL, b""))
    return bool(frame and interval) and _lacks_restarts(data, start, frame, interval)


def _is_filling(pixel: np.ndarray) -> bool:
    return bool((np.abs(pixel.astype(int) - 128) <= 1).all())


def may_be_cut(data: bytes, last_pixel: np.ndarray) -> bool:
    """Returns True if a decoded JPEG ends in the gray that decoders fill in, or lacks scans or restarts."""
    return _is_filling(last_pixel) or _lacks_markers(data)


def is_cut(data: bytes, image: Image.Image) -> bool:
    """Returns True if the decoder ran out of `data` while it made `image`."""
    if not may_be_cut(data, np.array(image.getpixel((image.width - 1, image.height - 1)))):
        return False
    segments, start = _segments(data)
    end = data.find(_END, start)
    # Without an end, the user has told Pillow to take truncated files. Arithmetic coding may end early.
    if end < 0 or not segments.keys() & _HUFFMAN_FRAMES:
        return False
    if _lacks_markers(data):
        return True
    # A whole picture stays the same whatever follows its data, and one that was cut does not.
    with Image.open(io.BytesIO(data[:end] + _FILLER + _END)) as padded:
        return padded.tobytes() != image.tobytes()
