"""What the network is told of each point's surroundings. Points are float64, in voxel units.

None of it changes when a cloud is turned about the vertical or moved. Saved models were trained on
these features, so a change to one needs a new model format version.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import ops
from ..functional import sum_pool, voxelize
from ..tensor import SparseTensor

GRID = 96  # Every cell size here divides this.
_FLOOR_CELLS = (2, 8, 32)
_PLANE_CELLS = (2, 6)
_SHAPE_LEVELS = 2
HEIGHTS = 1 + len(_FLOOR_CELLS)
SURFACES = 5 * _SHAPE_LEVELS + len(_PLANE_CELLS)


def heights(points: Tensor) -> Tensor:
    """[N, HEIGHTS]: the depth below the highest point nearby, and heights above the lowest."""
    z = points[:, 2:]
    columns, index = voxelize(points[:, :2], torch.cat([z, -z], 1), 1.0, reduce="max")
    nearby = [_highest_nearby(columns, cell) for cell in _FLOOR_CELLS]
    extremes = torch.stack([nearby[0][:, 0], *(-each[:, 1] for each in nearby)], 1)
    return ops.take_rows(extremes, index).sub_(z).float().abs_()


def surfaces(points: Tensor) -> Tensor:
    """[N, SURFACES]: the shape of the points nearby, and the height over the local floor."""
    middle = points[:: len(points) // 1024 + 1].median(0).values  # A stray point cannot move it.
    points = points - middle.div(GRID).floor() * GRID  # So that squares stay exact.
    voxels, index = voxelize(points, _moments(points), 1.0, reduce="sum")
    shapes = []
    for level in range(_SHAPE_LEVELS):
        if level:
            voxels, parent = voxelize(
                voxels.coords[:, 1:].double(), voxels.features, 2, reduce="sum"
            )
            index = parent[index]
        shapes += _shape(points, _around(voxels), index, 2**level)
    return torch.cat([*shapes, *_over_floors(points)], 1)


def _highest_nearby(columns: SparseTensor, cell: int) -> Tensor:
    """The maximum over each column's cell in four grids half a cell apart, to hide the seams."""
    highest, places = columns.features, columns.coords[:, 1:].double()
    for origin in itertools.product((0, cell / 2), repeat=2):
        cells, index = voxelize(places, columns.features, cell, reduce="max", origin=origin)
        highest = highest.maximum(ops.take_rows(cells.features, index))
    return highest


def _moments(points: Tensor) -> Tensor:
    """1, x, y, z, xx, yy, zz, xy, yz, zx."""
    squares, products = points * points, points * points.roll(-1, 1)
    return torch.cat([points.new_ones(len(points), 1), points, squares, products], 1)


def _around(cells: SparseTensor) -> tuple[Tensor, Tensor, Tensor]:
    """From summed moments: the count, mean [3, N] and covariances [6, N] around each cell."""
    sums = sum_pool(cells, 3, 1, 1, target=cells).features.T.contiguous()
    means = sums[1:] / sums[0]
    mean = means[:3]
    return sums[0].float(), mean, (means[3:] - torch.cat([mean * mean, mean * mean.roll(-1, 0)]))


def _shape(
    points: Tensor, around: tuple[Tensor, Tensor, Tensor], index: Tensor, cell: int
) -> list[Tensor]:
    """Thickness, slope, breadth and count, and the point's height over the best plane.

    For a flat patch the adjugate of the covariance is near a multiple of the normal's outer
    product, and unlike an eigenvector it changes smoothly.
    """
    count, mean, (xx, yy, zz, xy, yz, zx) = around
    xx, yy, zz = (variance + 1e-4 * cell**2 for variance in (xx, yy, zz))
    along_x, along_y, along_z = yy * zz - yz * yz, xx * zz - zx * zx, xx * yy - xy * xy
    upward = torch.stack([xy * yz - yy * zx, xy * zx - xx * yz, along_z])
    trace, determinant = along_x + along_y + along_z, (upward * torch.stack([zx, yz, zz])).sum(0)
    thickness = (determinant / trace * (8 / cell) ** 2).clamp(min=1e-6).log() / 3
    breadth = trace / (xx + yy + zz) ** 2 * 6 - 1
    described = [thickness, along_z / trace * 2 - 1, breadth, count.log() / 2 - 1.5]
    height = _over_planes(points, mean, upward / trace, index)
    return [
        ops.take_rows(torch.stack(described, 1).float(), index),
        _soft(height * 10 / cell) / 1.5,
    ]


def _over_floors(points: Tensor) -> Iterator[Tensor]:
    """The height over a plane through the lowest points of nearby cells. It follows a slope."""
    lowest, index = points, torch.arange(len(points), device=points.device)
    for cell in _PLANE_CELLS:
        cells, parent = voxelize(lowest[:, :2], lowest[:, 2:], cell, reduce="first")
        lowest = lowest[ops.argmax_rows(-lowest[:, 2:], parent, len(cells.coords))[:, 0]]
        index = parent[index]
        _, mean, (xx, yy, _, xy, yz, zx) = _around(cells.with_features(_moments(lowest)))
        xx, yy = xx + 0.02 * cell**2, yy + 0.02 * cell**2
        upward = torch.stack([xy * yz - yy * zx, xy * zx - xx * yz, xx * yy - xy * xy])
        yield _soft(6 * _over_planes(points, mean, upward / upward[2], index)) / 2


def _over_planes(points: Tensor, through: Tensor, normal: Tensor, index: Tensor) -> Tensor:
    planes = torch.cat([normal, (through * normal).sum(0, keepdim=True)]).T.contiguous()
    (a, b, c, level), (x, y, z) = ops.take_rows(planes, index).T, points.T
    return (a * x).addcmul_(b, y).addcmul_(c, z).sub_(level).float()[:, None]


def _soft(values: Tensor) -> Tensor:
    """Linear near zero, and logarithmic beyond."""
    return (2 * values.abs()).log1p_().copysign_(values)
