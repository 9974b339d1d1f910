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


def separated(columns: fields.Columns) -> dict[str, NDArray[Any]]:
    """With red, green and blue in place of a packed field, unless those names are taken."""
    packed = packed_field(columns)
    if not packed or any(fields.find(columns, name) for name in fields.COLOURS):
        return dict(columns)
    parts = unpacked(columns[packed])
    if fields.plain(packed) == "rgba" and not fields.find(columns, "alpha"):
        parts["alpha"] = (columns[packed].view(np.uint32) >> 24).astype(np.uint8)
    return {name: values for name, values in columns.items() if name != packed} | parts


def in_eight_bits(columns: fields.Columns) -> dict[str, NDArray[Any]]:
    """With colours as PLY has them: uint8 named red, green and blue."""
    others, colours = _taken_out(columns)
    return others | {name: (values >> 8).astype(np.uint8) for name, values in colours.items()}


def in_sixteen_bits(columns: fields.Columns) -> dict[str, NDArray[Any]]:
    """With colours as LAS has them. Those that are uint16 already are left, however dark."""
    names = fields.find_all(columns, fields.COLOURS)
    if all(columns[name].dtype == np.uint16 for name in names):
        return dict(columns)
    others, colours = _taken_out(columns)
    return others | colours


def in_one_field(columns: fields.Columns) -> dict[str, NDArray[Any]]:
    """With colours as PCD has them: packed in `rgb`."""
    others, colours = _taken_out(columns)
    if not colours or any(fields.find(columns, name) for name in PACKED):
        return dict(columns)
    red, green, blue = (values.astype(np.uint32) >> 8 for values in colours.values())
    return others | {"rgb": red << 16 | green << 8 | blue}


def _taken_out(
    columns: fields.Columns,
) -> tuple[dict[str, NDArray[Any]], dict[str, NDArray[np.uint16]]]:
    """The other columns, and the three colours in 16 bits if there are such.

    Their depth is told from their values, since many LAS files keep 8-bit colour in 16 bits.
    """
    names = fields.find_all(columns, fields.COLOURS)
    channels = [columns[name] for name in names]
    if not names or any(v.ndim != 1 or v.dtype.kind not in "iuf" for v in channels):
        return dict(columns), {}
    if not all(((values >= 0) & (values <= 65535)).all() for values in channels):
        return dict(columns), {}
    brightest = max(values.max(initial=0) for values in channels)
    if brightest <= 1 and channels[0].dtype.kind == "f":
        factor = 65535.0
    else:
        factor = 256.0 if brightest <= 255 else 1.0  # LAS asks for 256 times an 8-bit value.
    deep = (np.rint(values.astype(np.float64) * factor).astype(np.uint16) for values in channels)
    others = {name: values for name, values in columns.items() if name not in names}
    return others, dict(zip(fields.COLOURS, deep, strict=True))
