"""The octree of a COPC file: a node holds an even sample of its cube, and its children the rest."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NODE_POINTS = 100_000  # A cube with no more points than this is not split.
_CELLS = 128  # along each side of a node, which takes one point from each cell
_DEEPEST = 30  # Keys are int32, and no depth would part copies of one point.


class Key(NamedTuple):
    """A cube's depth, and its position among the cubes of that depth."""

    depth: int
    x: int
    y: int
    z: int


class Cube(NamedTuple):
    """The root, as a COPC file describes it."""

    x: float  # of its centre
    y: float
    z: float
    half_side: float
    spacing: float  # between the points that it holds itself


def cube_around(points: NDArray[np.float64]) -> Cube:
    """A cube that starts at the points' lowest corner, as some readers assume from the bounds."""
    low, high = (points.min(0), points.max(0)) if len(points) else np.zeros((2, 3))
    half_side = float((high - low).max() / 2) or 1.0
    x, y, z = low + half_side
    return Cube(x, y, z, half_side, 2 * half_side / _CELLS)


def split(points: NDArray[np.float64], cube: Cube) -> Iterator[tuple[Key, NDArray[np.intp]]]:
    """Each node and its rows of `points` [N, 3], with parents before their children."""
    corner = np.array([cube.x, cube.y, cube.z]) - cube.half_side
    pending = [(Key(0, 0, 0, 0), np.arange(len(points)))] if len(points) else []
    while pending:
        key, rows = pending.pop()
        if len(rows) <= NODE_POINTS or key.depth == _DEEPEST:
            yield key, rows
            continue
        side = 2 * cube.half_side / 2**key.depth
        cells, octants = np.zeros(len(rows), np.int32), np.zeros(len(rows), np.uint8)
        for axis, place in enumerate((key.x, key.y, key.z)):
            fractions = (points[rows, axis] - corner[axis]) / side - place
            steps = np.clip(fractions * _CELLS, 0, _CELLS - 1).astype(np.uint8)
            cells, octants = cells * _CELLS + steps, octants * 2 + (steps >= _CELLS // 2)
        is_own = np.zeros(len(rows), bool)
        is_own[np.unique(cells, return_index=True)[1]] = True
        yield key, rows[is_own]
        for octant, (x, y, z) in enumerate(np.ndindex(2, 2, 2)):
            if len(inside := rows[~is_own & (octants == octant)]):
                child = Key(key.depth + 1, 2 * key.x + x, 2 * key.y + y, 2 * key.z + z)
                pending.append((child, inside))
