"""Scores over labelled points."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.table import Table
from rich.text import Text

from .classes import UNLABELLED, Class


class Scores:
    """A confusion matrix, truth by prediction. Unlabelled points are left out."""

    def __init__(self, classes: Sequence[Class]) -> None:
        self.classes = classes
        self.confusion = np.zeros((len(classes), len(classes)), np.int64)

    def add(self, truth: NDArray[np.int64], predicted: NDArray[np.int64]) -> None:
        cells = (truth * len(self.classes) + predicted)[truth != UNLABELLED]
        counts = np.bincount(cells, minlength=self.confusion.size)
        self.confusion += counts.reshape(self.confusion.shape)

    @property
    def iou(self) -> NDArray[np.float64]:
        """Per class. NaN, and left out of the mean, for one neither present nor predicted."""
        hits = self.confusion.diagonal()
        union = self.confusion.sum(0) + self.confusion.sum(1) - hits
        return np.where(union > 0, hits / union.clip(1), np.nan)

    @property
    def mean_iou(self) -> float:
        return float(np.nanmean(self.iou))

    @property
    def accuracy(self) -> float:
        return float(self.confusion.trace() / self.confusion.sum())

    def summary(self) -> str:
        total = self.confusion.sum()
        return f"mIoU {self.mean_iou:.3f}, accuracy {self.accuracy:.3f}, over {total:,} points"

    def as_dict(self) -> dict[str, Any]:
        """Ready for JSON, which has no NaN."""
        ious = [None if np.isnan(iou) else float(iou) for iou in self.iou]
        return {
            "mean_iou": self.mean_iou,
            "accuracy": self.accuracy,
            "points": int(self.confusion.sum()),
            "iou": {known.name: iou for known, iou in zip(self.classes, ious, strict=True)},
            "confusion": self.confusion.tolist(),
        }

    def confusion_lines(self) -> list[str]:
        """As plain lines, since a table of many classes would be cut to the terminal's width."""
        names = [f"{number} {known.name}" for number, known in enumerate(self.classes, 1)]
        left, width = max(map(len, names)), len(f"{self.confusion.max():,}") + 2
        rows = zip(["", *names], [range(1, len(names) + 1), *self.confusion], strict=True)
        return [name.ljust(left) + "".join(f"{n:{width},}" for n in row) for name, row in rows]

    def table(self) -> Table:
        table = Table("Class", "Codes")
        table.add_column("Points", justify="right")
        table.add_column("IoU", justify="right")
        for known, count, iou in zip(self.classes, self.confusion.sum(1), self.iou, strict=True):
            codes = ",".join(map(str, known.codes))
            score = "-" if np.isnan(iou) else f"{iou:.3f}"
            table.add_row(Text(known.name), codes, f"{count:,}", score)
        return table
