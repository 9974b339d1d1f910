"""What two footprints tell of whether their clouds are parts of one survey."""

import enum

import numpy as np

from .clouds import Records, take
from .footprints import Footprint

_ROUNDING = 0.011  # in metres: how far two files may differ on the height of one point
_SWEEP = 1  # in seconds, which is longer than a scanner takes to pass over a cell
_FLIGHT_GAP = 3600  # in seconds, between flight lines that overlap
_SAME_GROUND = 0.25  # in metres, between two measurements of one surface
_SLAB = 0.5  # in metres, between the ceiling of one storey and the floor of the next
_CLEARANCE = 3  # in metres: something that stands on the ground comes at least this near to it


class Relation(enum.Enum):
    APART = enum.auto()  # They do not touch, or they meet at a step.
    FITTING = enum.auto()  # They meet along a seam, or divide the points by class or return.
    OVERLAPPING = enum.auto()  # They have the same points, one flight, or heights that adjoin.
    ABOVE = enum.auto()  # One is wholly above the other, and only a third file could join them.
    RESURVEYED = enum.auto()  # They overlap, and nothing shows that they are of one survey.


def relation(one: Footprint, other: Footprint) -> Relation:
    if not (len(one.cells) and len(other.cells)):
        return Relation.APART
    side = max(one.side, other.side)
    one, other = one.coarsened(side), other.coarsened(side)
    ours, do_overlap = _in_common(one, other)
    if not do_overlap and 2 * len(ours) > min(len(one.cells), len(other.cells)):
        # The gaps between sparse points can hide an overlap, and larger cells close them.
        larger = one.coarsened(2 * side), other.coarsened(2 * side)
        if (found := _in_common(*larger))[1]:
            (one, other), (ours, do_overlap) = larger, found
    theirs = take(other.cells, other.find(ours["key"]))
    if do_overlap and _are_the_same(ours, theirs):
        return Relation.OVERLAPPING
    if len(ours) and not _is_moved_copy(ours, theirs):
        # It is NaN if either has no times, and then every comparison with it is false.
        pause = np.median(
            np.maximum(ours["first"] - theirs["last"], theirs["first"] - ours["last"])
        )
        step = np.median(abs(ours["low"] - theirs["low"]))
        is_level = step <= _SAME_GROUND
        are_sorted = (one.codes or other.codes) and not one.codes & other.codes  # by class
        if pause <= _SWEEP and (is_level or are_sorted or not _are_parallel(ours, theirs)):
            return Relation.OVERLAPPING
        if pause < _FLIGHT_GAP and is_level and do_overlap:
            return Relation.OVERLAPPING
        if not pause >= _FLIGHT_GAP:
            if _are_storeys(one, other, ours, theirs):
                return Relation.OVERLAPPING
            if _divide_points(one, other, ours, theirs):
                return Relation.FITTING
    if do_overlap:
        return Relation.ABOVE if _layers(one, other)[0] >= -_ROUNDING else Relation.RESURVEYED
    return Relation.FITTING if _have_a_seam(one, other) else Relation.APART


def _in_common(one: Footprint, other: Footprint) -> tuple[Records, bool]:
    """The first one's cells in their overlap or else along their seam, and whether they overlap.

    They overlap in the cells that both surround, of which a ragged seam has only a few.
    """
    shared = one.cells[other.find(one.cells["key"]) >= 0]
    inside = shared[((one.around(shared) >= 0) & (other.around(shared) >= 0)).all(0)]
    return (inside, True) if len(inside) > len(shared) / 20 else (shared, False)


def _are_the_same(ours: Records, theirs: Records) -> bool:
    low, high, count = (abs(ours[name] - theirs[name]) for name in ("low", "high", "count"))
    # Files that round their coordinates differently put a few points in different cells.
    is_same = (np.maximum(low, high) <= _ROUNDING) & (count <= 1 + ours["count"] / 10)
    return bool(is_same.mean() >= 0.8)


def _is_moved_copy(ours: Records, theirs: Records) -> bool:
    """Whether they have the same echoes at other heights, as a flight that was processed twice."""
    is_twin = (ours["sample"] >> 32 == theirs["sample"] >> 32) & np.isfinite(ours["first"])
    one, other = (cells["sample"].astype(np.uint32).view(np.float32) for cells in (ours, theirs))
    return bool((is_twin & (abs(one - other) > _ROUNDING)).mean() > 0.1)


def _are_parallel(ours: Records, theirs: Records) -> bool:
    """Whether their lowest points are of one surface, allowing for another height datum."""
    rises = ours["low"] - theirs["low"]
    return bool(np.median(abs(rises - np.median(rises))) <= _SAME_GROUND)


def _layers(one: Footprint, other: Footprint) -> tuple[float, float]:
    """The gap between their ranges of height, and the size of the smaller range."""
    (bottom, top), (next_bottom, next_top) = sorted(
        (each.cells["low"].min(), each.cells["high"].max()) for each in (one, other)
    )
    return next_bottom - top, min(top - bottom, next_top - next_bottom)


def _are_storeys(one: Footprint, other: Footprint, ours: Records, theirs: Records) -> bool:
    """Whether one's heights begin where the other's end, and not by the chance of another datum."""
    gap, thinner = _layers(one, other)
    slab = min(_SLAB, thinner / 6)
    usual_gap = np.median(np.maximum(ours["low"] - theirs["high"], theirs["low"] - ours["high"]))
    return -_ROUNDING <= gap <= slab and (usual_gap <= slab or not _are_parallel(ours, theirs))


def _divide_points(one: Footprint, other: Footprint, ours: Records, theirs: Records) -> bool:
    """Whether each has its own returns or its own classes.

    Args:
        ours, theirs: their cells in common.
    """
    if one.returns and other.returns and not one.returns & other.returns:
        return True
    if one.codes and other.codes:
        return not one.codes & other.codes
    # With no codes to go by, one must stand on the other, as plants do on the ground.
    lower, upper = sorted([ours, theirs], key=lambda cells: np.median(cells["high"]))
    gaps, is_surface = (
        upper["low"] - lower["high"],
        np.median(lower["high"] - lower["low"]) <= one.side / 2,
    )
    stands = (gaps > 0).mean() >= 0.9 and gaps.min() <= _CLEARANCE
    return bool(stands and is_surface and not _are_parallel(ours, theirs))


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
