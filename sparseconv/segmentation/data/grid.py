"""Counting and thinning points on a grid."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ... import checks, ops
from ...functional import voxelize

# The world's grid starts here, in metres, so that no point stored in millimetres is on a border.
ORIGIN = -0.0045
# The sides of the cell that one point can stand for, in voxels.
GRAIN = torch.tensor([1 / 3, 1 / 3, 1 / 6], dtype=torch.float64)
RASTER_CELL = 4  # the side of a cell of the minimum-z raster, in voxels
MAX_EXTENT = checks.MAX_COORDINATE / 4  # of the points that a network takes at once, in voxels
_SPAN = checks.MAX_COORDINATE - 2**16


def cells_of(places: Tensor, side: float = 1) -> tuple[int, Tensor]:
    """The number of cells that hold points, and each point's cell in the order first met."""
    cells, index = _voxelized(places, side)
    return len(cells), index


def occupied(places: Tensor) -> Tensor:
    """The corner of each unit cell that holds points."""
    return _voxelized(places)[0][:, 1:].double()


def thinned(places: Tensor) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The row nearest to the middle of each unit cell, and each point's position among those.

    The choice does not depend on the points' order, nor on whether some were thinned before.
    """
    count, index = cells_of(places)
    unequal = places.new_tensor([[-1.0], [-1.01], [-1.03]])  # so that mirror images do not tie
    nearness = (places - places.floor()).sub_(0.5).square_() @ unequal
    return ops.argmax_rows(nearness, index, count)[:, 0].numpy(), index.numpy()


def lowest(points: Tensor, side: float = RASTER_CELL) -> tuple[NDArray[np.int64], Tensor]:
    """The minimum-z raster: the row of each cell's lowest point, and each point's cell."""
    count, index = cells_of(points[:, :2], side)
    return ops.argmax_rows(-points[:, 2:], index, count)[:, 0].numpy(), index


def density(counts: NDArray[Any], side: float) -> float:
    """The points to a unit of area around the median point, from those in each square cell."""
    counts = np.sort(counts)
    return float(counts[counts.cumsum().searchsorted(counts.sum() / 2)] / side**2)


def _voxelized(places: Tensor, side: float = 1) -> tuple[Tensor, Tensor]:
    """The grid repeats after a billion cells, so that no coordinate is too large for it."""
    places = places.contiguous()
    if len(places) and max(map(abs, places.aminmax())) >= _SPAN * side:
        places = places.remainder(_SPAN * side)
    cells, index = voxelize(places, places.new_empty(len(places), 1), side, reduce="first")
    return cells.coords, index
