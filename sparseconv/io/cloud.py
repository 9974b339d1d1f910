"""`PointCloud`: points and their attributes, as any file format holds them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from . import fields
from .crs import named

if TYPE_CHECKING:
    from pyproj import CRS


@dataclass(frozen=True, eq=False)
class PointCloud:
    points: NDArray[np.float64]  # [N, 3]
    attributes: dict[str, NDArray[Any]]  # each with a row per point
    crs: "CRS | None" = None  # the coordinate system, which gives the units too
    gps_time_offset: int | None = None  # `gps_time` plus this is GPS time, in seconds.

    def __repr__(self) -> str:
        return f"PointCloud({len(self.points)} points, attributes={list(self.attributes)})"

    def field(self, name: str) -> NDArray[Any]:
        """An attribute, by its name in any letter case."""
        found = fields.find(self.attributes, name)
        if found is None:
            raise ValueError(f"there is no field {name!r}, only {list(self.attributes)}")
        return self.attributes[found]

    def labels(self, field: str | None = None) -> NDArray[np.int64]:
        """The class codes [N] in `field`, or in the field with a usual name. NaN becomes -1."""
        name = label_field_of(self) if field is None else field
        values = self.field(name)
        values = values[:, 0] if values.shape[1:] == (1,) else values
        if values.dtype.kind == "f":
            values = np.where(np.isnan(values), -1, values)
        if values.ndim != 1 or values.dtype.kind not in "biuf" or not fields.holds("i8", values):
            raise ValueError(f"field {name!r} holds no labels: they are a whole number a point")
        return values.astype(np.int64)


def from_columns(columns: fields.Columns, axes: Sequence[str] = fields.AXES) -> PointCloud:
    found = fields.find_all(columns, axes)
    if not found:
        raise ValueError(f"it has no x, y and z among its fields, {list(columns)}")
    points = np.stack([columns[axis] for axis in found], axis=1, dtype=np.float64)
    if points.ndim != 2:
        raise ValueError("its x, y and z are not one number a point")
    others = {name: values for name, values in columns.items() if name not in found}
    return PointCloud(points, {name: native(values) for name, values in others.items()})


def to_columns(cloud: PointCloud) -> dict[str, NDArray[Any]]:
    return dict(zip(fields.AXES, cloud.points.T, strict=True)) | cloud.attributes


def concatenated(parts: list[PointCloud]) -> PointCloud:
    """Joins the clouds. It empties the list, so that each field's pieces are freed once joined."""
    points = np.concatenate([part.points for part in parts])
    columns = [dict(part.attributes) for part in parts]
    system, time_offset = parts[0].crs, parts[0].gps_time_offset
    parts.clear()
    names = list(columns[0])
    joined = {name: np.concatenate([part.pop(name) for part in columns]) for name in names}
    return PointCloud(points, joined, system, time_offset)


def native(values: NDArray[Any]) -> NDArray[Any]:
    """A copy that torch can take: contiguous, writable and in this machine's byte order."""
    return np.array(values, values.dtype.newbyteorder("="), order="C")


def checked(cloud: PointCloud) -> PointCloud:
    """Validates a user's cloud, and converts its values to arrays and its `crs` to a CRS."""
    if not isinstance(cloud, PointCloud):
        raise TypeError(f"cloud must be a PointCloud, not {type(cloud).__name__}")
    points = np.asarray(cloud.points, np.float64)
    if points.shape[1:] != (3,):
        raise ValueError(f"points must be [N, 3], but has shape {list(points.shape)}")
    attributes = {name: np.asarray(values) for name, values in cloud.attributes.items()}
    for name, values in attributes.items():
        if values.shape[:1] != (len(points),):
            shape = list(values.shape)
            raise ValueError(f"field {name!r} has shape {shape}, for {len(points)} points")
    system = None if cloud.crs is None else named(cloud.crs)
    return replace(cloud, points=points, attributes=attributes, crs=system)


def label_field_of(cloud: PointCloud) -> str:
    found = fields.label_fields(cloud.attributes)
    if not found:
        raise ValueError(f"there is no label field among {list(cloud.attributes)}; name it")
    if len(found) > 1:  # Every LAS file has a classification, all zero if it was never set.
        found = [n for n in found if n != "classification" or cloud.attributes[n].any()]
    first, *others = (cloud.attributes[name] for name in found)
    if not all(np.array_equal(first, other) for other in others):
        raise ValueError(f"the label field could be any of {found}; name it")
    return found[0]
