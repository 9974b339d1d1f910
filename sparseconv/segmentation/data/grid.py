"""Counting and thinning points on a grid."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ... import checks
from ...backends import native
from ...functional import voxelize

# The world's grid starts here, in metres, so that no point stored in millimetres is on a border.
ORIGIN = -0.0045
# The sides of the cell that one point can stand for, in voxels.
_GRAIN = np.array([1 / 3, 1 / 3, 1 / 6])
RASTER_CELL = 4  # the side of a cell of the minimum-z raster, in voxels
MAX_EXTENT = checks.MAX_COORDINATE / 4  # of the points that a network takes at once, in voxels
_SPAN = checks.MAX_COORDINATE - 2**16

Points = NDArray[np.float64]  # [N, 3]
# The chosen rows, and for each point the position of its cell's row among those.
Choice = tuple[NDArray[np.int64], NDArray[np.int64]]


class Grid(NamedTuple):
    """A grid of voxels, which chooses one point in each of some cells.

    The choice does not depend on the points' order, nor on whether some were thinned before. It
    comes in an order that keeps near points near.
    """

    origin: float | NDArray[np.float64] = 0.0
    voxel_size: float = 1.0

    def in_voxels(self, points: Points) -> Tensor:
        given = torch.from_numpy(points)
        result = native.empty(given, *given.shape).copy_(given)
        return result.sub_(torch.as_tensor(self.origin, dtype=given.dtype)).div_(self.voxel_size)

    def thinned(self, points: Points, grain: float = 1) -> Choice:
        """The point nearest to the middle of each cell, which is `grain` times the finest."""
        return self._chosen(points, grain * _GRAIN, takes_lowest=False)

    def lowest(self, points: Points, side: float = RASTER_CELL) -> Choice:
        """The minimum-z raster: the lowest point in each square of so many voxels."""
        return self._chosen(points, np.array([side, side, math.inf]), takes_lowest=True)

    def count(self, points: Points, side: float = 1) -> int:
        """How many cubes of so many voxels hold points."""
        return len(self._chosen(points, np.full(3, side), takes_lowest=True)[0])

    def _chosen(self, points: Points, sides: NDArray[np.float64], takes_lowest: bool) -> Choice:
        given = torch.from_numpy(points if points.strides[1] == 8 else points.copy())
        rows, index = (native.empty(given, len(given), dtype=torch.int64) for _ in range(2))
        cells = np.broadcast_to(self.origin, 3).tolist(), (sides * self.voxel_size).tolist()
        count = native.call(native.module.thin, given, *cells, takes_lowest, rows, index)
        return rows[:count].numpy(), index.numpy()


def cells_of(places: Tensor, side: float = 1) -> tuple[int, Tensor]:
    """The number of cells that hold points, and each point's cell in the order first met.

    The grid repeats after a billion cells, so that no coordinate is too large for it.
    """
    places = places.contiguous()
    if len(places) and max(map(abs, places.aminmax())) >= _SPAN * side:
        places = places.remainder(_SPAN * side)
    cells, index = voxelize(places, places.new_empty(len(places), 1), side, reduce="first")
    return len(cells.coords), index


def density(counts: NDArray[Any], side: float) -> float:
    """The points to a unit of area around the median point, from those in each square cell."""
    counts = np.sort(counts)
    return float(counts[counts.cumsum().searchsorted(counts.sum() / 2)] / side**2)
