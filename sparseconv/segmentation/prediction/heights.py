"""The second pass over a labelled cloud, which measures its points from the finished ground."""

from collections.abc import Iterator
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

_WAITING = np.dtype([("points", "f8", 3), ("row", "i8")])


class Heights:
    """Add each part of a cloud's prediction, and then call `measured`.

    A cloud's neighbours are labelled for `buffer.margin` around it, and their ground counts too.
    Where a triangle spans a gap that reaches farther, they are labelled as far as that.
    """

    def __init__(
        self,
        predictor: Predictor,
        mapping: CodeMapping,
        reader: CloudReader,
        buffer: Buffer | None,
        folder: Path,
    ) -> None:
        self._predictor, self._mapping, self._reader = predictor, mapping, reader
        supplier = None if buffer is None else lambda boxes: self._ground_beyond(buffer, boxes)
        self._ground = Ground(predictor.tiling.voxel_size, folder, supplier)
        self._waiting = CellStore(ScratchFile(_WAITING, folder), self._ground.reach)
        self.unmeasured = 0  # the points that need a height and have not been given one

    def close(self) -> None:
        self._ground.close()
        self._waiting.scratch.close()

    def add(self, part: Prediction) -> NDArray[np.bool_]:
        """Keeps its ground, and the points that need a height. Returns which are ground."""
        mapping = self._mapping
        is_ground = mapping.is_ground(part.records, part.labels)
        needs = ~is_ground if mapping.options.height_above_ground else mapping.is_split(part.labels)
        self._ground.add(take(part.records, np.flatnonzero(is_ground))["points"])
        records = take(part.records, np.flatnonzero(needs & (part.records["row"] != FOREIGN)))
        waiting = np.empty(len(records), _WAITING)
        waiting["points"], waiting["row"] = records["points"], records["row"]
        self._waiting.add(waiting)
        self.unmeasured += len(waiting)
        return is_ground

    def measured(self, dtm: Dtm | None) -> Iterator[tuple[NDArray[np.int64], Floats]]:
        """Rows and their heights in metres, but for those with no ground in reach. Fills `dtm`."""
        store = self._waiting
        for block in self._ground.blocks():
            for piece in store.pieces(store.runs[store.touching(block)]):
                piece = take(piece, np.flatnonzero(within(piece["points"], block)))
                heights = piece["points"][:, 2] - self._ground.levels(block, piece["points"]).z
                is_known = ~np.isnan(heights)
                self.unmeasured -= int(is_known.sum())
                yield piece["row"][is_known], heights[is_known]
            if dtm:
                dtm.fill(self._ground, block)

    def _ground_beyond(self, buffer: Buffer, boxes: Box) -> Iterator[Floats]:
        for part in self._predictor.label_parts(self._reader, buffer.extension(boxes)):
            is_ground = self._mapping.is_ground(part.records, part.labels)
            yield part.records["points"][is_ground]
