"""What each format provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from . import fields
from .cloud import PointCloud

CHUNK_POINTS = 500_000


class Reader(ABC):
    """A file whose header has been checked. Errors say "it": the caller adds the file's name."""

    kind: str  # what a bad file is not
    empty: PointCloud  # the file's fields, their types and its coordinate system, without points
    bounds: NDArray[np.float64] | None = None  # [2, 3]: the header's corners, unless seen wrong
    notices: Sequence[str] = ()  # what had to be guessed, each as "its columns were taken as ..."
    count: int | None = None  # of points, if the header tells
    has_waveforms = False  # inside the file or beside it, which are in no field of its points

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, path.stat().st_size
        if self.size == 0:
            raise ValueError("it is empty")

    @abstractmethod
    def chunks(self) -> Iterator[PointCloud]: ...

    @contextmanager
    def decoding_once(self, folder: Path) -> Iterator[None]:
        """Within this, a format that is slow to decode may keep its points in that folder."""
        yield


class Editor(Reader):
    """A file that can be written again in its own format, with all that it holds."""

    @abstractmethod
    def rewrite(self, stream: BinaryIO, suffix: str, columns: fields.Columns) -> None:
        """The file again, with `columns` in place of the fields so named, or after the last."""

    def check_suffix(self, suffix: str) -> None:
        """Raises if `rewrite` could not write such a file, whatever the columns."""

    def sidecars(self, target: Path) -> dict[Path, Path]:
        """The files that must be written beside a copy, each with the one that it is a copy of."""
        return {}

    def check_column(self, name: str, values: NDArray[Any]) -> None:
        """Raises if `rewrite` could not store such values."""
        if name in self.empty.attributes:
            fields.fitted(name, values, self.empty.attributes[name].dtype)


def spans(count: int) -> Iterator[slice]:
    """The rows of each chunk."""
    for start in range(0, count, CHUNK_POINTS):
        yield slice(start, min(start + CHUNK_POINTS, count))


def rows_of(columns: fields.Columns, rows: slice) -> dict[str, NDArray[Any]]:
    return {name: np.asarray(values[rows]) for name, values in columns.items()}


def cut_short(count: int, things: str = "points") -> ValueError:
    return ValueError(f"it ends before the {count:,} {things} that its header counts")
