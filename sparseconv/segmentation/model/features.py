"""Geometric features of each point's neighbourhood. Points are float64, in voxel units.

None of it changes when a cloud is turned about the vertical or moved. Saved models were trained on
these features, so a change to one needs a new model format version.

The surroundings are worked out once per voxel, as planes: a normal and a level, about the voxel's
corner. A point's features are then its heights over its voxel's planes.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import ops
from ...functional import sum_pool, voxelize
from ...tensor import SparseTensor

BLOCK = 2**14  # Points taken at a time, so that what is made of them stays in cache.
_GRID = 96  # Every cell size here divides this.
_HEIGHT_CELLS = (2, 8, 32)
_SUPPORT_CELL = (6, 6, 1)
_SUPPORT_VOXELS = 3  # An outlier voxel has fewer voxels in its cell and those around it.
_BRIGHTNESS_CELL = 16
_FAR = 2.0**32  # beyond any point
HEIGHTS = 1 + len(_HEIGHT_CELLS)


class Scales(NamedTuple):
    """The sides of the cells that covariances and ground planes are fitted in, in voxels."""

    shapes: tuple[int, ...] = (1, 2)
    planes: tuple[int, ...] = (2, 6)  # Each divides the next.
    ignores_outliers: bool = False

    @property
    def surfaces(self) -> int:
        return 5 * len(self.shapes) + len(self.planes)


class Surroundings:
    def __init__(self, points: Tensor, scales: Scales | None = None) -> None:
        self._scales = scales or Scales()
        middle = points[:: len(points) // 1024 + 1].median(0).values  # Outliers do not move it.
        self._points = points - middle.div(_GRID).floor() * _GRID  # So that squares stay exact.
        z = self._points[:, 2:]
        self._voxels, self._index = voxelize(self._points, torch.cat([z, -z], 1), 1, reduce="max")
        self._corners = self._voxels.coords[:, 1:].double()
        self._outliers = torch.zeros(len(self._corners), 1, dtype=torch.bool)
        if self._scales.ignores_outliers:
            self._outliers = self.neighbour_count(_SUPPORT_CELL) < _SUPPORT_VOXELS

    def neighbour_count(self, cell: tuple[int, int, int]) -> Tensor:
        """[voxels, 1]: how many voxels lie in each one's cell and the 26 around it."""
        ones = torch.ones(len(self._corners), 1)
        cells, index = voxelize(self._corners, ones, cell, reduce="sum")
        return sum_pool(cells, 3, 1, 1, target=cells).features.index_select(0, index)

    def per_point(self, values: Tensor) -> Tensor:
        """From a row for each voxel."""
        return values.index_select(0, self._index)

    def relative(self, values: Tensor) -> Tensor:
        """Each point's value over the geometric mean of the positive ones near it."""
        is_positive = (values > 0) & (values < torch.inf)
        terms = torch.stack([values.where(is_positive, 1).log_(), is_positive.float()], 1)
        sums = ops.sum_rows(terms, self._index, len(self._corners)).double()
        cells, index = _merged(self._voxels.with_features(sums), _BRIGHTNESS_CELL, "sum", 2)
        logs, counts = sum_pool(cells, 3, 1, 1, target=cells).features.T
        return values / self.per_point((logs / counts).exp().float().index_select(0, index))

    def heights(self) -> Iterator[Tensor]:
        """Blocks of [N, HEIGHTS]: depth below the highest point near, heights over the lowest.

        They are negative for an outlier beyond those points, and far below zero if none is near.
        """
        columns, index = self._columns()
        nearby = [_highest_nearby(columns, cell) for cell in _HEIGHT_CELLS]
        extremes = torch.stack([nearby[0][:, 0], *(-each[:, 1] for each in nearby)], 1)
        signs = torch.tensor([1.0] + [-1.0] * len(_HEIGHT_CELLS))
        for points, voxels in self._blocks():
            levels = extremes.index_select(0, index.index_select(0, voxels))
            yield levels.sub_(points[:, 2:]).float().mul_(signs)

    def beyond(self) -> Tensor:
        """[N, 2]: how far a point is over the highest and under the lowest surface far around.

        Both are zero where there are only outliers.
        """
        columns, index = self._columns()
        extremes = self.per_point(
            _highest_nearby(columns, max(_HEIGHT_CELLS)).index_select(0, index)
        )
        z = self._points[:, 2:]
        return (torch.cat([z, -z], 1) - extremes).masked_fill_(extremes == -_FAR, 0)

    def surfaces(self) -> Iterator[Tensor]:
        """Blocks of [N, surfaces]: the shapes of the points near, then heights over planes."""
        shapes, planes = zip(*self._shapes(), strict=True)
        described = torch.cat(shapes, 1)
        table = torch.stack(
            [self._about_corners(*each) for each in (*planes, *self._ground_planes())], 2
        )
        softening = torch.tensor([1 / 1.5] * len(shapes) + [1 / 2] * len(self._scales.planes))
        for points, voxels in self._blocks():
            x, y, z = (points - self._corners.index_select(0, voxels)).float()[:, :, None].unbind(1)
            a, b, c, level = table.index_select(0, voxels).unbind(1)
            over = level.addcmul(a, x).addcmul_(b, y).addcmul_(c, z)
            softened = over.abs().log1p_().copysign_(over).mul_(softening)  # linear near zero
            yield torch.cat([described.index_select(0, voxels), softened], 1)

    def _columns(self) -> tuple[SparseTensor, Tensor]:
        """The highest z and -z in each column of voxels, and each voxel's column."""
        counted = self._voxels.features.masked_fill(self._outliers, -_FAR)
        return _merged(self._voxels.with_features(counted), 1, "max", dimensions=2)

    def _blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self._points.split(BLOCK), self._index.split(BLOCK), strict=True)

    def _shapes(self) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor, Tensor]]]:
        """Per cell size: each voxel's thickness, slope, breadth and count, and the best plane.

        For a flat patch the adjugate of the covariance is near a multiple of the normal's outer
        product, and unlike an eigenvector it changes smoothly.
        """
        sums = ops.sum_rows(_moments(self._points), self._index, len(self._corners))
        voxels = self._voxels.with_features(sums)
        for cell in self._scales.shapes:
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

    def _ground_planes(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Planes through the lowest points of nearby cells, which follow a slope."""
        rows = ops.argmax_rows(-self._points[:, 2:], self._index, len(self._corners))[:, 0]
        lowest, index = self._points.index_select(0, rows), torch.arange(len(rows))
        outliers = self._outliers
        for cell in self._scales.planes:
            cells, parent = voxelize(lowest[:, :2], lowest[:, 2:], cell, reduce="first")
            depth = (-lowest[:, 2:]).masked_fill_(outliers, -_FAR)
            rows = ops.argmax_rows(depth, parent, len(cells.coords))[:, 0]
            lowest, outliers = lowest.index_select(0, rows), outliers.index_select(0, rows)
            index = parent.index_select(0, index)
            moments = _moments(lowest)
            moments[outliers[:, 0]] /= _FAR  # They count only where there is nothing else.
            _, mean, (xx, yy, _, xy, yz, zx) = _around(cells.with_features(moments))
            xx, yy = xx + 0.02 * cell**2, yy + 0.02 * cell**2
            upward = torch.stack([xy * yz - yy * zx, xy * zx - xx * yz, xx * yy - xy * xy])
            yield mean, upward / upward[2] * 12, index

    def _about_corners(self, through: Tensor, normal: Tensor, index: Tensor) -> Tensor:
        """float32 [voxels, 4], from a point and a normal [3, cells] and each voxel's cell."""
        at_origin = torch.stack([*normal, (normal * through).sum(0).neg_()], 1)
        planes = at_origin.index_select(0, index)
        for axis in range(3):
            planes[:, 3].addcmul_(planes[:, axis], self._corners[:, axis])
        return planes.float()


def large_empty(rows: int, columns: int, dtype: type[np.floating]) -> Tensor:
    """NumPy asks the system for huge pages, which are much quicker to fill than torch's."""
    return torch.from_numpy(np.empty((rows, columns), dtype))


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
    result = large_empty(len(points), 10, np.float64)
    for block, rows in zip(points.split(BLOCK), result.split(BLOCK), strict=True):
        products = block * block, block * block.roll(-1, 1)
        torch.cat([block.new_ones(len(block), 1), block, *products], 1, out=rows)
    return result


def _around(cells: SparseTensor) -> tuple[Tensor, Tensor, Tensor]:
    """From summed moments: the count, mean [3, N] and covariances [6, N] around each cell."""
    sums = sum_pool(cells, 3, 1, 1, target=cells).features.T.contiguous()
    mean, products = sums[1:].div_(sums[0]).split([3, 6])
    products[:3].addcmul_(mean, mean, value=-1)
    products[3:].addcmul_(mean, mean.roll(-1, 0), value=-1)
    return sums[0].float(), mean, products.float()
