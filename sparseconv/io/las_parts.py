"""The parts of a LAS file around its points, as plain bytes.

laspy tidies what it understands, such as dates and class names. A faithful copy is made of these.
"""

import io
import struct
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

Kind = tuple[bytes, int]  # who defined a record, and their number for it

# The place and layout of the header's fields that are read or changed here.
_FIELDS = {
    "source": (4, "<H"),
    "encoding": (6, "<H"),
    "project": (8, "16s"),
    "minor_version": (25, "<B"),
    "creation": (26, "68s"),  # the system, the software and the date
    "header_size": (94, "<H"),
    "points_start": (96, "<I"),
    "record_count": (100, "<I"),
    "point_format": (104, "<B"),
    "point_size": (105, "<H"),
    "scales": (131, "<3d"),
    "offsets": (155, "<3d"),
    "bounds": (179, "<6d"),  # the most x, the least x, and so on
    "late_start": (235, "<Q"),  # from LAS 1.4, as is the next
    "late_count": (243, "<I"),
}
COMPRESSED = 0x80  # a bit of the point format
_HEAD, _LATE_HEAD = struct.Struct("<H16sHH32s"), struct.Struct("<H16sHQ32s")


class Record(NamedTuple):
    """A variable-length record, which the standard calls a VLR, or an EVLR after the points."""

    user: bytes
    number: int
    data: bytes
    description: bytes = b""
    reserved: int = 0

    @property
    def kind(self) -> Kind:
        return self.user.split(b"\0")[0], self.number

    def encoded(self, is_late: bool = False) -> bytes:
        if not is_late and len(self.data) >= 2**16:
            raise ValueError("it has more extra fields, or longer records, than LAS allows")
        head = self.reserved, self.user, self.number, len(self.data), self.description
        return (_LATE_HEAD if is_late else _HEAD).pack(*head) + self.data


@dataclass
class Parts:
    header: bytearray
    records: list[Record]
    gap: bytes  # between the records and the points
    late_records: list[Record]

    def get(self, field: str) -> Any:
        at, layout = _FIELDS[field]
        values = struct.unpack_from(layout, self.header, at)
        return values if len(values) > 1 else values[0]

    def set(self, field: str, *values: float | bytes) -> None:
        at, layout = _FIELDS[field]
        struct.pack_into(layout, self.header, at, *values)

    def find(self, kind: Kind) -> bytes | None:
        """The data of the first such record."""
        return next((r.data for r in self.records + self.late_records if r.kind == kind), None)

    def remove(self, kinds: Collection[Kind]) -> None:
        for records in (self.records, self.late_records):
            records[:] = [record for record in records if record.kind not in kinds]

    def point_layout(self) -> tuple[int, int]:
        """The point format, and how many extra bytes follow its standard fields."""
        import laspy

        point_format = self.get("point_format") & 0x3F
        return point_format, self.get("point_size") - laspy.PointFormat(point_format).size

    def coordinates(self, records: NDArray[np.void]) -> NDArray[np.float64]:
        points = np.stack([records[axis] for axis in "XYZ"], axis=1, dtype=np.float64)
        points *= self.get("scales")
        points += self.get("offsets")
        return points

    def corners(self, records: NDArray[np.void]) -> NDArray[np.float64]:
        """Two opposite corners [2, 3] of the box around some points."""
        ends = np.array([(records[axis].min(), records[axis].max()) for axis in "XYZ"]).T
        return ends * self.get("scales") + self.get("offsets")

    def mend_bounds(self, corners: list[NDArray[np.float64]], steps: int) -> None:
        """Sets the bounds around all those corners, unless they are right to so many steps."""
        if corners:
            true = np.stack([np.max(corners, (0, 1)), np.min(corners, (0, 1))], axis=1)
            errors = np.abs(true - np.reshape(self.get("bounds"), (3, 2))).max(1)
            if not (errors <= steps * np.abs(self.get("scales"))).all():
                self.set("bounds", *true.flat)

    def write_start(self, stream: BinaryIO) -> None:
        """Writes, or writes again, all that comes before the points."""
        rest = b"".join(record.encoded() for record in self.records) + self.gap
        self.set("record_count", len(self.records))
        self.set("points_start", len(self.header) + len(rest))
        stream.seek(0)
        stream.write(self.header + rest)

    def finish(self, stream: BinaryIO) -> None:
        """Writes the late records after the points, then the start, which says where they are."""
        end = stream.seek(0, 2)
        stream.writelines(record.encoded(is_late=True) for record in self.late_records)
        if self.get("minor_version") >= 4:
            self.set("late_start", end if self.late_records else 0)
            self.set("late_count", len(self.late_records))
        self.write_start(stream)


def read_parts(stream: BinaryIO, late_kinds: Collection[Kind] | None = None) -> Parts:
    """Of a file whose sizes have been checked.

    Args:
        late_kinds: the only late records to read, since others may be huge.
    """
    stream.seek(0)
    parts = Parts(bytearray(stream.read(_FIELDS["points_start"][0])), [], b"", [])
    parts.header += stream.read(parts.get("header_size") - len(parts.header))
    before_points = io.BytesIO(stream.read(max(0, parts.get("points_start") - stream.tell())))
    parts.records += _records(before_points, _HEAD, parts.get("record_count"), None)
    parts.gap = before_points.read()
    if parts.get("minor_version") >= 4 and parts.get("late_count"):
        stream.seek(parts.get("late_start"))
        parts.late_records += _records(stream, _LATE_HEAD, parts.get("late_count"), late_kinds)
    return parts


def parts_of(header: Any, points: Any) -> Parts:
    """Of a new file, from laspy's header and all its points."""
    header.update(points)
    header.write_to(stream := io.BytesIO())
    return read_parts(stream)


def _records(
    stream: BinaryIO, head: struct.Struct, count: int, kinds: Collection[Kind] | None
) -> Iterable[Record]:
    for _ in range(count):
        if len(raw := stream.read(head.size)) < head.size:  # Some headers count too many.
            stream.seek(-len(raw), 1)
            return
        reserved, user, number, size, description = head.unpack(raw)
        record = Record(user, number, b"", description, reserved)
        if kinds is None or record.kind in kinds:
            yield record._replace(data=stream.read(size))
        else:
            stream.seek(size, 1)
