"""Checking the sizes in a LAZ file. lazrs allocates what they say, and aborts if it cannot."""

import os
import struct
from typing import Any, BinaryIO

_ITEMS_AT, _ITEM = 32, struct.Struct("<HH2x")  # a count, then each one's type and size
_POINTWISE = 1  # the oldest scheme, which has no table of chunks
_LAYERS = {10: 9, 11: 1, 12: 2, 13: 1}  # by type of item, in point formats 6 to 10
_LAYERED_BYTES = 14  # the type that has a layer for each byte


def checked_chunks(stream: BinaryIO, header: Any, size: int) -> list[int]:
    """The most points that each chunk holds, in a file of `size` bytes."""
    import lazrs

    point, start = header.point_format, header.offset_to_point_data
    record = header.vlrs[header.vlrs.index("LasZipVlr")].record_data
    items = _items(lazrs.LazVlr.new_for_compression(point.id, point.num_extra_bytes).record_data())
    layers = sum(n if kind == _LAYERED_BYTES else _LAYERS.get(kind, 0) for kind, n in items)
    compression = lazrs.LazVlr(record)
    needs_table = layers or compression.uses_variable_size_chunks()
    if _items(record) != items or (needs_table and record[0] == _POINTWISE):
        raise ValueError(f"its compression is not for its points, which are of format {point.id}")
    if record[0] == _POINTWISE:
        return [header.point_count]

    def numbers(layout: str, at: int) -> tuple[int, ...]:
        if not start <= at <= size - struct.calcsize(layout):
            raise ValueError("it is cut short, or its table of chunks is damaged")
        stream.seek(at)
        return struct.unpack(layout, stream.read(struct.calcsize(layout)))

    (table,) = numbers("<q", start)
    if table <= start:  # A writer that cannot seek puts the table's place last.
        (table,) = numbers("<q", size - 8)
    if numbers("<4xI", table)[0] > (table - start) // point.size + 1:
        raise ValueError("its table of chunks counts more than it has room for")
    stream.seek(start)
    chunks, at, seen = lazrs.read_chunk_table(stream, compression), start + 8, 0
    for count, length in chunks:
        is_whole = at + length <= table
        if is_whole and layers and count and seen < header.point_count:
            first = point.size + 4  # A chunk's first point is stored plain, and then its count.
            is_whole = first + 4 * layers + sum(numbers(f"<{layers}I", at + first)) == length
        if not is_whole:
            raise ValueError(f"its chunk at byte {at:,} is damaged")
        at, seen = at + length, seen + count
    return [count for count, _ in chunks]


def _items(record: bytes) -> list[tuple[int, ...]]:
    start, count = _ITEMS_AT + 2, int.from_bytes(record[_ITEMS_AT : _ITEMS_AT + 2], "little")
    return list(_ITEM.iter_unpack(record[start : start + count * _ITEM.size]))


_FIRST_PROCESS = os.getpid()


def coder(in_parallel: bool = True) -> Any:
    """laspy's backend for LAZ. Its threads do not survive a fork, so a forked process uses none."""
    import laspy

    has_threads = in_parallel and os.getpid() == _FIRST_PROCESS
    return laspy.LazBackend.LazrsParallel if has_threads else laspy.LazBackend.Lazrs
