"""Recognising longitudes and latitudes in a cloud that records no coordinate system."""

import numpy as np
from numpy.typing import NDArray


def look_like_degrees(points: NDArray[np.float64]) -> bool:
    """Whether x and y are in the range of degrees, and span far less than z does.

    Either of x and y may be the latitude.
    """
    points = points[:: len(points) // 4096 + 1]
    points = points[np.isfinite(points).all(1)]
    if len(points) < 50:
        return False
    low, high = np.percentile(points, [5, 95], axis=0)
    width, height = (high - low)[:2].max(), (high - low)[2]
    latitude, longitude = sorted(abs(high[:2]))
    # Flat land spans little in z, so a smaller ratio is enough if the width is tiny.
    is_narrow = width < min(height / 200, 1) or width < min(height / 10, 0.05)
    return bool(longitude <= 360 and latitude <= 90 and width > 0 and is_narrow)
