"""The extra fields of a LAS file, and the header's records that describe them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import fields
from .las_parts import Parts, Record

RECORD = (b"LASF_Spec", 4)
_MOST_UNTYPED_BYTES = 7


def extra_field(name: str, values: NDArray[Any]) -> Any:
    """laspy's description of a new field for these values."""
    import laspy

    if len(name.encode()) > 32:
        raise ValueError(f"field name {name!r} is longer than the 32 bytes that LAS allows")
    dtype = fields.numeric(name, values[:0]).dtype
    return laspy.ExtraBytesParams(name, np.dtype((dtype, values.shape[1:])))


def join_records(header: Any, parts: Parts) -> None:
    """Leaves a header with one record for all its extra fields.

    Some programs add a record for each field that they add, and laspy reads only the first, and
    none after the points. One is dropped if the points have no room for it, or it repeats a name.
    """
    import laspy

    late = [record.data for record in parts.late_records if record.kind == RECORD]
    if len(header.vlrs.get("ExtraBytesVlr")) < 2 and not late:
        return
    records, joined = header.vlrs.extract("ExtraBytesVlr"), laspy.vlrs.known.ExtraBytesVlr()
    for data in late:
        records.append(laspy.vlrs.known.ExtraBytesVlr())
        records[-1].parse_record_data(data)
    described = laspy.PointFormat(header.point_format.id)
    for record in records:
        more = record.type_of_extra_dims()
        size = described.size + sum(np.dtype(field.type).itemsize for field in more)
        names = [*described.dimension_names, *(field.name for field in more)]
        if size <= header.point_format.size and len(set(names)) == len(names):
            joined.extra_bytes_structs += record.extra_bytes_structs
            for field in more:
                described.add_extra_dimension(field)
    if spare := header.point_format.size - described.size:
        described.add_extra_dimension(extra_field("ExtraBytes", _untyped(spare)))
    header.point_format.dimensions = described.dimensions
    header.vlrs.append(joined)


def add_fields(header: Any, added: fields.Columns) -> None:
    """Adds extra fields to a header, whose own keep their descriptions and their record's place."""
    records, own = list(header.vlrs), header.vlrs.get("ExtraBytesVlr")
    described = len(own[0].extra_bytes_structs) if own else 0
    for spare in list(header.point_format.extra_dimensions)[described:]:
        # Bytes that nothing describes now need an entry. laspy misreads one of more than seven.
        header.point_format.dimensions.remove(spare)
        for start in range(0, size := spare.num_bits // 8, _MOST_UNTYPED_BYTES):
            name, count = f"{spare.name}{start or ''}", min(_MOST_UNTYPED_BYTES, size - start)
            header.point_format.add_extra_dimension(extra_field(name, _untyped(count)))
    header.add_extra_dims([extra_field(name, values) for name, values in added.items()])
    new = header.vlrs[-1]  # laspy describes every field afresh.
    for entry in new.extra_bytes_structs:
        if entry.data_type:  # It declares no range, since none is known yet.
            entry.options &= ~(entry.MIN_BIT_MASK | entry.MAX_BIT_MASK)
    if own:
        own[0].extra_bytes_structs += new.extra_bytes_structs[described:]
    header.vlrs[:] = records if own else [*records, new]


def describe(header: Any, parts: Parts) -> None:
    """Gives `parts` the header's extra fields, in one record at the place of their first."""
    place = next((n for n, r in enumerate(parts.records) if r.kind == RECORD), len(parts.records))
    old = [*parts.records, Record(*RECORD, b"", b"Extra Bytes Record")][place]
    parts.remove([RECORD])
    for record in header.vlrs.get("ExtraBytesVlr"):
        parts.records.insert(place, old._replace(data=record.record_data_bytes()))
    parts.set("point_size", header.point_format.size)


def _untyped(count: int) -> NDArray[np.uint8]:
    """No rows of a field of so many bytes."""
    return np.empty((0, count) if count > 1 else 0, np.uint8)
