"""The step that changes colours, in place, with Pillow's arithmetic."""

import numpy as np

from benchlib.native.kernels import layout
from benchlib.native.kernels.call import Call, Result
from benchlib.native.kernels.pixels import after, blended, cut_to_level
from benchlib.native.kernels.simd import bytes_at, inlined, ints_at, kernel

_WORK_BYTES = 3 * 256 * 4  # that it may use after the canvas
_F = np.float32


@inlined
def _luminance(red: np.uint8, green: np.uint8, blue: np.uint8) -> np.int32:
    return np.int32(np.int32(red) * 19595 + np.int32(green) * 38470 + np.int32(blue) * 7471 + 0x8000) >> 16


@kernel
def _towards_gray(address: int, pixels: int, gray: np.float32, factor: np.float32) -> None:
    data = bytes_at(address)
    for i in range(3 * pixels):
        data[i] = blended(gray, data[i], factor)


@kernel
def _mean_luminance(address: int, pixels: int) -> np.float32:
    data, total = bytes_at(address), 0
    for i in range(pixels):
        total += _luminance(data[3 * i], data[3 * i + 1], data[3 * i + 2])
    return _F(int(total / pixels + 0.5))


@kernel
def _saturate(address: int, pixels: int, factor: np.float32) -> None:
    data = bytes_at(address)
    for i in range(pixels):
        red, green, blue = data[3 * i], data[3 * i + 1], data[3 * i + 2]
        gray = _F(np.int32(_luminance(red, green, blue)))
        data[3 * i] = blended(gray, red, factor)
        data[3 * i + 1] = blended(gray, green, factor)
        data[3 * i + 2] = blended(gray, blue, factor)


@inlined
def _from_hue(sixths: np.float32, most: np.float32, span: np.float32) -> np.uint8:
    sixths = sixths - _F(6) if sixths >= _F(6) else sixths
    share = sixths if sixths < _F(2) else _F(4) - sixths
    share = share if share < _F(1) else _F(1)
    return np.uint8(np.int32(most - span * (share if share > _F(0) else _F(0)) + _F(0.5)))


@kernel
def _turn_hue(address: int, pixels: int, steps: np.int32) -> None:
    """Turns the hue of pixels. Hue and saturation pass through 8 bits, as they do in Pillow."""
    data = bytes_at(address)
    for i in range(pixels):
        red, green, blue = np.int32(data[3 * i]), np.int32(data[3 * i + 1]), np.int32(data[3 * i + 2])
        most = max(red, green, blue)
        span = np.int32(most - min(red, green, blue))
        way = (
            green - blue
            if red == most
            else 2 * span + blue - red
            if green == most
            else 4 * span + red - green
        )
        way = np.int32(way + 6 * span if way < 0 else way)
        hue = np.int32(_F(way) * _F(42.5) / _F(max(span, np.int32(1))))
        saturation = np.int32(_F(span) * _F(255) / _F(max(most, np.int32(1))))
        sixths = _F(np.int32((hue + steps) & 255)) * _F(6 / 255)
        top, depth = _F(most), _F(most) * _F(saturation) * _F(1 / 255)
        data[3 * i] = _from_hue(sixths + _F(5), top, depth)
        data[3 * i + 1] = _from_hue(sixths + _F(3), top, depth)
        data[3 * i + 2] = _from_hue(sixths + _F(1), top, depth)


@kernel
def _by_level(address: int, count: int, operation: int, amount: float) -> None:
    data = bytes_at(address)
    if operation == layout.POSTERIZE:
        mask = np.uint8(0xFF00 >> min(max(int(amount), 0), 8) & 0xFF)
        for i in range(count):
            data[i] &= mask
    elif operation == layout.SOLARIZE_ADD:
        more = np.uint8(int(amount))  # at most 128
        for i in range(count):
            data[i] = np.uint8(data[i] + more) if data[i] < 128 else data[i]
    elif amount <= 255:  # inverting is solarising from 0
        threshold = np.uint8(int(np.ceil(max(amount, 0.0))))
        for i in range(count):
            data[i] = data[i] if data[i] < threshold else np.uint8(255 - data[i])


@inlined
def _stretch(table: int, low: int, high: int) -> None:
    scale = 255.0 / (high - low)
    for level in range(256):
        ints_at(table)[level] = min(max(int(level * scale - low * scale), 0), 255)


@inlined
def _equalise(table: int, step: int) -> None:
    counts, below = ints_at(table), step // 2
    for level in range(256):
        counts[level], below = min(below // step, 255), below + counts[level]


@kernel
def _by_histogram(address: int, pixels: int, equalises: bool, tables: int) -> None:
    data, entries = bytes_at(address), ints_at(tables)
    for level in range(3 * 256):
        entries[level] = 0
    for i in range(0, 3 * pixels, 3):
        for channel in range(3):
            entries[256 * channel + data[i + channel]] += 1
    for table in range(tables, tables + _WORK_BYTES, 1024):  # each histogram becomes its look-up table
        counts, low, high = ints_at(table), 0, 255
        while not counts[low]:
            low += 1
        while not counts[high]:
            high -= 1
        step = (pixels - counts[high]) // 255
        if equalises and step:
            _equalise(table, step)
        elif equalises or low == high:
            _stretch(table, np.int64(0), np.int64(255))
        else:
            _stretch(table, low, high)
    for i in range(0, 3 * pixels, 3):
        for channel in range(3):
            data[i + channel] = entries[256 * channel + data[i + channel]]


@kernel
def _scale_hsv(address: int, pixels: int, is_value: bool, gain: np.float32) -> None:
    """Multiplies HSV's saturation or value, as far as it can go, and keeps the other two."""
    data, tiny = bytes_at(address), _F(1e-6)
    for i in range(pixels):
        red, green, blue = _F(data[3 * i]), _F(data[3 * i + 1]), _F(data[3 * i + 2])
        high, low = max(red, green, blue), min(red, green, blue)
        factor = min(gain, (_F(255) if is_value else high) / max(high if is_value else high - low, tiny))
        start = _F(0.5) if is_value else high - high * factor + _F(0.5)
        data[3 * i] = cut_to_level(start + red * factor)
        data[3 * i + 1] = cut_to_level(start + green * factor)
        data[3 * i + 2] = cut_to_level(start + blue * factor)


@kernel
def run(call: Call, change: float, amount: float) -> Result:
    canvas, operation = call.canvas, int(change)
    if after(canvas) + _WORK_BYTES > call.end:
        return after(canvas) + _WORK_BYTES, canvas
    address, pixels = canvas.address, canvas.height * canvas.width
    if operation == layout.BRIGHTNESS:
        _towards_gray(address, pixels, _F(0), _F(amount))
    elif operation == layout.CONTRAST:
        _towards_gray(address, pixels, _mean_luminance(address, pixels), _F(amount))
    elif operation == layout.SATURATION or operation == layout.GRAY:  # whose amount is 0
        _saturate(address, pixels, _F(amount))
    elif operation == layout.HUE:
        _turn_hue(address, pixels, np.int32(amount * 255))
    elif operation == layout.HSV_SATURATION or operation == layout.HSV_VALUE:
        _scale_hsv(address, pixels, operation == layout.HSV_VALUE, _F(amount))
    elif operation == layout.AUTOCONTRAST or operation == layout.EQUALIZE:
        _by_histogram(address, pixels, operation == layout.EQUALIZE, after(canvas))
    else:
        _by_level(address, 3 * pixels, operation, amount)
    return layout.DONE, canvas
