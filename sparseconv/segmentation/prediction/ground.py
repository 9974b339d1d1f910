"""The surface through the points that are ground, to measure heights from."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...functional import voxelize

_CELL = 2  # The ground in a square of this side is one corner of the surface.
_FARTHEST = 512
_SLIVER = 0.25  # the sine of a triangle's widest angle, under which it is too flat to trust

Floats = NDArray[np.float64]


def heights_over_ground(points: Tensor, is_ground: Tensor) -> Floats:
    """For float64 points in voxels. The ground's own are zero, and those far from any are NaN.

    The surface is the ground's Delaunay triangulation. Beyond its hull, and in the slivers along
    the hull, it has the level of the nearest ground.
    """
    from scipy.spatial import KDTree

    heights, rows = np.zeros(len(points)), np.flatnonzero(~is_ground.numpy())
    if len(rows) in (0, len(points)):
        return heights if len(rows) == 0 else heights + np.nan
    ground = points[is_ground]
    middle = ground[:: len(ground) // 1024 + 1].median(0).values.div(_CELL).floor() * _CELL
    ground, others = ground - middle, points.numpy()[rows] - middle.numpy()
    corners = voxelize(ground[:, :2], ground, _CELL)[0].features.numpy()

    levels = _triangulated(corners, others[:, :2])
    if len(beyond := np.flatnonzero(np.isnan(levels))):
        tree = KDTree(corners[:, :2], balanced_tree=False, compact_nodes=False)
        _, nearest = tree.query(others[beyond, :2], distance_upper_bound=_FARTHEST)
        levels[beyond] = np.append(corners[:, 2], np.nan)[nearest]
    heights[rows] = others[:, 2] - levels
    return heights


def _triangulated(corners: Floats, places: Floats) -> Floats:
    """The surface's level at each place, or NaN if that is in no sound triangle."""
    from scipy.spatial import Delaunay, QhullError
    from threadpoolctl import threadpool_limits

    try:
        mesh = Delaunay(corners[:, :2])
    except QhullError:  # The ground is a line, or less.
        return np.full(len(places), np.nan)
    first, second, third = (corners[index] for index in mesh.simplices.T)
    sides = np.stack([second - first, third - second, first - third])
    normal = np.cross(sides[0], sides[1])
    short, middling, long = np.sort(np.hypot(sides[..., 0], sides[..., 1]), 0)
    is_obtuse = long**2 > short**2 + middling**2
    normal[is_obtuse & (abs(normal[:, 2]) <= _SLIVER * short * middling), 2] = np.nan
    planes = np.c_[-normal[:, :2], (normal * first).sum(1)] / normal[:, 2:]
    # SciPy calls LAPACK for each triangle. On a busy machine, its threads spin for one another.
    with threadpool_limits(1, "blas"):
        triangles = mesh.find_simplex(places)
    a, b, level = np.vstack([planes, np.full(3, np.nan)]).take(triangles, 0).T
    return a * places[:, 0] + b * places[:, 1] + level
