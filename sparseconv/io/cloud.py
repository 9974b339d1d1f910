"""Points, as a file holds them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class PointCloud:
    points: NDArray[np.float64]  # [N, 3]
    attributes: dict[str, NDArray[Any]]  # each with a row per point

    def __repr__(self) -> str:
        return f"PointCloud({len(self.points)} points, attributes={list(self.attributes)})"
