"""A cloud as a new LAS 1.4 file, by that format's conventions."""

from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from . import colours, copc, crs, fields, las_output
from .cloud import PointCloud
from .extra_bytes import extra_field
from .las_fields import assign, holds, scan_angles
from .las_parts import parts_of

_WEEK = 7 * 24 * 3600  # GPS times up to this are seconds of a week.


def write(stream: BinaryIO, suffix: str, cloud: PointCloud) -> None:
    import laspy

    columns = _conventional({n: fields.numeric(n, v) for n, v in cloud.attributes.items()})
    has_colours = bool(fields.find_all(columns, fields.COLOURS))
    has_infrared = has_colours and bool(fields.find(columns, "nir"))
    header = laspy.LasHeader(point_format=6 + has_colours + has_infrared, version="1.4")
    header.global_encoding.wkt = True
    header.offsets, header.scales = map(np.array, _grid(cloud))
    if cloud.crs:
        header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(crs.to_wkt(cloud.crs)))

    standard = _standard(header.point_format, columns)
    if not 0 <= np.max(standard.get("gps_time", 0), initial=0) <= _WEEK:
        header.global_encoding.gps_time_type = laspy.header.GpsTimeType.STANDARD
    vectors = [name for name, values in columns.items() if values.shape[1:] in ((2,), (3,))]
    extra = fields.flattened(columns, keep=vectors)
    header.add_extra_dims([extra_field(name, values) for name, values in extra.items()])
    if suffix == copc.SUFFIX:
        copc.check_memory(len(cloud.points), header.point_format.size)

    points = laspy.ScaleAwarePointRecord.zeros(len(cloud.points), header=header)
    points.X, points.Y, points.Z = np.rint((cloud.points - header.offsets) / header.scales).T
    for name, values in (standard | extra).items():
        assign(points, name, values)
    if suffix == copc.SUFFIX:
        copc.write_unsorted(stream, parts_of(header, points), points.array)
    else:
        las_output.write(stream, suffix, parts_of(header, points), [points.array])


def _conventional(columns: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """With what other tools expect to find in the standard fields."""
    columns = colours.in_sixteen_bits(columns)
    labels = [columns[name] for name in fields.label_fields(columns) if columns[name].ndim == 1]
    if labels and not fields.find(columns, "classification") and fields.holds("u1", labels[0]):
        columns["classification"] = labels[0]  # Viewers look only there.
    rank = fields.find(columns, "scan_angle_rank")
    if rank and not fields.find(columns, "scan_angle") and (np.abs(columns[rank]) <= 180).all():
        columns["scan_angle"] = scan_angles(columns.pop(rank))
    return columns


def _standard(point_format: Any, columns: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """The values of the standard fields, which are taken out of `columns`."""
    standard = {}
    for dimension in list(point_format.dimensions)[3:]:
        if not (name := fields.find(columns, dimension.name)):
            continue
        values = columns.pop(name)
        if holds(dimension, values):
            standard[dimension.name] = values
            continue
        if dimension.name == "classification":
            raise ValueError(f"LAS classes are whole numbers from 0 to 255, but {name!r} is not")
        fields.check_distinct([*columns, f"original_{name}"])
        columns[f"original_{name}"] = values
        is_fraction = values.ndim == 1 and ((values >= 0) & (values <= 1)).all()
        if dimension.name == "intensity" and is_fraction:
            standard["intensity"] = np.rint(values * 65535.0)
    # Returns count from 1, and some tools drop a point whose return is 0.
    standard.setdefault("return_number", np.ones(1, np.uint8))
    standard.setdefault("number_of_returns", standard["return_number"])
    return standard


def _grid(cloud: PointCloud) -> tuple[list[float], list[float]]:
    """The offset and the scale of each axis. Degrees need a far finer step than heights do."""
    if not np.isfinite(cloud.points).all():
        raise ValueError("LAS cannot hold NaN or infinite points; leave them out, or write .ply")
    plan, heights = cloud.points[:, :2], cloud.points[:, 2:]
    (plan_offsets, plan_step), (height_offsets, height_step) = _steps(plan), _steps(heights)
    return [*plan_offsets, *height_offsets], [plan_step, plan_step, height_step]


def _steps(values: NDArray[np.float64]) -> tuple[NDArray[np.float64], float]:
    """Offsets, and the coarsest decimal step that loses nothing, or else the finest that fits."""
    offsets = np.rint((values.min(0) + values.max(0)) / 2) if len(values) else values.sum(0)
    local = values - offsets
    reach, noise = np.abs(local).max(initial=0), 4 * np.spacing(np.abs(values).max(initial=0))
    steps = [step for digits in range(2, 10) if reach / (step := 10.0**-digits) < 2**31 - 1]
    if not steps:
        raise ValueError(f"LAS cannot hold points that are {2 * reach:g} apart")
    exact = (s for s in steps if (np.abs(np.rint(local / s) * s - local) <= noise).all())
    return offsets, next(exact, steps[-1])
