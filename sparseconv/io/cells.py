"""The cells of a text file: reading a column of them as values, and spelling values as cells."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import fields
from .reader import rows_of

# What is meant as a number, even if it is badly written.
NUMBER = re.compile(r"[-+\u2212]?([\d.,']*\d\.?(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
MISSING = {"na", "n/a", "#n/a", "null", "none"}
_SPELLING_ROWS = 250  # few enough that their cells, each a Python object, stay in the cache


@dataclass
class Column:
    """What a column has held so far. Its type widens from integers, through floats, to text."""

    name: str
    kind: type  # int, float or object
    has_numbers: bool = False
    has_gaps: bool = False
    longest: int = 1  # of its cells, if they are text
    flaw: str = ""  # says which cell was the first that is not a number

    def read(self, cells: NDArray[Any], lines: Sequence[int], decimal: str) -> NDArray[Any]:
        """The values of cells from those lines. NumPy may have parsed them already."""
        if cells.dtype != object:
            self.has_numbers = True
            return cells
        texts = list(map(str.strip, cells))
        while self.kind is not object:
            with suppress(ValueError, OverflowError):
                gaps = np.isnan(values := _numbers(texts, decimal, self.kind))
                self.has_numbers |= not gaps.all()
                self.has_gaps |= bool(gaps.any())
                return values
            self.kind = float if self.kind is int else object
        self.has_numbers = self.has_numbers or any(map(NUMBER.fullmatch, set(texts)))
        self.longest = max(self.longest, *map(len, texts))
        if not self.flaw:
            place = next(n for n, text in enumerate(texts) if value(text, decimal) is None)
            self.flaw = (
                f"line {lines[place] + 1} has {texts[place][:40]!r} for {self.name}, "
                f"which is not a plain number such as 1234{decimal}5"
            )
        return np.array(texts, object)


def value(cell: str, decimal: str = ".") -> float | None:
    with suppress(ValueError):
        return _numbers([cell], decimal, float)[0]
    return None


def _numbers(cells: list[str], decimal: str, kind: type) -> NDArray[Any]:
    """The cells as int64 or float64, as `kind` is int or float. A missing float is NaN."""
    if decimal == ",":  # A point would mark thousands, so it is made to fail.
        cells = [cell.replace(".", "?").replace(",", ".") for cell in cells]
    if "_" in "".join(cells):
        raise ValueError("Python would take 1_2 for a number")
    with suppress(ValueError):
        return np.fromiter(map(kind, cells), kind)
    tidy = ["nan" if not c or c.lower() in MISSING else c.replace("\u2212", "-") for c in cells]
    return np.fromiter(map(kind, tidy), kind)


def spelt(columns: fields.Columns, delimiter: str, decimal: str) -> Iterator[Sequence[str]]:
    """Each row's cells, with the fewest digits that read back the same."""
    for start in range(0, len(next(iter(columns.values()))), _SPELLING_ROWS):
        block = rows_of(columns, slice(start, start + _SPELLING_ROWS)).values()
        yield from zip(*(_texts(values, delimiter, decimal) for values in block), strict=True)


def _texts(values: NDArray[Any], delimiter: str, decimal: str) -> list[str]:
    texts = (values.astype(np.uint8) if values.dtype == bool else values).astype(str).tolist()
    if values.dtype.kind not in "biuf":  # A spreadsheet would run these as formulas.
        return [quoted(re.sub(r"^(?=\s*[-+=@])", "'", text), delimiter) for text in texts]
    return texts if decimal == "." else [quoted(t.replace(".", ","), delimiter) for t in texts]


def quoted(cell: str, delimiter: str) -> str:
    is_plain = delimiter not in cell and '"' not in cell and cell.isprintable()
    return cell if is_plain and (cell or delimiter != " ") else '"' + cell.replace('"', '""') + '"'
