"""A point cloud as the network sees it.

Saved models were trained on these features, so a change to one needs a new model format version.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..checks import MAX_COORDINATE
from ..functional import voxelize
from ..io import PointCloud

_FLOOR_CELLS = (2, 8, 32)  # in voxels
INTENSITY = 0  # Its column among the features.
FEATURES = 5 + len(_FLOOR_CELLS)


class Scene:
    """A cloud in voxel units from its own corner, its rows sorted along x for quick cropping.

    No feature depends on where the cloud lies, on absolute height or on a sensor's intensity scale.
    """

    def __init__(self, cloud: PointCloud, voxel_size: float) -> None:
        points = torch.from_numpy(cloud.points)
        self.order = points[:, 0].argsort(stable=True)  # each row's place in the cloud
        points = (points - points.amin(0)) / voxel_size
        if points.max() >= MAX_COORDINATE / 2:
            raise ValueError(
                f"a cloud is {float(points.max()):.3g} voxels of {voxel_size:g} across, and the "
                "limit is 2^29; use a larger voxel size"
            )
        self.features = _features(points, cloud)[self.order]  # float32 [N, FEATURES]
        self.points = points[self.order]  # float64 [N, 3]
        self._x = self.points[:, 0].contiguous()

    def rows_within(self, low: Sequence[float], high: Sequence[float]) -> Tensor:
        """The rows whose x and y are in [low, high)."""
        first, last = torch.searchsorted(self._x, self._x.new_tensor([low[0], high[0]])).tolist()
        y = self.points[first:last, 1]
        return first + ((y >= low[1]) & (y < high[1])).nonzero()[:, 0]


def _features(points: Tensor, cloud: PointCloud) -> Tensor:
    intensity, number, total = (
        torch.from_numpy(cloud.attributes[name].astype(np.float32))
        for name in ("intensity", "return_number", "number_of_returns")
    )
    bright = max(float(np.percentile(intensity, 90)), 1.0)
    ground_plan, z = points[:, :2], points[:, 2]
    heights = [z + _highest_nearby(ground_plan, -z, cell) for cell in _FLOOR_CELLS]
    depth = _highest_nearby(ground_plan, z, _FLOOR_CELLS[0]) - z
    columns = [
        (intensity / bright).clamp(max=2) * 2,
        (total > 1).float(),
        (number < total).float(),
        (number > 1).float(),
        *((2 * distance).log1p().float() / 2 for distance in (depth, *heights)),
    ]
    return torch.stack(columns, 1)


def _highest_nearby(ground_plan: Tensor, values: Tensor, cell: float) -> Tensor:
    """The maximum over each point's cell in four grids half a cell apart, which hides the seams."""
    highest = values
    for origin in itertools.product((0, cell / 2), repeat=2):
        cells, index = voxelize(ground_plan, values[:, None], cell, reduce="max", origin=origin)
        highest = highest.maximum(cells.features[index, 0])
    return highest
