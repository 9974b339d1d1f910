"""Writing a file in another format, with a notice for what that format cannot keep."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from . import colours, fields, pcd
from .cloud import PointCloud
from .errors import explained
from .formats import write_in_job
from .las.header import ADJUSTED_TIME_OFFSET
from .source import Source, open_cloud

if TYPE_CHECKING:
    from pyproj import CRS

_LAS = (".las", ".laz")
_SURVEY_FORMATS = (*_LAS, ".ply", ".pcd")  # which record a coordinate system and a colour depth


def convert(
    source: Source,
    target: Path,
    crs: "CRS | None",
    drop: Sequence[str],
    brightest: Callable[[], float],
) -> list[str]:
    """Writes or replaces `target`, and returns the notices.

    Args:
        crs: the coordinate system, if the source records none.
        drop: the fields to leave out.
        brightest: finds `brightest_colour` of all the files of the job, if that is needed.
    """
    with explained(str(source.path)):
        found = {name: fields.find(source.fields, name) for name in drop}
        if missing := [name for name in drop if not found[name]]:
            raise ValueError(f"it has no field {missing[0]!r}, only {source.fields}")
    dropped, suffix = set(filter(None, found.values())), target.suffix.lower()
    notices, own = [], source.empty.crs
    if own and crs and not own.equals(crs, ignore_axis_order=True):
        notices.append(f"{source.path}: it records the system {own.name}, which was kept")
    if {source.path.suffix.lower(), suffix} <= set(_LAS):
        source.amended(None if own else crs, dropped).rewrite(target, {})
        return notices
    whole = source.cloud()
    kept = {name: values for name, values in whole.attributes.items() if name not in dropped}
    if suffix in _SURVEY_FORMATS and colours.lacks_depth_type(kept):
        kept = colours.with_depth(kept, brightest(), np.uint16 if suffix in _LAS else np.uint8)
    cloud = replace(whole, attributes=kept, crs=own or crs)
    write_in_job(target, cloud, True, brightest)
    losses = [*_losses(cloud, suffix), *["its format cannot hold waveforms"] * source.has_waveforms]
    return [*notices, *(f"{target}: {loss}" for loss in losses)]


def brightest_colour(paths: Iterable[Path], columns: Sequence[str] | None) -> float:
    """It stops at the first value that needs 16 bits. A file that cannot be read does not count."""
    brightest = 0.0
    for path in paths:
        with suppress(OSError, ValueError):
            source = open_cloud(path, columns)
            for chunk in source.chunks() if fields.find_all(source.fields, fields.COLOURS) else ():
                if (brightest := max(brightest, colours.brightest_of(chunk.attributes))) > 255:
                    return brightest
    return brightest


def _losses(cloud: PointCloud, suffix: str) -> Iterator[str]:
    if cloud.crs and suffix not in _SURVEY_FORMATS:
        yield f"its format cannot record the coordinate system, {cloud.crs.name}"
    offset = cloud.gps_time_offset
    if offset not in (None, ADJUSTED_TIME_OFFSET) and "gps_time" in cloud.attributes:
        yield f"its format cannot record that gps_time is GPS time less {offset:,} seconds"
    if suffix == ".pcd" and not pcd.fits_float32(cloud):
        yield "float32 would move its points, so it is text with float64 coordinates"
