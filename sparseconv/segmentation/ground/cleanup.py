"""Finding the ground points that stand metres above or below their surroundings.

csrc/survey/ground_filter.cpp has the method.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from ...backends import native
from ..data.grid import Grid
from ..tiling.engine import Tiling
from .surface import Floats, Surface

_CELL = 2  # in voxels. The filter judges the lowest point of each square of this side.
# A smooth patch is terrain if it is wider than this many metres, or than a tile's buffer.
_WIDEST = 24.0
_TREND_CELL = 0.75  # of that width
# In metres: how far under level ground a false echo is, and the relief that level ground may have.
_ECHO_DEPTH, _LEVEL = 2.0, 1.5


def outliers(ground: Floats, tiling: Tiling) -> NDArray[np.int8]:
    """For ground points in voxels: 1 for each that is too high, -1 if too low, and else zero."""
    result, metre = np.zeros(len(ground), np.int8), 1 / tiling.voxel_size
    if len(ground) == 0:
        return result
    rows, cells = Grid().lowest(ground, _CELL)
    is_echo = _are_false_echoes(ground[:, 2], ground.take(rows, 0), cells, metre)
    kept: slice | NDArray[np.bool_] = slice(None)
    if is_echo.any():
        result[is_echo], kept, ground = -1, ~is_echo, ground[~is_echo]
        rows, cells = Grid().lowest(ground, _CELL)

    lowest, widest = ground.take(rows, 0), min(_WIDEST, tiling.buffer) * metre
    table = np.c_[lowest, lowest[:, 2] - _trend(lowest, _TREND_CELL * widest)]
    table[:, :2] -= np.floor(table[0, :2])
    bounds = torch.from_numpy(np.empty((len(table), 2)))
    native.call(native.module.ground_bounds, torch.from_numpy(table), metre, widest, bounds)
    low, high = bounds.numpy().take(cells, 0).T
    result[kept] = (ground[:, 2] > high).astype(np.int8) - (ground[:, 2] < low)
    return result


def _are_false_echoes(
    z: Floats, lowest: Floats, cells: NDArray[np.int64], metre: float
) -> NDArray[np.bool_]:
    """Which points are scattered far under level ground, where they would hide it from the filter.

    Args:
        lowest, cells: the lowest point of each cell, and each point's cell.
    """
    tops, floors = lowest[:, 2].copy(), np.full(len(lowest), -np.inf)
    np.maximum.at(tops, cells, z)
    deep = np.flatnonzero(tops - lowest[:, 2] > _ECHO_DEPTH * metre)
    if len(deep):
        keys = np.floor(lowest[:, :2] / _CELL) @ [1, 1j]
        order = keys.argsort()
        wanted = keys[deep, None] + np.add.outer([-1, 0, 1], [-1j, 0, 1j]).ravel()
        around = order[keys[order].searchsorted(wanted).clip(max=len(keys) - 1)]
        exists = keys[around] == wanted
        around = np.where(exists, around, deep[:, None])
        is_level = (exists.sum(1) >= 6) & (np.ptp(tops[around], axis=1) < _LEVEL * metre)
        # True ground under a roof or a deck would be level too, so it would be in other cells.
        is_alike = abs(lowest[around, 2] - lowest[deep, 2:]) < _LEVEL / 3 * metre
        is_scattered = (is_alike & exists).sum(1) <= 2
        chosen = is_level & is_scattered
        floors[deep[chosen]] = tops[deep[chosen]] - _ECHO_DEPTH * metre
    return z < floors.take(cells)


def _trend(points: Floats, side: float) -> Floats:
    """At each point, the level of a surface through the lowest in each square of this side."""
    # A surface's limits suit vertices that are about `_CELL` apart, so x and y are shrunk to that.
    scaled = points * [_CELL / side, _CELL / side, 1]
    rows, _ = Grid().lowest(scaled, _CELL)
    return Surface(scaled.take(rows, 0)).at(scaled).z
