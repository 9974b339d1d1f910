"""From points to voxels."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from .. import checks, ops
from ..checks import Array
from ..metadata import Metadata, checked_sites
from ..tensor import SparseTensor, merge_duplicates

Lengths = float | Sequence[float] | Array


def voxelize(
    points: Array,
    features: Array,
    voxel_size: Lengths,
    *,
    batch: Array | None = None,
    reduce: str = "mean",
    origin: Lengths | None = None,
) -> tuple[SparseTensor, Tensor]:
    """Merges the points of each voxel, `floor((point - origin) / voxel_size + 1e-6)` in float64.

    Args:
        points: [N, D] positions. Keep survey coordinates in float64.
        features: [N, C].
        voxel_size: one edge length, or one per axis.
        batch: [N] sample indices. By default all points are one sample.
        reduce: "mean", "sum", "max" or "first".
        origin: the corner of voxel zero. By default, zero.

    Returns:
        The voxels, in the order first met, and each point's row among them, int64 [N].
    """
    coords, batch_size = point_sites(points, voxel_size, batch, origin)
    features = checks.tensor("features", features, "N", "C")
    checks.same_rows("features", features, "points", coords)
    merged, sites, point_to_voxel = merge_duplicates(features, coords, reduce)
    return SparseTensor(merged, Metadata._trusted(sites, batch_size, None)), point_to_voxel


def point_sites(
    points: Array, voxel_size: Lengths, batch: Array | None, origin: Lengths | None
) -> tuple[Tensor, int]:
    """The coordinates of each point's voxel, and the batch size."""
    points = checks.tensor("points", points, "N", "D").detach()
    dimensions = points.shape[1]
    if not 1 <= dimensions <= checks.MAX_DIMENSIONS:
        raise ValueError(
            f"points must have 1 to {checks.MAX_DIMENSIONS} columns, one per axis, but has shape "
            f"{list(points.shape)}"
        )
    size = lengths("voxel_size", voxel_size, dimensions)
    if min(size) <= 0:
        raise ValueError(f"voxel_size must be positive, but is {voxel_size}")
    corner = lengths("origin", 0.0 if origin is None else origin, dimensions)
    coords = ops.quantize(points if points.is_floating_point() else points.double(), corner, size)
    if batch is None:
        return coords, 1

    batch = checks.tensor("batch", batch, "N")
    checks.integral("batch", batch)
    checks.same_rows("batch", batch, "points", points)
    return checked_sites(torch.cat([batch[:, None].long(), coords[:, 1:]], 1), None, None)[:2]


def lengths(name: str, value: Lengths, dimensions: int) -> list[float]:
    values = checks.each_axis(name, value, dimensions)
    if not all(isinstance(item, (float, Real)) and abs(float(item)) < math.inf for item in values):
        raise ValueError(f"{name} must hold finite numbers, but is {value!r}")
    return [float(item) for item in values]
