"""Finding isolated points far under or over everything near them."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .classes import HIGH_NOISE, LOW_NOISE
from .features import Scales, Surroundings

_CELL, _COMPANY = (8, 8, 3), 3  # A voxel is isolated if fewer lie in its cell and those around it.
_CLEARANCE = 8  # voxels over the highest surface near. Less may be a treetop or a mast.


def noise_among(points: Tensor) -> NDArray[np.uint8]:
    """For points in voxels, the code of low noise, that of high noise, or zero."""
    near = Surroundings(points, Scales(ignores_strays=True))
    is_isolated = near.per_point(near.company(_CELL))[:, 0] < _COMPANY
    over, under = near.beyond().T
    is_low, is_high = is_isolated & (under > 0), is_isolated & (over > _CLEARANCE)
    return (LOW_NOISE * is_low + HIGH_NOISE * is_high).byte().numpy()
