"""A cloud's footprint, the ground that it covers in plan, and how two footprints relate.

A footprint is a sparse raster on the world's grid. Its cells are just large enough to have few gaps
between them, and each records its points' count and their lowest and highest z.
"""

import enum
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .clouds import Records, joined, take

CELL = np.dtype([("key", "i8"), ("count", "i8"), ("low", "f4"), ("high", "f4")])

_MOST_CELLS = 2**17
_ORIGIN = -0.0045  # in metres, so that no point stored in millimetres is on a cell's border
_ROW = 2**32  # A cell's key is its x times this, plus its y.
_AROUND = np.array([x * _ROW + y for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y])
_ROUNDING = 0.011  # in metres: how far two files may differ on the height of one point
_FLIGHT_GAP = 3600  # in seconds, between flight lines that overlap
_FLIGHT_STEP = 0.25  # in metres, between the ground of those lines


class Relation(enum.Enum):
    APART = enum.auto()  # They do not touch, or they meet at a step.
    ADJOINING = enum.auto()  # They meet along a seam, and the surface goes on across it.
    OVERLAPPING = enum.auto()  # They overlap, with the same points or as lines of one flight.
    RESURVEYED = enum.auto()  # They overlap, with other points.


class Footprint(NamedTuple):
    side: float  # of a cell, in metres
    cells: Records  # of the type CELL, in the order of their keys
    period: tuple[float, float] = (math.nan, math.nan)  # the first and the last GPS time

    def coarsened(self, side: float) -> "Footprint":
        """With cells of that side, which is its own times a power of two."""
        factor, cells = round(side / self.side), self.cells.copy()
        x, y = np.divmod(cells["key"] + _ROW // 2, _ROW)
        cells["key"] = x // factor * _ROW + (y - _ROW // 2) // factor
        return self._replace(side=side, cells=_merged(cells))

    def find(self, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        """The position of each key among the cells, or -1."""
        own = np.ascontiguousarray(self.cells["key"])
        at = own.searchsorted(keys).clip(max=len(own) - 1)
        return np.where(own[at] == keys, at, -1)

    def around(self, cells: Records) -> NDArray[np.int64]:
        """[8, cells]: the positions of its own cells that are next to each of those, or -1."""
        return self.find(_AROUND[:, None] + cells["key"])


def footprint_of(chunks: Iterable[NDArray[np.float64]], finest: float) -> Footprint:
    """Of points [N, 3] in any order, with cells of the side `finest` times a power of two."""
    found = Footprint(finest, np.empty(0, CELL))
    for points in chunks:
        # The grid repeats after two billion cells, so that no coordinate is too large for a key.
        places = (np.floor((points[:, :2] - _ORIGIN) / finest) + _ROW // 4) % (_ROW // 2)
        x, y = ((places.astype(np.int64) - _ROW // 4) // round(found.side / finest)).T
        cells = np.ones(len(points), CELL)
        cells["key"], cells["low"], cells["high"] = x * _ROW + y, points[:, 2], points[:, 2]
        found = found._replace(cells=_merged(joined(found.cells, cells)))
        while len(found.cells) > _MOST_CELLS:
            found = found.coarsened(2 * found.side)
    levels = [found]
    while len(levels[-1].cells) > 4:
        levels.append(levels[-1].coarsened(2 * levels[-1].side))
    # The finest level is taken whose cells have nearly as many neighbours as at the fullest.
    fullness = [(each.around(each.cells) >= 0).sum() / max(len(each.cells), 1) for each in levels]
    return levels[int(np.argmax(np.array(fullness) >= 7 / 8 * max(fullness)))]


def relation(one: Footprint, other: Footprint) -> Relation:
    """Two footprints overlap in the cells that both surround, as no cut through a cloud gives."""
    if not (len(one.cells) and len(other.cells)):
        return Relation.APART
    side = max(one.side, other.side)
    one, other = one.coarsened(side), other.coarsened(side)
    shared = one.cells[other.find(one.cells["key"]) >= 0]
    ours = shared[((one.around(shared) >= 0) & (other.around(shared) >= 0)).all(0)]
    if len(ours) <= len(shared) / 20:  # A ragged seam has a few such cells.
        return Relation.ADJOINING if _have_a_seam(one, other) else Relation.APART
    theirs = other.cells[other.find(ours["key"])]
    low, high, count = (abs(ours[name] - theirs[name]) for name in ("low", "high", "count"))
    # Files that round their coordinates differently put a few points in different cells.
    is_same = (np.maximum(low, high) <= _ROUNDING) & (count <= 1 + ours["count"] / 10)
    if is_same.mean() >= 0.8 or (np.median(low) <= _FLIGHT_STEP and _flown_in_turn(one, other)):
        return Relation.OVERLAPPING
    return Relation.RESURVEYED


def _flown_in_turn(one: Footprint, other: Footprint) -> bool:
    (start, end), (next_start, next_end) = sorted([one.period, other.period])
    return start < end <= next_start < next_end and next_start - end < _FLIGHT_GAP


def _have_a_seam(one: Footprint, other: Footprint) -> bool:
    """Whether they touch, and heights change little more from one to the other than within each."""
    # Larger cells have enough points for their lowest and highest to be steady.
    one, other = one.coarsened(2 * one.side), other.coarsened(2 * other.side)
    ours, theirs = (
        a.cells[(b.around(a.cells) >= 0).any(0)] for a, b in ((one, other), (other, one))
    )
    if max(len(ours), len(theirs)) < min(8, len(one.cells), len(other.cells)):
        return False
    within = max(_usual_step(ours, one), _usual_step(theirs, other))
    return _usual_step(ours, other) <= 2 * within + one.side


def _usual_step(cells: Records, footprint: Footprint) -> float:
    """The median change of height from these cells to those of the footprint next to them."""
    around = footprint.around(cells)
    steps = sum(abs(footprint.cells[name][around] - cells[name]) for name in ("low", "high"))
    return float(np.median(np.extract(around >= 0, steps))) if (around >= 0).any() else 0


def _merged(cells: Records) -> Records:
    """One cell for each key, in order."""
    if len(cells) == 0:
        return cells
    cells = take(cells, cells["key"].argsort())
    starts = np.r_[0, np.flatnonzero(np.diff(cells["key"])) + 1]
    result = take(cells, starts)
    for name, combine in ("count", np.add), ("low", np.minimum), ("high", np.maximum):
        result[name] = combine.reduceat(cells[name], starts)
    return result
