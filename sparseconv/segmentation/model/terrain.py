"""Terrain features, which describe the land far around a point.

Points are float64, in voxels. Nearby points cannot tell the middle of a large roof from a car park.
The minimum-z raster can. It has the lowest point of each coarse cell, so it is small enough to take
in from far beyond a tile.
Saved models were trained on these features, so a change to one needs a new model format version.
"""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from ..data import grid
from ..data.grid import RASTER_CELL

_WINDOWS = (7, 21, 55)  # in cells
_PIT, _LEVEL = 5, 1.5  # A cell counts if two others in a square of 5 are within 1.5 of its height.
_STEP, _GAP = 3.3, 4  # A step is a change of this many voxels in height, within this many cells.
_STEP_RANGE = 40  # A cell is told of steps up to this many cells away.
_HALO, _BLOCK = max(_WINDOWS) + _PIT, 768  # in cells

REACH = _HALO * RASTER_CELL
FEATURES = len(_WINDOWS) + 2

Raster = NDArray[np.float32]  # It is infinite where there is no point.


def terrain_features(points: Tensor, minimum_z: Tensor | None = None) -> list[Tensor]:
    """Each point's height over the terrain of each window, and its shares of steps down and up.

    The terrain of a window is the classic ground filter's: a morphological opening, which removes
    whatever is narrower than the window.

    Args:
        minimum_z: points that include the lowest of each cell, here and within `REACH`. By
            default, the raster is made from `points` alone.
    """
    rows, index = grid.lowest(points)
    own = points.numpy()[rows]
    known = own if minimum_z is None else minimum_z.numpy()
    cells, known_cells = (
        np.floor(each[:, :2] / RASTER_CELL).astype(np.int64) for each in (own, known)
    )
    table = np.empty((FEATURES, len(own)), np.float32)
    blocks = grid.cells_of(torch.from_numpy((cells - cells.min(0)) / _BLOCK))[1].numpy()
    for block in np.split(blocks.argsort(), np.bincount(blocks).cumsum()[:-1]):
        low, high = cells[block].min(0) - _HALO, cells[block].max(0) + _HALO
        near = np.flatnonzero(((known_cells >= low) & (known_cells <= high)).all(1))
        corner, datum = known_cells[near].min(0), np.floor(np.median(own[block, 2]))
        raster = np.full(np.ptp(known_cells[near], axis=0) + 1, np.inf, np.float32)
        places = tuple((known_cells[near] - corner).T)
        np.minimum.at(raster, places, (known[near, 2] - datum).astype(np.float32))
        x, y = (cells[block] - corner).T
        table[:, block] = _described(raster)[:, x, y]
        table[: len(_WINDOWS), block] -= own[block, 2] - datum
    over_own = (points[:, 2] - torch.from_numpy(own[:, 2]).index_select(0, index)).float()
    *levels, down, up = (row.index_select(0, index) for row in torch.from_numpy(table))
    heights = [level.neg_().add_(over_own).nan_to_num_(0, 0, 0) for level in levels]
    return [*(each.abs().log1p_().copysign_(each).mul_(0.7) for each in heights), down, up]


def _described(raster: Raster) -> Raster:
    """[FEATURES, x, y]: each window's terrain, then the two shares of steps."""
    from scipy import ndimage

    minimum_z, terrains = _without_pits(raster), []
    for window in _WINDOWS:
        eroded = ndimage.minimum_filter(minimum_z, window, mode="constant", cval=np.inf)
        # A window counts only if there is a point at its middle.
        eroded[np.isinf(raster) | np.isinf(eroded)] = -np.inf
        terrains.append(ndimage.maximum_filter(eroded, window, mode="constant", cval=-np.inf))
    return np.stack([*terrains, *_steps(minimum_z)])


def _without_pits(raster: Raster) -> Raster:
    """Without the cells whose lowest point is alone at its level, as a false echo is."""
    around = sliding_window_view(np.pad(raster, _PIT // 2, constant_values=np.inf), raster.shape)
    with np.errstate(invalid="ignore"):
        level = sum(abs(shifted - raster) < _LEVEL for row in around for shifted in row)
    return np.where(level > 2, raster, np.inf)  # It counts itself.


def _steps(minimum_z: Raster) -> Raster:
    """[2, x, y]: twice the share of eight directions in which the first step is down, and is up.

    From a roof all lead down, from a yard all lead up, and on a cliff the two are even.
    """
    width = (
        minimum_z.shape[1] + _STEP_RANGE + 1
    )  # With a gap between rows, a direction is a stride.
    flat = np.pad(minimum_z, ((0, 0), (0, _STEP_RANGE + 1)), constant_values=np.inf).ravel()
    shares = np.zeros((2, len(flat)), np.float32)
    for stride in (1, width - 1, width, width + 1):
        lines = np.pad(flat, (0, -len(flat) % stride), constant_values=np.inf).reshape(-1, stride)
        for signs in _last_step(lines), _last_step(lines[::-1])[::-1]:
            signs = signs.ravel()[: len(flat)]
            shares += [signs > 0, signs < 0]
    return shares.reshape(2, -1, width)[:, :, : minimum_z.shape[1]] / np.float32(4)


def _last_step(lines: Raster) -> Raster:
    """The rise at the last step within range, on the way down each column to each cell, or zero."""
    place = np.arange(len(lines), dtype=np.int32)[:, None]
    latest = np.maximum.accumulate(np.where(np.isfinite(lines), place, 0))
    before = np.concatenate([latest[:1], latest[:-1]])
    with np.errstate(invalid="ignore"):
        rises = lines - np.take_along_axis(lines, before, 0)
    is_step = np.isfinite(rises) & (abs(rises) > _STEP) & (place - before <= _GAP)
    last = np.maximum.accumulate(np.where(is_step, place, -_STEP_RANGE - 1))
    return np.where(place - last <= _STEP_RANGE, np.take_along_axis(rises, last.clip(0), 0), 0)
