"""Files that adjoin lend each other a margin, so that their seams do not show in the labels."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..notices import notice
from .clouds import Columns, Records, take
from .inference import reach
from .model import MetricSegmenter, Segmenter
from .spool import Spool

Box = NDArray[np.float64]  # [..., 2, 2]: the low and the high corner, in x and y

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
        self._margin = _MARGIN * reach(model)
        self._rims: dict[int, tuple[Spool, set[int]]] = {}  # each with those who may yet need it

    def lent_to(self, borrower: int) -> Iterator[Records]:
        """The points of the clouds that adjoin this one, as far as its margin goes."""
        if not self._lends:
            return
        for lender in self._lenders(borrower):
            if lender not in self._rims:
                self._cut_rim(lender)
            for piece in self._rims[lender][0].pieces():
                if len(rows := np.flatnonzero(self._is_near(piece, borrower))):
                    yield take(piece, rows)
        self._waiting.discard(borrower)
        for lender, (_, borrowers) in list(self._rims.items()):
            if not borrowers & self._waiting:
                self._rims.pop(lender)[0].close()

    def close(self) -> None:
        while self._rims:
            self._rims.popitem()[1][0].close()

    @cached_property
    def _boxes(self) -> Box:
        return np.stack([_box_of(cloud) for cloud in self._clouds])

    def _adjoining(self, index: int) -> list[int]:
        boxes, box = self._boxes, self._boxes[index]
        is_near = (_overlap(boxes, box) > -self._margin).all(-1) & ~_coincide(boxes, box)
        frame = self._clouds[index].frame if is_near.any() else None
        return [
            at for at in np.flatnonzero(is_near).tolist() if self._clouds[at].frame.meets(frame)
        ]

    def _lenders(self, borrower: int) -> list[int]:
        """Of two surveys of one place only one lends: the borrower's own folder's, if it can."""
        folder, chosen = Path(self._clouds[borrower].name).parent, list[int]()
        adjoining = self._adjoining(borrower)
        for at in sorted(adjoining, key=lambda at: Path(self._clouds[at].name).parent != folder):
            if not _coincide(self._boxes[chosen], self._boxes[at]).any():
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
                is_near = np.any([self._is_near(records, each) for each in borrowers], 0)
                rim.append(take(records, np.flatnonzero(is_near)))
        except ValueError as error:
            notice(f"Labelling without a neighbour's margin: {error}")
            rim.count = 0
        cloud.drop_sample()

    def _is_near(self, records: Records, borrower: int) -> NDArray[np.bool_]:
        (left, bottom), (right, top) = self._boxes[borrower] + [[-self._margin], [self._margin]]
        x, y, _ = records["points"].T
        return (x >= left) & (x <= right) & (y >= bottom) & (y <= top)


def _box_of(cloud: Columns) -> Box:
    """From its header or else its points. It is NaN, and so near nothing, if it has none."""
    box = np.full((2, 2), np.nan)
    try:
        bounds = cloud.source.bounds if cloud.source else None
        # Some sensors store a miss as a point at zero, which a header's bounds would take in.
        if bounds is not None and cloud.frame.kind == "plane" and bounds[:, :2].all():
            return cloud.frame.to_metres(bounds)[:, :2]
        for records in cloud.chunks():
            x, y, _ = records["points"].T
            if (is_hit := (x != 0) | (y != 0)).any():
                x, y = x[is_hit], y[is_hit]
                box = np.array(
                    [np.fmin(box[0], [x.min(), y.min()]), np.fmax(box[1], [x.max(), y.max()])]
                )
    except ValueError:  # It is reported when its own turn comes.
        box[:] = np.nan
    cloud.drop_sample()
    return box


def _overlap(boxes: Box, box: Box) -> NDArray[np.float64]:
    """Along x and y. A gap is negative."""
    return np.minimum(boxes[:, 1], box[1]) - np.maximum(boxes[:, 0], box[0])


def _coincide(boxes: Box, box: Box) -> NDArray[np.bool_]:
    """Whether they are scans of one place, or scans that each have their own sensor at zero."""
    smaller = np.minimum(boxes[:, 1] - boxes[:, 0], box[1] - box[0])
    share_zero = (np.maximum(boxes[:, 0], box[0]) < 0) & (np.minimum(boxes[:, 1], box[1]) > 0)
    return (_overlap(boxes, box) >= smaller / 2).all(-1) | share_zero.all(-1)
