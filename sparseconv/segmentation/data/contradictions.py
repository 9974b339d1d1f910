"""Recognising a recorded coordinate system that a file's own coordinates contradict."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from ...io.crs.degrees import look_like_degrees
from .units import METRES, Frame, Points, frame_of, parse_crs

_HEIGHTS = -12_000, 12_000  # in metres: the Earth's surface lies between them
_WIDEST_SURVEY = 2  # in degrees
_OCEAN = 74, 97  # the longitudes between which the equator crosses the Indian Ocean, and no land
# These are in degrees. A system whose area is taller than a region, such as a UTM zone, is often
# used far beyond its edge, so a place must be farther outside it to contradict it.
_TALLEST_REGION, _OUTSIDE_REGION, _OUTSIDE_ZONE = 15, 2, 20


def corrected(frame: Frame, points: Points) -> Frame:
    """The frame itself or, if a sample of the file's points cannot be in it, the likeliest other.

    That has no system, unless it is geocentric or only the unit was wrong.
    """
    points = points[np.isfinite(points).all(1) & points.any(1)]
    if frame.crs is None or len(points) == 0:
        return frame
    if frame.kind != "geocentric" and abs(np.median(points[:, 2]) * frame.up) > _HEIGHTS[1]:
        geocentric = frame_of(parse_crs("EPSG:4978"), None)
        if _can_be_geocentric(geocentric, points):
            return geocentric
    if frame.kind == "angles":
        are_angles = _can_be_degrees(points[:, :2] * frame.across)
        return frame if are_angles else Frame(abs(frame.up), frame.up)
    if frame.kind == "geocentric":
        return frame if _can_be_geocentric(frame, points) else Frame(frame.across, frame.across)
    if look_like_degrees(points):
        return Frame()
    return _in_its_area(frame, np.median(points, 0)) if frame.kind == "plane" else frame


def _can_be_degrees(places: Points) -> bool:
    if abs(np.median(places, 0)).max() > 360:
        return False
    # The width is taken as the median gap between sorted values, times the number of gaps.
    # Unlike their range, that does not grow with an outlier or with a second, distant site.
    gaps = [np.diff(np.unique(axis)) for axis in places.T]
    return all(len(each) < 20 or np.median(each) * len(each) < _WIDEST_SURVEY for each in gaps)


def _can_be_geocentric(frame: Frame, points: Points) -> bool:
    """Whether they are then near sea level, and are not likelier to be on a map."""
    (longitudes, _, heights), z = frame.on_globe(points), points[:, 2] * frame.across
    if not _HEIGHTS[0] < np.median(heights) < _HEIGHTS[1]:
        return False
    if abs(np.median(z)) > _HEIGHTS[1]:
        return True
    # Here they are on the equator, or else on a map with a northing near the Earth's radius.
    is_at_sea = _OCEAN[0] < np.median(longitudes) < _OCEAN[1]
    return bool(2 * heights.std() < z.std() and not is_at_sea)


def _in_its_area(frame: Frame, middle: Points) -> Frame:
    """With feet for metres or the reverse, if only that puts the place near the system's region."""
    if (region := _region(frame)) is None:
        return frame
    unprojection, low, high = region

    def distance(unit: float) -> float:
        angles = unprojection(*middle[:2] * unit / frame.across, inverse=True)
        return float(np.maximum(low - angles, angles - high).max())

    other = METRES["ft"] if frame.across == 1 else 1.0
    outside = _OUTSIDE_ZONE if high[1] - low[1] > _TALLEST_REGION else _OUTSIDE_REGION
    if distance(frame.across) < outside or not distance(other) <= 0:
        return frame
    has_own_unit = frame.up != frame.across
    return replace(frame, across=other, up=frame.up if has_own_unit else other)


@lru_cache(maxsize=64)
def _region(frame: Frame) -> tuple[Any, Points, Points] | None:
    """A map's projection, and the corners of its area of use in degrees."""
    import pyproj

    name = frame.crs.to_json_dict().get("id") if frame.crs and frame.crs.is_projected else None
    try:  # WKT leaves the area out, so it is looked up.
        area = name and pyproj.CRS.from_authority(name["authority"], name["code"]).area_of_use
        if not area or area.west > area.east:  # The second crosses the antimeridian.
            return None
        return pyproj.Proj(frame.crs), np.array(area.bounds[:2]), np.array(area.bounds[2:])
    except pyproj.exceptions.ProjError:
        return None
