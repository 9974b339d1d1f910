"""Colours, which each format stores in its own way."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import fields

PACKED = ("rgb", "rgba")  # PCL's names for 0xAARRGGBB, held in a float32 or a uint32


def packed_field(columns: fields.Columns) -> str | None:
    """The field that holds all three colours in four bytes, if there is one."""
    names = (fields.find(columns, name) for name in PACKED)
    return next((n for n in names if n and columns[n].ndim == 1 and columns[n].itemsize == 4), None)


def unpacked(values: NDArray[Any]) -> dict[str, NDArray[np.uint8]]:
    """Red, green and blue, from a packed field."""
    shifts = zip(fields.COLOURS, (16, 8, 0), strict=True)
    return {name: (values.view(np.uint32) >> shift).astype(np.uint8) for name, shift in shifts}
