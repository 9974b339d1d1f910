"""The surface through the points that are ground, to measure heights from."""

import torch
from torch import Tensor

from .. import ops
from ..functional import sum_pool, voxelize
from .features import merged, moments

_LEVELS = 9  # of cells, each twice as wide as the last
_COARSER = 0.02  # what the next level's plane counts for, in points


def heights_over_ground(points: Tensor, is_ground: Tensor) -> Tensor:
    """For float64 points in voxels. It is NaN where there is no ground for hundreds of voxels.

    Each column of voxels has the best plane through the ground in it and around it. Where there is
    little or none, the plane of a cell twice as wide fills in, and so on.
    """
    middle = points[:: len(points) // 1024 + 1].median(0).values
    points = points - middle.div(2**_LEVELS).round() * 2**_LEVELS  # So that squares stay exact.
    cells, column = voxelize(points[:, :2], points[:, 2:], 1, reduce="first")
    rows = is_ground.nonzero()[:, 0]
    terms = moments(points.index_select(0, rows))
    cells = cells.with_features(ops.sum_rows(terms, column[rows], len(cells.coords)))

    levels = []  # each cell's sums with those around it, and its cell at the next level
    for _ in range(_LEVELS):
        sums = sum_pool(cells, 3, 1, 1, target=cells).features
        cells, parent = merged(cells, 2, "sum", dimensions=2)
        levels.append((sums, parent))
    means = torch.zeros_like(cells.features)
    for sums, parent in reversed(levels):
        sums = sums + _COARSER * means[parent]
        means = sums / sums[:, :1].clamp(min=1e-9)

    present, x, y, z, xx, yy, _, xy, yz, zx = means.T
    xx, yy, xy = xx - x * x + 1e-6, yy - y * y + 1e-6, xy - x * y
    yz, zx, determinant = yz - y * z, zx - z * x, xx * yy - xy * xy
    along_x, along_y = (yy * zx - xy * yz) / determinant, (xx * yz - xy * zx) / determinant
    level = (z - along_x * x - along_y * y).masked_fill_(present == 0, torch.nan)
    along_x, along_y, level = (each.index_select(0, column) for each in (along_x, along_y, level))
    return points[:, 2] - level.addcmul_(along_x, points[:, 0]).addcmul_(along_y, points[:, 1])
