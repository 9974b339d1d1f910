"""How far the DTM of the predicted ground is from that of the true ground."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..classes import GROUND, WATER, Class, ground_class
from ..ground.store import Ground
from ..ground.surface import Floats
from .metrics import DtmError

_VOXEL = 0.25  # in metres. It is small, so that the surfaces keep nearly every point.
_NEAR = 3.0  # in metres. Farther from true ground, as under a roof, both DTMs are guesses.
_WIDEST_BLOCK = 1024.0  # in metres


class GroundPair:
    """The true and the predicted ground of one cloud. Points are in metres."""

    def __init__(self) -> None:
        self._true, self._predicted = Ground(_VOXEL, None), Ground(_VOXEL, None)

    def close(self) -> None:
        self._true.close()
        self._predicted.close()

    def add(
        self, points: Floats, is_true: NDArray[np.bool_], is_predicted: NDArray[np.bool_]
    ) -> None:
        self._true.add(points[is_true])
        self._predicted.add(points[is_predicted])

    def error(self) -> DtmError:
        """At the centres of 1 m cells that are among true ground."""
        result = DtmError()
        for block in self._true.blocks(_WIDEST_BLOCK):
            axes = (np.arange(*ends) + 0.5 for ends in np.ceil(block.T - 0.5))
            centres = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
            true = self._true.levels(block, centres)
            is_scored = true.is_inside & (true.distance <= _NEAR)
            result.add(self._predicted.levels(block, centres[is_scored]).z - true.z[is_scored])
        return result


def terrain_codes(classes: Sequence[Class] | None, is_las: bool) -> list[int]:
    """The codes that a DTM is made of: the ground's and, in a LAS file, water's."""
    if classes is None:
        return [GROUND, WATER] * is_las
    ground = ground_class(classes)
    return [] if ground is None else [*classes[ground].codes, *[WATER] * is_las]
