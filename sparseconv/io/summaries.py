"""Telling a spreadsheet's row of totals from a point."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from .layout import Layout
from .lines import split

_TOTALS = r"(sub-?|grand )?tot(als?|aux|ale?|aal)|sum|summe|gesamt|somme|suma|mean|average|avg"
_TOTAL = re.compile(rf"((.* )?total|{_TOTALS}|moyenne|mittelwert) ?:?", re.I)
# These may also name a point, so they count only in the last row.
_STATISTIC = re.compile(r"(min|max|minimum|maximum|median|count|std|stdev) ?:?", re.I)
# Each word of `_TOTAL` holds one of these.
_PARTS = ("tot", "sum", "gesamt", "somme", "mean", "average", "avg", "moyenne", "mittelwert")


def check_labels(lines: Mapping[int, str], layout: Layout, is_last: bool = False) -> None:
    """Raises for a row that starts with a word such as Total, or has one and no coordinates.

    Args:
        lines: by their numbers from 0.
        is_last: whether they are the file's last.
    """
    if not (is_last or _may_have_total("".join(lines.values()))):
        return
    for number, line in lines.items():
        cells = split(line, layout.delimiter)
        has_place = any(
            c for name, c in zip(layout.names, cells, strict=False) if name in layout.axes
        )
        for cell in [*filter(None, cells)][: 1 if has_place else None]:
            if _TOTAL.fullmatch(cell) or (is_last and _STATISTIC.fullmatch(cell)):
                raise ValueError(
                    f"line {number + 1} is a {cell[:40]!r} row, not a point; remove it"
                )


def _may_have_total(text: str) -> bool:
    """A search for plain words is far faster than splitting each line."""
    text = text.lower()
    return any(part in text for part in _PARTS)


class Sums:
    """Finds a last row that is the sum of those above it, whatever it is called."""

    def __init__(self) -> None:
        self._sum, self._reach = np.zeros((2, 3))
        self._last = np.empty((0, 3))

    def add(self, points: NDArray[np.float64]) -> None:
        above = np.concatenate([self._last, points[:-1]])
        above = above[np.isfinite(above).all(1)]
        with np.errstate(over="ignore", invalid="ignore"):
            self._sum += above.sum(0)
        self._reach = np.maximum(self._reach, np.abs(above).max(0, initial=0))
        self._last = points[-1:].copy()

    def check(self, line: int) -> None:
        """The sum must lie well beyond the points, since a corner of a grid may be one too."""
        last = self._last[0]
        is_far = np.count_nonzero(np.abs(last) / 2 > self._reach) >= 2
        if is_far and np.isfinite(last).all() and np.allclose(last, self._sum, rtol=1e-4, atol=0):
            raise ValueError(
                f"line {line + 1} is the sum of those above it, not a point; remove it"
            )
