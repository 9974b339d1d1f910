"""What the network is told of each point's surroundings. Points are float64, in voxel units.

None of it changes when a cloud is turned about the vertical or moved. Saved models were trained on
these features, so a change to one needs a new model format version.

The surroundings are worked out once per voxel, as planes: a normal and a level, about the voxel's
corner. A point's features are then its heights over its voxel's planes.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import ops
from ..functional import sum_pool, voxelize
from ..tensor import SparseTensor

BLOCK = 2**14  # Points taken at a time, so that what is made of them stays in cache.
_GRID = 96  # Every cell size here divides this.
_FLOOR_CELLS = (2, 8, 32)
_PLANE_CELLS = (2, 6)
_SHAPE_CELLS = (1, 2)
HEIGHTS = 1 + len(_FLOOR_CELLS)
SURFACES = 5 * len(_SHAPE_CELLS) + len(_PLANE_CELLS)


class Surroundings:
    def __init__(self, points: Tensor) -> None:
        middle = points[:: len(points) // 1024 + 1].median(0).values  # No stray point moves it.
        self._points = points - middle.div(_GRID).floor() * _GRID  # So that squares stay exact.
        z = self._points[:, 2:]
        self._voxels, self._index = voxelize(self._points, torch.cat([z, -z], 1), 1, reduce="max")
        self._corners = self._voxels.coords[:, 1:].double()

    def heights(self) -> Iterator[Tensor]:
        """Blocks of [N, HEIGHTS]: depth below the highest point near, heights over the lowest."""
        columns, index = _merged(self._voxels, 1, "max", dimensions=2)
        nearby = [_highest_nearby(columns, cell) for cell in _FLOOR_CELLS]
        extremes = torch.stack([nearby[0][:, 0], *(-each[:, 1] for each in nearby)], 1)
        for points, voxels in self._blocks():
            levels = extremes.index_select(0, index.index_select(0, voxels))
            yield levels.sub_(points[:, 2:]).float().abs_()

    def surfaces(self) -> Iterator[Tensor]:
        """Blocks of [N, SURFACES]: the shapes of the points near, then heights over four planes."""
        shapes, planes = zip(*self._shapes(), strict=True)
        described = torch.cat(shapes, 1)
        table = torch.stack([self._about_corners(*each) for each in (*planes, *self._floors())], 2)
        softening = torch.tensor([1 / 1.5] * len(_SHAPE_CELLS) + [1 / 2] * len(_PLANE_CELLS))
        for points, voxels in self._blocks():
            x, y, z = (points - self._corners.index_select(0, voxels)).float()[:, :, None].unbind(1)
            a, b, c, level = table.index_select(0, voxels).unbind(1)
            over = level.addcmul(a, x).addcmul_(b, y).addcmul_(c, z)
            softened = over.abs().log1p_().copysign_(over).mul_(softening)  # linear near zero
            yield torch.cat([described.index_select(0, voxels), softened], 1)

    def _blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self._points.split(BLOCK), self._index.split(BLOCK), strict=True)

    def _shapes(self) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor, Tensor]]]:
        """Per cell size: each voxel's thickness, slope, breadth and count, and the best plane.

        For a flat patch the adjugate of the covariance is near a multiple of the normal's outer
        product, and unlike an eigenvector it changes smoothly.
        """
        sums = ops.sum_rows(_moments(self._points), self._index, len(self._corners))
        voxels = self._voxels.with_features(sums)
        for cell in _SHAPE_CELLS:
            cells, index = (
                _merged(voxels, cell, "sum") if cell > 1 else (voxels, torch.arange(len(sums)))
            )
            count, mean, (xx, yy, zz, xy, yz, zx) = _around(cells)
            xx, yy, zz = (variance + 1e-4 * cell**2 for variance in (xx, yy, zz))
            flat = xx * yy - xy * xy
            upward = torch.stack([xy * yz - yy * zx, xy * zx - xx * yz, flat])
            trace = yy * zz - yz * yz + xx * zz - zx * zx + flat
            determinant = upward[0] * zx + upward[1] * yz + flat * zz
            thickness = (determinant / trace * (8 / cell) ** 2).clamp(min=1e-6).log() / 3
            breadth = trace / (xx + yy + zz) ** 2 * 6 - 1
            shape = torch.stack(
                [thickness, flat / trace * 2 - 1, breadth, count.log() / 2 - 1.5], 1
            )
            yield shape.index_select(0, index), (mean, upward / trace * 20 / cell, index)

    def _floors(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Planes through the lowest points of nearby cells, which follow a slope."""
        rows = ops.argmax_rows(-self._points[:, 2:], self._index, len(self._corners))[:, 0]
        lowest, index = self._points.index_select(0, rows), torch.arange(len(rows))
        for cell in _PLANE_CELLS:
            cells, parent = voxelize(lowest[:, :2], lowest[:, 2:], cell, reduce="first")
            lowest = lowest[ops.argmax_rows(-lowest[:, 2:], parent, len(cells.coords))[:, 0]]
            index = parent.index_select(0, index)
            _, mean, (xx, yy, _, xy, yz, zx) = _around(cells.with_features(_moments(lowest)))
            xx, yy = xx + 0.02 * cell**2, yy + 0.02 * cell**2
            upward = torch.stack([xy * yz - yy * zx, xy * zx - xx * yz, xx * yy - xy * xy])
            yield mean, upward / upward[2] * 12, index

    def _about_corners(self, through: Tensor, normal: Tensor, index: Tensor) -> Tensor:
        """float32 [voxels, 4], from a point and a normal [3, cells] and each voxel's cell."""
        planes = torch.cat([normal.T, through.T], 1).index_select(0, index)
        level = planes[:, 3:].sub_(self._corners).mul_(planes[:, :3]).sum(1).neg_()
        planes[:, 3] = level
        return planes[:, :4].float()


def _merged(
    cells: SparseTensor, size: int, reduce: str, dimensions: int = 3
) -> tuple[SparseTensor, Tensor]:
    places = cells.coords[:, 1 : 1 + dimensions].double()
    return voxelize(places, cells.features, size, reduce=reduce)


def _highest_nearby(columns: SparseTensor, cell: int) -> Tensor:
    """The maximum over each column's cell in four grids half a cell apart, to hide the seams."""
    highest, places = columns.features, columns.coords[:, 1:].double()
    for origin in itertools.product((0, cell / 2), repeat=2):
        cells, index = voxelize(places, columns.features, cell, reduce="max", origin=origin)
        highest = highest.maximum(cells.features.index_select(0, index))
    return highest


def _moments(points: Tensor) -> Tensor:
    """1, x, y, z, xx, yy, zz, xy, yz, zx."""
    result = points.new_empty(len(points), 10)
    for block, rows in zip(points.split(BLOCK), result.split(BLOCK), strict=True):
        x, y, z = axes = block.T.contiguous()
        rows.copy_(torch.stack([torch.ones_like(x), *axes, *(axes * axes), x * y, y * z, z * x]).T)
    return result


def _around(cells: SparseTensor) -> tuple[Tensor, Tensor, Tensor]:
    """From summed moments: the count, mean [3, N] and covariances [6, N] around each cell."""
    sums = sum_pool(cells, 3, 1, 1, target=cells).features.T.contiguous()
    mean, products = sums[1:].div_(sums[0]).split([3, 6])
    products[:3].addcmul_(mean, mean, value=-1)
    products[3:].addcmul_(mean, mean.roll(-1, 0), value=-1)
    return sums[0].float(), mean, products.float()
