"""The points that a plot shows: an even sample of a cloud, and a thin slab of it in full."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..data.clouds import CloudReader, Records
from ..data.scratch import ScratchFile
from ..data.units import Frame
from ..evaluation.comparison import Matches

_DRAWN_POINTS = 400_000
_SLAB = 1 / 50  # a section's thickness, as a share of its length
_POINT = np.dtype([("points", "f8", 3), ("codes", "i4", 2)])  # the true code, then the given one


class PlotSample:
    """Reads a cloud once. Its points are shown in metres if x and z have different units."""

    def __init__(self, cloud: CloudReader, matches: Matches) -> None:
        self._scratch, self.codes = ScratchFile(_POINT, None), set[int]()
        try:
            self._read(cloud, matches)
        except BaseException:
            self.close()
            raise

    def _read(self, cloud: CloudReader, matches: Matches) -> None:
        for records, codes in matches:
            entries = np.empty(len(records), _POINT)
            entries["points"], entries["codes"] = records["points"], np.c_[records["code"], codes]
            self.codes.update(np.unique(entries["codes"]).tolist())
            self._scratch.append(entries)
        if not self.codes:
            raise ValueError(f"{cloud.name} has no points to show")
        step, stated = self._scratch.count // _DRAWN_POINTS + 1, cloud.stated
        shown = np.concatenate([piece[::step].copy() for piece in self._scratch.pieces()])
        is_even = stated.kind == "plane" and stated.across == stated.up
        self._frame = Frame() if is_even else stated.near(shown["points"])
        shown["points"] = self._frame.to_metres(shown["points"])
        low, high = np.percentile(shown["points"], [1, 99], axis=0)
        self._middle, self._size = (low + high) / 2, (high - low).max()
        self.shown = self._without_outliers(shown)

    def section(
        self, ends: Sequence[float] | None, is_wrong: NDArray[np.bool_]
    ) -> tuple[NDArray[np.float64], Records]:
        """A line's two ends, and the points near it, with x along the line and y across it.

        Args:
            ends: x and y of each end, in the file's coordinates. By default the line runs along
                x, through the most wrong points, or through the middle if there are none.
            is_wrong: for each of `shown`.
        """
        x, y, _ = self.shown["points"].T
        if ends:
            line = self._frame.to_metres(np.c_[np.reshape(ends, (2, 2)), np.zeros(2)])[:, :2]
        else:
            counts, edges = np.histogram(y[is_wrong], round(1 / _SLAB))
            level = edges[counts.argmax() :][:2].mean() if is_wrong.any() else np.median(y)
            level = y[abs(y - level).argmin()]  # So that it meets a point.
            line = np.array(
                [[x.min(), level], [max(x.max(), np.nextafter(x.min(), np.inf)), level]]
            )
        length = float(np.hypot(*(line[1] - line[0])))
        cos, sin = (line[1] - line[0]) / length
        parts = []
        for piece in self._scratch.pieces():
            piece["points"] = self._frame.to_metres(piece["points"])
            piece = self._without_outliers(piece)
            places = piece["points"][:, :2]
            places[:] = (places - line[0]) @ [[cos, -sin], [sin, cos]]
            along, across = places.T
            parts.append(
                piece[(along >= 0) & (along <= length) & (abs(across) <= length * _SLAB / 2)]
            )
        cut = np.concatenate(parts)
        if len(cut) == 0:
            raise ValueError("no point lies near the --section; give it in the file's coordinates")
        return line, cut[:: len(cut) // _DRAWN_POINTS + 1]

    def close(self) -> None:
        self._scratch.close()

    def _without_outliers(self, entries: Records) -> Records:
        """A few distant points would shrink the rest of the plot to a dot."""
        return entries[(abs(entries["points"] - self._middle) <= 5 * self._size).all(1)]
