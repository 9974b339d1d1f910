"""The compressed points of a LAZ file, which come in chunks, through lazrs."""

import io
import multiprocessing
import os
import struct
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

from .records import Records

RECORD = (b"laszip encoded", 22204)  # says how the points are compressed
_CHUNK_SIZE = slice(12, 16)  # in that record
_ITEMS_AT, _ITEM = 32, struct.Struct("<HH2x")  # a count, then each one's type and size
_POINTWISE = 1  # the oldest scheme, which has no table of chunks
_LAYERS = {10: 9, 11: 1, 12: 2, 13: 1}  # by type of item, in point formats 6 to 10
_LAYERED_BYTES = 14  # the type that has a layer for each byte
_FIRST_PROCESS = os.getpid()


class Chunk(NamedTuple):
    start: int  # the place of its first point, which is stored plain
    length: int | None  # in bytes, if the file tells
    points: int  # the most that it holds


def checked_chunks(stream: BinaryIO, header: Any, size: int) -> list[Chunk]:
    """Of a file of `size` bytes. lazrs allocates what a file says, and aborts if it cannot."""
    import lazrs

    point, start = header.point_format, header.offset_to_point_data
    record = _record(header)
    items = _items(lazrs.LazVlr.new_for_compression(point.id, point.num_extra_bytes).record_data())
    layers = sum(n if kind == _LAYERED_BYTES else _LAYERS.get(kind, 0) for kind, n in items)
    compression = lazrs.LazVlr(record)
    needs_table = layers or compression.uses_variable_size_chunks()
    if _items(record) != items or (needs_table and record[0] == _POINTWISE):
        raise ValueError(f"its compression is not for its points, which are of format {point.id}")
    if record[0] == _POINTWISE:
        return [Chunk(start, None, header.point_count)]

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
    chunks, at, seen = [], start + 8, 0
    for count, length in lazrs.read_chunk_table(stream, compression):
        is_whole = at + length <= table
        if is_whole and layers and count and seen < header.point_count:
            first = point.size + 4  # A chunk's first point is stored plain, and then its count.
            is_whole = first + 4 * layers + sum(numbers(f"<{layers}I", at + first)) == length
        if not is_whole:
            raise ValueError(f"its chunk at byte {at:,} is damaged")
        chunks.append(Chunk(at, length, count))
        at, seen = at + length, seen + count
    return chunks


def _record(header: Any) -> bytes:
    return header.vlrs[header.vlrs.index("LasZipVlr")].record_data


def _items(record: bytes) -> list[tuple[int, ...]]:
    start, count = _ITEMS_AT + 2, int.from_bytes(record[_ITEMS_AT : _ITEMS_AT + 2], "little")
    return list(_ITEM.iter_unpack(record[start : start + count * _ITEM.size]))


def _has_threads() -> bool:
    """lazrs's threads do not survive a fork, so a worker process must use none."""
    return os.getpid() == _FIRST_PROCESS and multiprocessing.parent_process() is None


def decoder(in_parallel: bool) -> Any:
    """laspy's backend for reading."""
    import laspy

    is_parallel = in_parallel and _has_threads()
    return laspy.LazBackend.LazrsParallel if is_parallel else laspy.LazBackend.Lazrs


def compressor(stream: BinaryIO, compression: Any) -> Any:
    import lazrs

    kind = lazrs.ParLasZipCompressor if _has_threads() else lazrs.LasZipCompressor
    return kind(stream, compression)


def has_length(chunk: Chunk, header: Any, batches: Iterable[Records]) -> bool:
    """Whether the points that a chunk gave take its length when they are compressed again.

    LAZ has no checksum. But damage decodes as other points, which take another length.
    """
    import lazrs

    record = bytearray(_record(header))
    record[_CHUNK_SIZE] = (chunk.points + 1).to_bytes(4, "little")  # They stay in one chunk.
    again = lazrs.LasZipCompressor(stream := io.BytesIO(), lazrs.LazVlr(bytes(record)))
    for records in batches:
        again.compress_many(records.tobytes())
    again.done()
    return int.from_bytes(stream.getvalue()[:8], "little") - 8 == chunk.length
