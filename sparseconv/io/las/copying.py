"""The header and points of a LAS file's copy, with fewer fields or in a newer format."""

from collections.abc import Collection
from typing import Any

import numpy as np

from . import extra_bytes
from .dimensions import OVERLAP, assign, bytes_of, new_points, scan_angles
from .header import EXTERNAL_WAVEFORMS, INTERNAL_WAVEFORMS, Parts

WAVE_PACKET = "wavepacket_index"  # Without this field, a point refers to no waveform.
_LEGACY_FORMATS, _NEW_FORMATS = range(6), range(6, 11)
_RETURNS = ("return_number", "number_of_returns")


def with_companions(dropped: Collection[str]) -> set[str]:
    """The fields to drop: if one is the wave packet's index, then the rest of the packet too."""
    import laspy

    packet = set(laspy.PointFormat(4).dimension_names) - set(laspy.PointFormat(1).dimension_names)
    return {*dropped, *(packet if WAVE_PACKET in dropped else ())}


def change_layout(parts: Parts, dropped: Collection[str], upgrades: bool) -> None:
    """Gives the header the smallest point format that has every field that is not dropped.

    Args:
        upgrades: whether it must be LAS 1.4 or later, of a point format from 6 on.
    """
    import laspy

    extra_bytes.remove(parts, dropped)
    old, extra_size = parts.point_layout()
    needed = set(laspy.PointFormat(old).dimension_names) - {*dropped, "scan_angle_rank"}
    family = map(laspy.PointFormat, _NEW_FORMATS if upgrades or old > 5 else _LEGACY_FORMATS)
    new = min((f for f in family if needed <= set(f.dimension_names)), key=lambda f: f.size)
    if upgrades and parts.get("minor_version") < 4:
        parts.set_version(4)
    if upgrades and old in _LEGACY_FORMATS:  # Older programs must see no points that they can read.
        parts.set("legacy_counts", *[0] * 6)
    if WAVE_PACKET in dropped:
        parts.waveforms = None
        parts.set("encoding", parts.get("encoding") & ~(INTERNAL_WAVEFORMS | EXTERNAL_WAVEFORMS))
    parts.set_point_layout(new.id, extra_size)
    extra_bytes.repair(parts)  # An extra field may have the name of a new standard one.


def converted(old: Any, point_format: Any, parts: Parts, dropped: Collection[str]) -> Any:
    """laspy's points in the copy's format. A dropped field that it cannot do without is blank."""
    new, own = new_points(len(old), point_format, parts), old.point_format
    if own.id == point_format.id and not dropped:
        bytes_of(new)[:, : own.size] = bytes_of(old)
        return new
    columns = {n: np.asarray(old[n]) for n in own.standard_dimension_names if n not in dropped}
    columns |= {name: np.ones(1, np.uint8) for name in _RETURNS if name in dropped}
    if own.id in _LEGACY_FORMATS and point_format.id in _NEW_FORMATS:
        if "scan_angle_rank" in columns:
            columns["scan_angle"] = scan_angles(columns.pop("scan_angle_rank"))
        if "classification" in columns:
            columns["overlap"] = columns["classification"] == OVERLAP
    for name, values in columns.items():
        assign(new, name, values)
    is_kept = [f.name not in dropped for f in own.extra_dimensions for _ in range(f.num_bytes)]
    extra = bytes_of(old)[:, own.num_standard_bytes :][:, np.array(is_kept, bool)]
    bytes_of(new)[:, point_format.num_standard_bytes :][:, : extra.shape[1]] = extra
    return new
