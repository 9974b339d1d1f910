"""Moving x and y from one file's frame to another's. They are in metres in both."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .units import Frame, utm

Places = NDArray[np.float64]  # [N, 2]

_SAME = 0.01  # Two systems that agree to this many metres are one, spelt in two ways.
_FAR = 10_000  # metres, which is more than any buffer and any shift between datums
_EARTH = 6_371_000  # its radius


def is_georeferenced(frame: Frame) -> bool:
    return frame.kind != "plane" or (frame.crs is not None and frame.crs.is_projected)


def moved(places: Places, source: Frame, target: Frame) -> Places:
    """Both frames are georeferenced. A place that cannot be projected is not finite."""
    x, y = _transformer(source, target).transform(*_in_crs_units(places, source))
    unit = _horizontal_crs(target).axis_info[0].unit_conversion_factor
    if target.kind == "plane":
        return np.c_[x, y] * unit
    return np.stack(utm(target.zone).transform(*np.degrees(np.array([x, y]) * unit)), 1)


def moved_box(box: Places, source: Frame, target: Frame, wanted: Places) -> Places:
    """The bounding box in the target frame. A frame with no place on the Earth may be any other.

    Args:
        wanted: a box in the target frame. The result may be NaN if it is far from that,
            which saves the search for a transformation between two systems.
    """
    if source.key == target.key or not (is_georeferenced(source) and is_georeferenced(target)):
        return box
    from pyproj.exceptions import ProjError

    try:
        return _moved_box(box, source, target, wanted)
    except ProjError:  # PROJ cannot place one of the systems.
        return box


def _moved_box(box: Places, source: Frame, target: Frame, wanted: Places) -> Places:
    # Where a box cannot be projected the distance is NaN, and rules nothing out.
    distance = np.linalg.norm(_on_sphere(box, source) - _on_sphere(wanted, target))
    if distance > np.ptp(box, axis=0).sum() + np.ptp(wanted, axis=0).sum() + _FAR:
        return np.full((2, 2), np.nan)
    places = np.stack(np.meshgrid(*np.linspace(box[0], box[1], 9).T), -1).reshape(-1, 2)
    found = moved(places, source, target)
    if abs(found - places).max() < _SAME:
        return box
    found[~np.isfinite(found)] = np.nan
    return np.array([np.fmin.reduce(found), np.fmax.reduce(found)])


def _on_sphere(box: Places, frame: Frame) -> NDArray[np.float64]:
    """Roughly, the geocentric coordinates of the box's middle."""
    system = _horizontal_crs(frame)
    x, y = _in_crs_units(box.mean(0, keepdims=True), frame)
    if frame.kind == "plane":
        x, y = _unprojection(frame).transform(x, y)
        system = system.geodetic_crs
    longitude, latitude = np.r_[x, y] * system.axis_info[0].unit_conversion_factor
    longitude += system.prime_meridian.longitude * system.prime_meridian.unit_conversion_factor
    with np.errstate(invalid="ignore"):
        across = np.cos(latitude) * np.array([np.cos(longitude), np.sin(longitude)])
        return _EARTH * np.r_[across, np.sin(latitude)]


def _in_crs_units(places: Places, frame: Frame) -> NDArray[np.float64]:
    """[2, N], in the coordinates of `_horizontal_crs`."""
    unit = _horizontal_crs(frame).axis_info[0].unit_conversion_factor
    if frame.kind == "plane":
        return places.T / unit
    return np.radians(utm(frame.zone).transform(*places.T.copy(), direction="INVERSE")) / unit


@lru_cache(maxsize=64)
def _horizontal_crs(frame: Frame) -> Any:
    """The frame's own if it is a plane, or else that of the angles that it was projected from."""
    import pyproj

    if frame.kind == "plane":
        return frame.crs
    angles = frame.crs.geodetic_crs if frame.crs else None
    return angles if angles and angles.is_geographic else pyproj.CRS("EPSG:4326")


@lru_cache(maxsize=64)
def _transformer(source: Frame, target: Frame) -> Any:
    import pyproj

    return pyproj.Transformer.from_crs(
        _horizontal_crs(source), _horizontal_crs(target), always_xy=True
    )


@lru_cache(maxsize=64)
def _unprojection(frame: Frame) -> Any:
    import pyproj

    return pyproj.Transformer.from_crs(
        frame.crs, _horizontal_crs(frame).geodetic_crs, always_xy=True
    )
