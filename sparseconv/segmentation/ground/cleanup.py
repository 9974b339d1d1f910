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
_WIDEST = (
    24.0  # in metres. A smooth patch that is wider, or wider than a tile's buffer, is terrain.
)
_TREND_CELL = 0.75  # of that width


def outliers(ground: Floats, tiling: Tiling) -> NDArray[np.int8]:
    """For ground points in voxels: 1 for each that is too high, -1 if too low, and else zero."""
    if len(ground) == 0:
        return np.zeros(0, np.int8)
    widest = min(_WIDEST, tiling.buffer) / tiling.voxel_size
    rows, cells = Grid().lowest(ground, _CELL)
    lowest = ground.take(rows, 0)
    table = np.c_[lowest, lowest[:, 2] - _trend(lowest, _TREND_CELL * widest)]
    table[:, :2] -= np.floor(table[0, :2])
    bounds = torch.empty(len(table), 2, dtype=torch.float64)
    metre = 1 / tiling.voxel_size
    native.call(native.module.ground_bounds, torch.from_numpy(table), metre, widest, bounds)
    low, high = bounds.numpy().take(cells, 0).T
    return (ground[:, 2] > high).astype(np.int8) - (ground[:, 2] < low)


def _trend(points: Floats, side: float) -> Floats:
    """At each point, the level of a surface through the lowest in each square of this side."""
    scaled = points * [_CELL / side, _CELL / side, 1]  # A surface expects cells of about this size.
    rows, _ = Grid().lowest(scaled, _CELL)
    return Surface(scaled.take(rows, 0)).at(scaled).z
