"""Writing a plain LAS or LAZ file from its parts, which are changed only where they must be."""

from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from . import copc, laz
from .las_parts import COMPRESSED, Parts, Record
from .records import Records


def write(stream: BinaryIO, suffix: str, parts: Parts, batches: Iterable[Records]) -> None:
    """The header in `parts` has the points' layout and counts already."""
    import lazrs

    parts.remove((*copc.RECORDS, laz.RECORD))
    point_format, extra_size = parts.point_layout()
    compression = None
    if suffix == ".laz":
        compression = lazrs.LazVlr.new_for_compression(point_format, extra_size)
        parts.records.append(Record(*laz.RECORD, compression.record_data(), b"http://laszip.org"))
    parts.set("point_format", point_format | (COMPRESSED if compression else 0))
    parts.write_start(stream)
    compressor = laz.compressor(stream, compression) if compression else None
    put, corners = compressor.compress_many if compressor else stream.write, []
    for records in filter(len, batches):
        put(records.view(np.uint8).data)
        corners.append(parts.corners(records))
    if compressor:
        compressor.done()
    parts.mend_bounds(corners, steps=1)
    parts.finish(stream)
