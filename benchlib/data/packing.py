"""netCDF's packed and missing values, as the CF conventions define them in sections 2.5.1 and 8.1."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

ATTRIBUTES = (
    "scale_factor", "add_offset", "_FillValue", "missing_value", "valid_range", "valid_min", "valid_max",
    "_Unsigned",
)  # fmt: skip


@dataclass(frozen=True)
class Packing:
    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[Any, ...] = ()  # these and `valid` are stored values, before scaling
    valid: tuple[Any, Any] = (-np.inf, np.inf)
    unsigned: bool = False

    @classmethod
    def of(cls, attributes: Mapping[str, Any], dtype: np.dtype) -> "Packing":
        if not attributes:
            return cls()
        unsigned = dtype.kind == "i" and attributes.get("_Unsigned") in ("true", b"true")

        def numbers(name: str) -> list[Any]:
            values = np.ravel(attributes.get(name, ()))
            if values.dtype.kind not in "iuf":
                return []
            if name not in ("scale_factor", "add_offset") and dtype.kind == "f":
                values = values.astype(dtype)  # 1e20 as a double equals no float32
            return list(_as_unsigned(values) if unsigned and values.dtype == dtype else values)

        lows, highs = numbers("valid_min") or [-np.inf], numbers("valid_max") or [np.inf]
        low, high = (numbers("valid_range") or [*lows, *highs])[:2]
        scale, offset = (numbers("scale_factor") or [1.0])[0], (numbers("add_offset") or [0.0])[0]
        missing = tuple(
            value for name in ("_FillValue", "missing_value") for value in numbers(name) if value == value
        )
        return cls(float(scale), float(offset), missing, (low, high), unsigned)

    def __bool__(self) -> bool:
        return self != Packing()

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        """Returns packed values as float64, with NaN for what is missing. Others stay as they are."""
        if not self:
            return stored
        stored = _as_unsigned(stored) if self.unsigned else stored
        missing = np.isin(stored, self.missing) | (stored < self.valid[0]) | (stored > self.valid[1])
        return np.where(missing, np.nan, stored.astype(np.float64) * self.scale + self.offset)


def _as_unsigned(values: np.ndarray) -> np.ndarray:
    return values.astype(f"u{values.dtype.itemsize}")
