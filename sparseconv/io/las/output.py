"""Writing a LAS, LAZ or COPC file from its parts, which are changed only where they must be."""

from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from ..records import Records
from . import copc, laz, laz_writer
from .header import Parts
from .statistics import Totals


def write(stream: BinaryIO, suffix: str, parts: Parts, batches: Iterable[Records]) -> None:
    """The header in `parts` has the points' layout already."""
    if suffix == copc.SUFFIX:
        copc.write_unsorted(stream, parts, batches)
        return
    parts.remove((*copc.RECORDS, laz.RECORD))
    totals = Totals(parts)
    if suffix == ".laz":
        laz_writer.write(stream, parts, totals.counting(batches))
    else:
        parts.set_point_layout(*parts.point_layout())  # It loses the bit that marks compression.
        stream.write(parts.start())
        stream.writelines(records.view(np.uint8).data for records in totals.counting(batches))
    totals.store(steps=1)
    parts.finish(stream)
