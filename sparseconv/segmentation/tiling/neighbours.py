"""Buffers, which keep the seams between files out of their labels.

A file's buffer is the points around it from the other files of its survey. Two files are of one
survey if they share a frame and, wherever their footprints overlap, hold the same points, are of
one flight over unchanged ground, or divide the points by height, class or return.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data import grid
from ..data.clouds import CloudReader, Records, joined, take
from ..data.scratch import ScratchFile
from ..data.units import Frame
from .catalog import Box, Catalog, notice_no_buffer
from .colour_depth import share_colour_depth
from .engine import Tiling

_WIDTH = 1.5  # times the tiling's buffer. A tile's is whole cells, so it is about this wide.
_MOST_EXTRACTS = 200  # files that are open at once


class _Extract(NamedTuple):
    """The points of one cloud that are in the buffers of some others."""

    points: ScratchFile
    clouds: set[int]


class Neighbours:
    """Clouds that were given together.

    A neighbour is read once for all the buffers that it is in, and those points are kept on disk
    until the last has had them.

    Args:
        waiting: the positions of the clouds that are going to be labelled.
        folder: whose disk to use.
        one_survey: whether to take them all for parts of one cloud, without testing that.
    """

    def __init__(
        self,
        tiling: Tiling,
        clouds: Sequence[CloudReader],
        waiting: Iterable[int],
        folder: Path | None = None,
        one_survey: bool = False,
    ) -> None:
        self._tiling, self._clouds, self._folder = tiling, clouds, folder
        self._waiting = set(waiting)
        self._catalog = Catalog(clouds, tiling.voxel_size, folder, one_survey)
        self._width = _WIDTH * tiling.buffer
        self._far = max(self._width, tiling.far_buffer)
        self._extracts: dict[tuple[Hashable, int], _Extract] = {}  # by frame and neighbour
        self._surveys: dict[int, list[int]] = {}
        self._has_colour_depth = False

    def around(self, index: int) -> list[int]:
        """The clouds that give this one its buffer."""
        if len(self._clouds) < 2 or not self._tiling.on_world_grid:
            return []
        if index not in self._surveys:
            self._surveys[index] = self._catalog.survey(index, self._far)
        return self._surveys[index]

    def buffer_of(self, index: int) -> Iterator[Records]:
        """Call it before reading the cloud: it may read that too, and settles its colour depth."""
        for key, extract in list(self._extracts.items()):
            if not extract.clouds & self._waiting:
                self._extracts.pop(key).points.close()
        self._waiting.discard(index)
        if not (neighbours := self.around(index)):
            return iter(())
        if not self._has_colour_depth:
            share_colour_depth(self._clouds, self.around)
            self._has_colour_depth = True
        return self._buffer(index, neighbours)

    def close(self) -> None:
        self._catalog.close()
        while self._extracts:
            self._extracts.popitem()[1].points.close()

    def _buffer(self, index: int, neighbours: list[int]) -> Iterator[Records]:
        """The points near its box and, with a far buffer, the minimum-z raster beyond those."""
        cloud = self._clouds[index]
        box, lowest = self._catalog.boxes(cloud.frame)[[index]], np.empty(0, cloud.dtype)
        for neighbour in neighbours:
            for piece in self._extract_for(index, neighbour).points.pieces():
                if len(rows := np.flatnonzero(_are_within(self._width, box, piece))):
                    yield take(piece, rows)
                rows = np.flatnonzero(_are_within(self._far, box, piece))
                lowest = joined(lowest, take(piece, rows))
                lowest = take(lowest, self._lowest(lowest))
        if len(rows := np.flatnonzero(~_are_within(self._width, box, lowest))):
            yield take(lowest, rows)

    def _extract_for(self, index: int, neighbour: int) -> _Extract:
        frame = self._clouds[index].frame
        if (key := (frame.key, neighbour)) not in self._extracts:
            if len(self._extracts) >= _MOST_EXTRACTS:  # The oldest is made again if need be.
                self._extracts.pop(next(iter(self._extracts))).points.close()
            near = self._waiting.intersection(self._catalog.near(frame, neighbour, self._far))
            clouds = {index, *(at for at in near if self._clouds[at].frame.key == frame.key)}
            self._extracts[key] = self._extract(frame, neighbour, clouds)
        return self._extracts[key]

    def _extract(self, frame: Frame, neighbour: int, clouds: set[int]) -> _Extract:
        """It is whole, or empty if the neighbour is damaged. Any other error leaves none."""
        boxes = self._catalog.boxes(frame)[list(clouds)]
        points = ScratchFile(self._clouds[neighbour].dtype, self._folder)
        try:
            for records in self._catalog.chunks(frame, neighbour):
                is_wanted, rows = _are_within(self._width, boxes, records), self._lowest(records)
                is_wanted[rows] |= _are_within(self._far, boxes, take(records, rows))
                points.append(take(records, np.flatnonzero(is_wanted)))
        except ValueError as error:
            notice_no_buffer(error)
            points.count = 0
        except BaseException:
            points.close()
            raise
        return _Extract(points, clouds)

    def _lowest(self, records: Records) -> NDArray[np.int64]:
        """The rows of the minimum-z raster, if there is a far buffer."""
        if self._far == self._width or len(records) == 0:
            return np.empty(0, np.int64)
        return grid.lowest(self._tiling.in_voxels(self._clouds[0], records))[0]


def _are_within(gap: float, boxes: Box, records: Records) -> NDArray[np.bool_]:
    (x, y, _), result = records["points"].T, np.zeros(len(records), bool)
    for low, high in boxes:
        (left, bottom), (right, top) = low - gap, high + gap
        result |= (x >= left) & (x <= right) & (y >= bottom) & (y <= top)
    return result
