"""Colours, which each format stores in its own way.

Many LAS files keep 8-bit colours in 16-bit fields. So the bit depth is inferred from the highest
value in all the files of a job, and a dark tile gets the same depth as its bright neighbour.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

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
    """Splits a packed field into red, green and blue, unless those exist with other values."""
    packed = packed_field(columns)
    if not packed:
        return dict(columns)
    others = {name: values for name, values in columns.items() if name != packed}
    if any(fields.find(columns, name) for name in fields.COLOURS):
        is_redundant = np.array_equal(_packed(columns), columns[packed].view(np.uint32))
        return others if is_redundant else dict(columns)
    parts = unpacked(columns[packed])
    if fields.plain(packed) == "rgba" and not fields.find(columns, "alpha"):
        parts["alpha"] = (columns[packed].view(np.uint32) >> 24).astype(np.uint8)
    return others | parts


def lacks_depth_type(columns: fields.Columns) -> bool:
    """Whether the colours' dtype does not give their bit depth, as when they come from text."""
    channels = _channels(columns).values()
    return any(values.dtype not in (np.uint8, np.uint16) for values in channels)


def brightest_of(columns: fields.Columns) -> float:
    """The highest value of any colour, or 0 if there are none."""
    return max((float(values.max(initial=0)) for values in _channels(columns).values()), default=0)


def narrowed(
    columns: fields.Columns, brightest: Callable[[], float] = float
) -> dict[str, NDArray[Any]]:
    """Casts uint16 colours to uint8 if every value fits, since viewers would show them black.

    Args:
        brightest: finds the brightest value in the other files of the same job.
    """
    wide = {name: v for name, v in _channels(columns).items() if v.dtype == np.uint16}
    if not wide or brightest_of(columns) > 255 or brightest() > 255:
        return dict(columns)
    return {**columns, **{name: values.astype(np.uint8) for name, values in wide.items()}}


def with_depth(
    columns: fields.Columns, brightest: float = 0, fractions: DTypeLike = np.uint8
) -> dict[str, NDArray[Any]]:
    """Casts colours of other dtypes to uint8 or uint16, and names them red, green and blue.

    Whole numbers of other types keep their values, and have 16 bits if any passes 255. Floats that
    would be rounded are also kept as they are, as original_red and so on.

    Args:
        brightest: the brightest such value in the other files of the same job.
        fractions: the type for floats from 0 to 1.
    """
    channels = _channels(columns)
    own, scale, originals = brightest_of(columns), 1, {}
    deepest = np.result_type(np.uint8, *channels.values())
    if lacks_depth_type(columns):
        is_whole = all(fields.holds(np.uint16, values) for values in channels.values())
        brightest = max(own, brightest) if is_whole or own > 1 else own
        deepest = np.dtype(np.uint16 if brightest > 255 else np.uint8)
        if brightest <= 1 and all(values.dtype.kind == "f" for values in channels.values()):
            deepest = np.dtype(fractions)
            scale = 256**deepest.itemsize - 1
    typed = {}
    for colour, values in zip(fields.COLOURS, channels.values(), strict=False):
        if values.dtype.kind == "f":
            exact = values.astype(np.float64) * scale
            if not np.allclose(values := np.rint(exact), exact, rtol=1e-6, atol=0):
                originals = {f"original_{name}": floats for name, floats in channels.items()}
        typed[colour] = values.astype(deepest)
    others = {name: values for name, values in columns.items() if name not in channels}
    fields.check_distinct([*others, *originals])
    return others | typed | originals


def in_sixteen_bits(columns: fields.Columns) -> dict[str, NDArray[Any]]:
    """Casts colours to uint16, with 8-bit values multiplied by 256 as LAS requires."""
    columns = with_depth(columns, fractions=np.uint16)
    shallow = {name: v for name, v in _channels(columns).items() if v.dtype == np.uint8}
    return columns | {name: values.astype(np.uint16) << 8 for name, values in shallow.items()}


def in_one_field(columns: fields.Columns) -> dict[str, NDArray[Any]]:
    """Packs colours into PCD's `rgb` field. 16-bit colours also keep their own fields."""
    if not _channels(columns) or any(fields.find(columns, name) for name in PACKED):
        return dict(columns)
    columns = with_depth(columns)
    shallow = [name for name in fields.COLOURS if columns[name].dtype == np.uint8]
    return {n: v for n, v in columns.items() if n not in shallow} | {"rgb": _packed(columns)}


def _packed(columns: fields.Columns) -> NDArray[Any]:
    """Packs the top eight bits of each colour. The result is empty if their depth is unknown."""
    channels = _channels(columns).values()
    if not channels or lacks_depth_type(columns):
        return np.empty(0, np.uint32)
    red, green, blue = (v.astype(np.uint32) >> 8 * (v.itemsize - 1) for v in channels)
    return red << 16 | green << 8 | blue


def _channels(columns: fields.Columns) -> dict[str, NDArray[Any]]:
    """Red, green and blue under their own spellings, if all are there and could be colours."""
    channels = {name: columns[name] for name in fields.find_all(columns, fields.COLOURS)}
    for values in channels.values():
        if values.ndim != 1 or values.dtype.kind not in "iuf":
            return {}
        if not 0 <= float(values.min(initial=0)) <= float(values.max(initial=0)) <= 65535:
            return {}
    return channels
