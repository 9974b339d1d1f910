"""Where clouds lie in plan, and whether two of them cover the same ground."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .clouds import Columns

Box = NDArray[np.float64]  # [..., 2, 2]: the low and the high corner, in x and y

_CELLS = 32  # across a footprint, at most
_POINTS_A_CELL = 8  # on average, at least. With fewer, a footprint would have holes by chance.


class Places:
    """Of several clouds, which are named by their positions. A cloud is read only if it must be."""

    def __init__(self, clouds: Sequence[Columns]) -> None:
        self._clouds = clouds
        self._footprints: dict[int, _Footprint] = {}

    @cached_property
    def boxes(self) -> Box:
        return np.stack([_box_of(cloud) for cloud in self._clouds])

    def near(self, index: int, gap: float) -> list[int]:
        """The others whose boxes come within `gap` of its own.

        Boxes that share the origin are those of scans that each have their own sensor at zero.
        """
        has_zero = np.maximum(self.boxes[:, 0], -self.boxes[:, 1]).max(1) < 0
        is_near = (_overlap(self.boxes, self.boxes[index]) > -gap).all(1)
        is_near &= ~(has_zero & has_zero[index])
        return [at for at in np.flatnonzero(is_near).tolist() if at != index]

    def coincide(self, first: int, second: int) -> bool:
        """Whether half of one lies on the other.

        Boxes can only rule that out: those of two parcels overlap, and one stray point widens one.
        """
        boxes = self.boxes[[first, second]]
        if (_overlap(*boxes) < (boxes[:, 1] - boxes[:, 0]).min(0) / 2).any():
            return False
        one, other = self._footprint(first), self._footprint(second)
        return max(one.share_of(other), other.share_of(one)) >= 0.5

    def _footprint(self, index: int) -> "_Footprint":
        if index not in self._footprints:
            cloud = self._clouds[index]
            with suppress(OSError, ValueError):  # It is reported when its own turn comes.
                for _ in cloud.chunks():
                    pass
            self._footprints[index] = _Footprint(cloud.sample["points"][:, :2])
            cloud.drop_sample()
        return self._footprints[index]


class _Footprint:
    """The cells of a coarse grid that hold a cloud's points, and one of the points in each."""

    def __init__(self, points: NDArray[np.float64]) -> None:
        width = np.ptp(np.percentile(points, [1, 99], axis=0), axis=0).max() if len(points) else 0
        self._side = (width or 1) / np.clip(np.sqrt(len(points) / _POINTS_A_CELL), 1, _CELLS)
        self._cells, rows = np.unique(self._cells_of(points), return_index=True)
        self.points = points[rows]

    def share_of(self, other: "_Footprint") -> float:
        """How much of the other lies on this one."""
        is_covered = np.isin(self._cells_of(other.points), self._cells)
        return float(is_covered.sum() / max(len(is_covered), 1))

    def _cells_of(self, points: NDArray[np.float64]) -> NDArray[np.complex128]:
        """As complex numbers, so that a cell is one value."""
        x, y = np.floor(points / self._side).T
        return x + 1j * y


def _box_of(cloud: Columns) -> Box:
    """From its header or else its points. It is NaN, and so near nothing, if it has none."""
    box = np.full((2, 2), np.nan)
    try:
        bounds = cloud.source.bounds if cloud.source else None
        # Some sensors store a miss as a point at zero, which a header's bounds would take in.
        if bounds is not None and cloud.frame.kind == "plane" and bounds[:, :2].all():
            return cloud.frame.to_metres(bounds)[:, :2]
        for records in cloud.chunks():
            x, y, _ = records["points"].T
            if (is_hit := (x != 0) | (y != 0)).any():
                x, y = x[is_hit], y[is_hit]
                box = np.array(
                    [np.fmin(box[0], [x.min(), y.min()]), np.fmax(box[1], [x.max(), y.max()])]
                )
    except (OSError, ValueError):  # It is reported when its own turn comes.
        box[:] = np.nan
    cloud.drop_sample()
    return box


def _overlap(boxes: Box, box: Box) -> NDArray[np.float64]:
    """Along x and y. A gap is negative."""
    return np.minimum(boxes[:, 1], box[1]) - np.maximum(boxes[:, 0], box[0])
