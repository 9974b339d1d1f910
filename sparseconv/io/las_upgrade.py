"""Bringing a LAS file up to what COPC asks for: LAS 1.4, point format 6 to 8, and WKT."""

from typing import TYPE_CHECKING, Any

import numpy as np

from . import copc, crs
from .las_fields import assign, bytes_of, scan_angles
from .las_parts import Parts, Record, parts_of
from .records import Records

if TYPE_CHECKING:
    from pyproj import CRS

_HAS_WKT = 0x10  # a bit of the header's encoding


def upgraded(
    header: Any, parts: Parts, records: Records, system: "CRS | None"
) -> tuple[Parts, Records]:
    """With the same stored coordinates, fields and records.

    Args:
        header: laspy's, for these records.
    """
    if header.point_format.id not in copc.POINT_FORMATS or header.version.minor < 4:
        parts, records = _in_new_format(header, parts, records)
    if system and not (header.global_encoding.wkt and parts.find(crs.WKT)):
        parts.remove(crs.RECORDS)
        parts.records.append(Record(*crs.WKT, crs.to_wkt(system).encode() + b"\0"))
    parts.set("encoding", parts.get("encoding") | _HAS_WKT)
    return parts, records


def _in_new_format(old_header: Any, old_parts: Parts, records: Records) -> tuple[Parts, Records]:
    import laspy

    old = laspy.PackedPointRecord(records, old_header.point_format)
    names = list(old.point_format.standard_dimension_names)
    point_format = laspy.PointFormat(6 + ("red" in names) + ("nir" in names))
    header = laspy.LasHeader(point_format=point_format, version="1.4")
    header.scales, header.offsets = old_header.scales, old_header.offsets
    standard = laspy.ScaleAwarePointRecord.zeros(len(records), header=header)
    for name in names:
        if name == "scan_angle_rank":
            assign(standard, "scan_angle", scan_angles(old[name]))
        else:
            assign(standard, name, np.asarray(old[name]))

    extra = bytes_of(old)[:, old.point_format.num_standard_bytes :]
    layout = np.dtype([*standard.array.dtype.descr, ("extra", np.uint8, extra.shape[1:])])
    parts = Parts(parts_of(header, standard).header, old_parts.records, b"", old_parts.late_records)
    parts.set("point_size", layout.itemsize)
    for field in ("source", "encoding", "project", "creation"):
        parts.set(field, old_parts.get(field))
    return parts, np.hstack([bytes_of(standard), extra]).view(layout)[:, 0]
