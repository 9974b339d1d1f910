"""The second pass over a labelled cloud, which measures its points from the finished ground."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..data.clouds import CloudReader, take
from ..data.scratch import ScratchFile
from ..ground.dtm import Dtm
from ..ground.store import Ground
from ..ground.surface import Floats
from ..tiling.cells import Box, CellStore, within
from ..tiling.neighbours import FOREIGN, Buffer
from .code_mapping import CodeMapping
from .inference import Prediction, Predictor

_POINT = np.dtype([("points", "f8", 3), ("row", "i8")])


class Heights:
    """Add each part of a cloud's prediction, and then call `measured`.

    The ground of its neighbours counts too. They are labelled for half a buffer around it and,
    where a triangle spans a gap that is wider, as far as that triangle's circumcircle.

    Args:
        are_replaced: whether the labels are written over the codes that the records have.
    """

    def __init__(
        self,
        predictor: Predictor,
        mapping: CodeMapping,
        reader: CloudReader,
        buffer: Buffer | None,
        are_replaced: bool,
        folder: Path,
    ) -> None:
        self._predictor, self._mapping, self._reader = predictor, mapping, reader
        self._has_neighbours, self._are_replaced = buffer is not None, are_replaced
        more_ground = None if buffer is None else partial(self._ground_beyond, buffer)
        self._ground = Ground(predictor.tiling.voxel_size, folder, more_ground)
        self._unmeasured = CellStore(ScratchFile(_POINT, folder), self._ground.reach)
        self.unmeasured = 0  # the points that need a height and have not been given one

    def close(self) -> None:
        self._ground.close()
        self._unmeasured.scratch.close()

    def add(self, part: Prediction) -> NDArray[np.bool_]:
        """Keeps its ground, and the points that need a height. Returns which are ground."""
        mapping = self._mapping
        is_ground = mapping.is_ground(part.records, part.labels, self._are_replaced)
        needs = ~is_ground if mapping.options.height_above_ground else mapping.is_split(part.labels)
        self._ground.add(take(part.records, np.flatnonzero(is_ground))["points"])
        records = take(part.records, np.flatnonzero(needs & (part.records["row"] != FOREIGN)))
        points = np.empty(len(records), _POINT)
        points["points"], points["row"] = records["points"], records["row"]
        self._unmeasured.add(points)
        self.unmeasured += len(points)
        return is_ground

    def measured(self, dtm: Dtm | None) -> Iterator[tuple[NDArray[np.int64], Floats]]:
        """Rows and their heights in metres, but for those with no ground in reach. Fills `dtm`."""
        store = self._unmeasured
        wanted = np.concatenate([store.boxes(), dtm.boxes() if dtm else np.empty((0, 2, 2))])
        for block in self._ground.blocks(wanted if self._has_neighbours else None):
            for piece in store.pieces(store.runs[store.touching(block)]):
                piece = take(piece, np.flatnonzero(within(piece["points"], block)))
                heights = piece["points"][:, 2] - self._ground.levels(block, piece["points"]).z
                is_known = ~np.isnan(heights)
                self.unmeasured -= int(is_known.sum())
                yield piece["row"][is_known], heights[is_known]
            if dtm:
                dtm.fill(self._ground, block)

    def _ground_beyond(self, buffer: Buffer, boxes: Box) -> Iterator[Floats]:
        for part in self._predictor.label_parts(self._reader, buffer.beyond(boxes)):
            is_ground = self._mapping.is_ground(part.records, part.labels, self._are_replaced)
            yield part.records["points"][is_ground]
