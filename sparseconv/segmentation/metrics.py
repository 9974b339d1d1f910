"""Scores over labelled points."""

from collections.abc import Sequence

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

    def summary(self) -> str:
        total = self.confusion.sum()
        accuracy = self.confusion.trace() / total
        return f"mIoU {np.nanmean(self.iou):.3f}, accuracy {accuracy:.3f}, over {total:,} points"

    def table(self) -> Table:
        table = Table("Class", "Codes")
        table.add_column("Points", justify="right")
        table.add_column("IoU", justify="right")
        for known, count, iou in zip(self.classes, self.confusion.sum(1), self.iou, strict=True):
            codes = ",".join(map(str, known.codes))
            score = "-" if np.isnan(iou) else f"{iou:.3f}"
            table.add_row(Text(known.name), codes, f"{count:,}", score)
        return table
