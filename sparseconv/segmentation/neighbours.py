"""Files that adjoin lend each other a margin, so that their seams do not show in the labels."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..notices import notice
from . import outlook
from .clouds import Columns, Records, take
from .inference import far_reach, reach
from .model import MetricSegmenter, Segmenter, in_voxels
from .places import Places
from .spool import Spool

_MARGIN = 1.5  # times the reach. A tile's margin is whole cells, so it too is about this wide.
_MOST_RIMS = 200  # files that are open at once


class Neighbours:
    """Clouds that were given together.

    A lender is read once for all its borrowers, and the rim that they need is kept on disk until
    the last has had it. Models of older formats have a grid per file, and borrow nothing.

    Args:
        borrowers: the positions of the clouds that are going to be labelled.
    """

    def __init__(
        self,
        model: Segmenter,
        clouds: Sequence[Columns],
        borrowers: Iterable[int],
        folder: Path | None = None,
    ) -> None:
        self._clouds, self._waiting, self._folder = clouds, set(borrowers), folder
        self._lends = isinstance(model, MetricSegmenter) and len(clouds) > 1
        self._places, self._margin = Places(clouds), _MARGIN * reach(model)
        self._model, self._far = model, max(self._margin, far_reach(model))
        self._rims: dict[int, tuple[Spool, set[int]]] = {}  # each with those who may yet need it

    def lent_to(self, borrower: int) -> Iterator[Records]:
        """The points of the clouds that adjoin this one, as far as its margin goes.

        Call it before reading the borrower, since choosing the lenders may read that too.
        """
        return self._lent(borrower, self._lenders(borrower)) if self._lends else iter(())

    def close(self) -> None:
        while self._rims:
            self._rims.popitem()[1][0].close()

    def _lent(self, borrower: int, lenders: list[int]) -> Iterator[Records]:
        for lender in lenders:
            if lender not in self._rims:
                self._cut_rim(lender)
            for piece in self._rims[lender][0].pieces():
                if len(wanted := self._wanted(lender, piece, [borrower])):
                    yield wanted
        self._waiting.discard(borrower)
        for lender, (_, borrowers) in list(self._rims.items()):
            if not borrowers & self._waiting:
                self._rims.pop(lender)[0].close()

    def _adjoining(self, index: int) -> list[int]:
        clouds, near = self._clouds, self._places.near(index, self._far)
        alike = (at for at in near if clouds[at].frame.meets(clouds[index].frame))
        return [at for at in alike if not self._places.coincide(at, index)]

    def _lenders(self, borrower: int) -> list[int]:
        """Of two surveys of one place only one lends: the borrower's own folder's, if it can."""
        folder, chosen = Path(self._clouds[borrower].name).parent, list[int]()
        adjoining = self._adjoining(borrower)
        for at in sorted(adjoining, key=lambda at: Path(self._clouds[at].name).parent != folder):
            if not any(self._places.coincide(at, other) for other in chosen):
                chosen.append(at)
        return chosen

    def _cut_rim(self, lender: int) -> None:
        if len(self._rims) >= _MOST_RIMS:  # The oldest is cut again if it is needed.
            self._rims.pop(next(iter(self._rims)))[0].close()
        cloud, borrowers = self._clouds[lender], self._waiting.intersection(self._adjoining(lender))
        rim = Spool(cloud.dtype, self._folder)
        self._rims[lender] = rim, borrowers
        try:
            for records in cloud.chunks():
                rim.append(self._wanted(lender, records, borrowers))
        except ValueError as error:
            notice(f"Labelling without a neighbour's margin: {error}")
            rim.count = 0
        cloud.drop_sample()

    def _wanted(self, lender: int, records: Records, borrowers: Collection[int]) -> Records:
        """Those in the borrowers' margins and, for a model that looks far, the lowest beyond."""
        is_wanted = self._are_within(self._margin, records, borrowers)
        if self._far > self._margin:
            rows, _ = outlook.lowest(in_voxels(self._model, self._clouds[lender], records))
            is_wanted[rows] |= self._are_within(self._far, take(records, rows), borrowers)
        return take(records, np.flatnonzero(is_wanted))

    def _are_within(
        self, gap: float, records: Records, borrowers: Collection[int]
    ) -> NDArray[np.bool_]:
        (x, y, _), result = records["points"].T, np.zeros(len(records), bool)
        for low, high in self._places.boxes[list(borrowers)]:
            (left, bottom), (right, top) = low - gap, high + gap
            result |= (x >= left) & (x <= right) & (y >= bottom) & (y <= top)
        return result
