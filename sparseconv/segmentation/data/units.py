"""From a file's own coordinates to metres."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...io.crs import named

if TYPE_CHECKING:
    from pyproj import CRS

Points = NDArray[np.float64]  # [N, 3]

METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "us-ft": 1200 / 3937}
_SPELLINGS = {"metre": "m", "meter": "m", "feet": "ft", "foot": "ft", "deg": "degree"}
# Projections whose lengths are far from true over most of the world.
_STRETCHED = ("Mercator", "Popular Visualisation Pseudo", "Equidistant Cylindrical")


@dataclass(frozen=True)
class Frame:
    """How a cloud's coordinates become metres."""

    across: float = 1.0  # the metres in a unit of x and y or, if they are angles, the degrees
    up: float = 1.0  # the metres in a unit of z
    kind: str = "plane"  # or one that must be projected: "angles", "stretched" or "geocentric"
    crs: "CRS | None" = None  # of x and y
    zone: int = 0  # the UTM zone that it is projected to, once `near` has chosen it
    vertical_datum: str | None = None  # its name, if the file records one

    def __hash__(self) -> int:
        return hash(self.key)  # A system's own hash is slow.

    @property
    def key(self) -> Hashable:
        """Equal for frames with the same unit of x and y, and the same text for their system."""
        return self.across, self.kind, self.zone, self.crs and self.crs.srs

    @property
    def is_metres(self) -> bool:
        return (self.across, self.up, self.kind) == (1, 1, "plane")

    @property
    def length(self) -> float:
        """The metres in a length that a user gives for such a file."""
        return 1.0 if self.kind == "angles" else self.across

    def near(self, points: Points) -> "Frame":
        """The frame for the part of the world where most of these points are."""
        finite = points[np.isfinite(points).all(1)]
        if self.kind == "plane" or len(finite) == 0:
            return self
        longitude, latitude, _ = self.on_globe(np.median(finite, 0, keepdims=True))
        if not (abs(longitude[0]) <= 360 and abs(latitude[0]) <= 90):
            raise ValueError(
                "its x and y cannot be longitude and latitude in degrees; give their unit with "
                "`units=`, their system with `crs=`, or their order with `columns=`"
            )
        return replace(self, zone=int((longitude[0] + 180) % 360 // 6) + 1)

    def to_metres(self, points: Points) -> Points:
        """A point that cannot be projected becomes infinite."""
        if self.is_metres:
            return points
        if self.kind == "plane":
            return points * (self.across, self.across, self.up)
        longitude, latitude, height = self.on_globe(points)
        return np.stack([*utm(self.zone).transform(longitude, latitude), height], 1)

    def on_globe(self, points: Points) -> tuple[NDArray[np.float64], ...]:
        """Longitudes and latitudes in degrees, and heights in metres."""
        import pyproj

        x, y, z = points.T.copy()
        if self.kind == "angles":
            return x * self.across, y * self.across, z * self.up
        if self.kind == "stretched":
            return *pyproj.Proj(self.crs)(x, y, inverse=True), z * self.up
        to_globe = _operation("+proj=pipeline +step +inv +proj=cart +ellps=WGS84")
        return tuple(to_globe.transform(x * self.across, y * self.across, z * self.across))


def parse_units(text: str) -> Frame:
    """From `ft`, `m,ft` or `degrees`: the unit of x and y, and then that of z if it differs."""
    words = [word.strip().lower().removesuffix("s") for word in text.split(",")]
    across, up = (_SPELLINGS.get(word, word) for word in (words[0], words[-1]))
    if across == "degree" and len(words) == 1:
        up = "m"
    if len(words) > 2 or across not in (*METRES, "degree") or up not in METRES:
        raise ValueError(
            f"units must be {', '.join(METRES)} or degrees, with z's after a comma if it "
            f"differs, as in m,ft; not {text!r}"
        )
    kind = "angles" if across == "degree" else "plane"
    return Frame(METRES.get(across, 1.0), METRES[up], kind)


def parse_crs(name: "str | int | CRS") -> "CRS | None":
    """The system that a user gave. "none" sets aside the one that a file records."""
    return None if str(name) == "none" else named(name)


def frame_of(crs: "CRS | None", units: str | None) -> Frame:
    """The units of `crs` come first. `units` gives any that it lacks, and the default is metres."""
    given = parse_units(units or "m")
    if crs is None:
        return given
    flat = _horizontal(crs)
    across, kind = flat.axis_info[0].unit_conversion_factor, "plane"
    if flat.is_geographic:
        across, kind = round(math.degrees(across), 12), "angles"
    elif flat.is_geocentric:
        kind = "geocentric"
    elif flat.coordinate_operation and flat.coordinate_operation.method_name.startswith(_STRETCHED):
        kind = "stretched"

    datum = None
    if len(crs.axis_info) > 2:
        datum = _vertical_datum(crs)
        height = crs.axis_info[2]
        up = height.unit_conversion_factor * (-1 if height.direction == "down" else 1)
    elif units and "," in units:
        up = given.up
    else:
        up = 1.0 if kind == "angles" else across
    return Frame(across, up, kind, flat, vertical_datum=datum)


def _horizontal(crs: "CRS") -> "CRS":
    while crs.is_compound or crs.is_bound:
        crs = crs.source_crs if crs.is_bound and crs.source_crs else crs.sub_crs_list[0]
    return crs


def _vertical_datum(crs: "CRS") -> str:
    while crs.is_compound or crs.is_bound:
        crs = crs.source_crs if crs.is_bound and crs.source_crs else crs.sub_crs_list[-1]
    return (crs.datum or crs).name


def utm(zone: int) -> Any:
    """The projection of longitudes and latitudes to that zone."""
    return _operation(f"+proj=utm +zone={zone or 1} +ellps=WGS84")


@lru_cache(maxsize=64)
def _operation(definition: str) -> Any:
    import pyproj

    return pyproj.Transformer.from_pipeline(definition)
