"""A cloud of any size, sorted into square cells on disk and handed back in overlapping tiles."""

import os
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from .clouds import Columns, Records, take

TILE_POINTS = 1_200_000  # with its margin. Memory follows this.


class Tiles:
    """Reads the cloud once. Iterating then gives records, and a mask of those that are not margin.

    Args:
        margin: how far a tile's context reaches, and the side of a cell.
        file: an empty file to keep the records in.
    """

    def __init__(
        self, columns: Columns, margin: float, file: IO[bytes], advance: Callable[[], None]
    ) -> None:
        self._dtype, self._file = columns.dtype, file
        runs, written = [np.empty((0, 4), np.int64)], 0
        for records in columns.chunks():
            cells = (
                np.floor(records["points"][:, :2] / margin).clip(-(2**52), 2**52).astype(np.int64)
            )
            # Equal cells have equal keys. Others that do merely make more runs.
            order = (cells[:, 0] * 2**32 + cells[:, 1]).argsort(kind="stable")
            cells = cells.take(order, 0)
            changes = (cells[1:, 0] != cells[:-1, 0]) | (cells[1:, 1] != cells[:-1, 1])
            starts = np.r_[0, np.flatnonzero(changes) + 1]
            runs.append(np.c_[cells[starts], written + starts, np.diff(starts, append=len(cells))])
            self._file.write(take(records, order).view(np.uint8).data)
            written += len(records)
            advance()
        self._file.flush()
        self._runs = np.concatenate(runs)  # a cell's x and y, and the first of some of its records
        self.count = written

    def __iter__(self) -> Iterator[tuple[Records, NDArray[np.bool_]]]:
        pending = [(self._runs, np.ones(len(self._runs), bool))] if self.count else []
        while pending:
            runs, own = pending.pop()
            total, cells = int(runs[:, 3].sum()), runs[:, :2]
            extent = np.ptp(cells[own], axis=0)
            if total > TILE_POINTS and extent.any():
                pending += _halves(runs, own, int(extent.argmax()))
                continue
            # A single cell that is still too full goes in passes, each with a share of its points.
            passes = -(-total // TILE_POINTS)
            for first in range(passes):
                records, mask = self._read(runs, own, first, passes)
                if mask.any():
                    yield records, mask

    def _read(
        self, runs: NDArray[np.int64], own: NDArray[np.bool_], first: int, step: int
    ) -> tuple[Records, NDArray[np.bool_]]:
        size, parts = self._dtype.itemsize, []
        for start, count in runs[:, 2:].tolist():
            content = os.pread(self._file.fileno(), count * size, start * size)
            parts.append(
                np.frombuffer(content, (np.void, size))[(first - start) % step :: step].copy()
            )
        return np.concatenate(parts).view(self._dtype), own.repeat([len(part) for part in parts])


def _halves(runs: NDArray[np.int64], own: NDArray[np.bool_], axis: int) -> list[tuple[Any, Any]]:
    """Cuts a tile across an axis, in shares that will end as tiles of nearly the full size."""
    places, counts = runs[own, axis], runs[own, 3]
    tiles = max(2, int(np.ceil(1.25 * runs[:, 3].sum() / TILE_POINTS)))
    order = places.argsort()
    middle = counts[order].cumsum().searchsorted(counts.sum() * (tiles // 2) / tiles)
    cut = max(places[order[middle]], places.min() + 1)
    halves = []
    for side in (own & (runs[:, axis] < cut), own & (runs[:, axis] >= cut)):
        low, high = runs[side, :2].min(0) - 1, runs[side, :2].max(0) + 1
        near = ((runs[:, :2] >= low) & (runs[:, :2] <= high)).all(1)
        halves.append((runs[near], side[near]))
    return halves
