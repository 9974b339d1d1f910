"""Writing a file in another format, with a notice for what that format cannot keep."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from . import fields, pcd
from .cloud import PointCloud
from .formats import explained, write
from .source import Source

if TYPE_CHECKING:
    from pyproj import CRS

_LAS = (".las", ".laz")


def convert(
    source: Source, target: Path, crs: "CRS | None", drop: Sequence[str], overwrite: bool
) -> list[str]:
    """Returns the notices.

    Args:
        crs: the coordinate system, if the source records none.
        drop: the fields to leave out.
    """
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} already exists")
    with explained(str(source.path)):
        dropped = [fields.find(source.fields, name) for name in drop]
        if None in dropped:
            raise ValueError(f"it has no field {drop[dropped.index(None)]!r}, only {source.fields}")
    notices, own = [], source.empty.crs
    if own and crs and not own.equals(crs, ignore_axis_order=True):
        notices.append(f"{source.path}: it records the system {own.name}, which was kept")
    if {source.path.suffix.lower(), target.suffix.lower()} <= set(_LAS):
        if not drop and (own or not crs):
            source.rewrite(target, {})
            return notices
        notices.append(f"{target}: it has a new header, without the records of {source.path}")
    whole = source.cloud()
    kept = {name: values for name, values in whole.attributes.items() if name not in dropped}
    cloud = PointCloud(whole.points, kept, own or crs)
    write(target, cloud, overwrite=overwrite)
    return [*notices, *(f"{target}: {loss}" for loss in _losses(cloud, target.suffix.lower()))]


def _losses(cloud: PointCloud, suffix: str) -> Iterator[str]:
    if cloud.crs and suffix not in (*_LAS, ".ply", ".pcd"):
        yield f"its format cannot record the coordinate system, {cloud.crs.name}"
    if suffix == ".pcd" and not pcd.fits_float32(cloud):
        yield "float32 would move its points, so it is text with float64 coordinates"
