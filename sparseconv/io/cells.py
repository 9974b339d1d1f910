"""Turning the cells of a text file into columns of values."""

import csv
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

NUMBER = re.compile(r"[-+\u2212]?([\d.,']*\d\.?(e[-+]?\d+)?|nan|inf)", re.I)  # even a bad one
SWAP_MARKS = str.maketrans(",.", ".,")  # Parsers know only the decimal point.
_MISSING = {"", "na", "n/a", "#n/a", "null", "none"}


@dataclass
class Column:
    """What a column has held so far. Its type widens from int, through float, to text."""

    name: str
    kind: type  # int, float, or object for text
    has_numbers: bool = False
    has_gaps: bool = False
    longest: int = 1  # of its cells, once they are text
    flaw: str = ""  # says which cell was the first that is not a number

    def read(self, cells: NDArray[Any], lines: Sequence[int], decimal: str) -> NDArray[Any]:
        """The values of its cells on those lines. Decimal commas arrive swapped with points."""
        while self.kind is not object:
            values = as_numbers(cells.tolist(), self.kind) if cells.dtype == object else cells
            if values is not None:
                gaps = np.isnan(values)
                self.has_numbers = self.has_numbers or not gaps.all()
                self.has_gaps = self.has_gaps or bool(gaps.any())
                return values
            self.kind = float if self.kind is int else object
        marks = SWAP_MARKS if decimal == "," else {}
        typed = {cell: cell.translate(marks).strip() for cell in set(cells)}
        self.has_numbers = self.has_numbers or any(map(NUMBER.fullmatch, typed.values()))
        self.longest = max(self.longest, *map(len, typed.values()))
        texts = [typed[cell] for cell in cells]
        if not self.flaw:
            row = next(row for row, cell in enumerate(cells) if as_numbers([cell]) is None)
            self.flaw = f"line {lines[row] + 1} has {texts[row][:40]!r} for {self.name}, "
            self.flaw += f"which is not a plain number such as 1234{decimal}5"
        return np.array(texts, object)


def as_numbers(cells: Sequence[str], kind: type = float) -> NDArray[Any] | None:
    """The cells as int64 or float64, or None if one is not of that kind. A missing float is NaN."""
    if "_" in "".join(cells):  # Python would take 1_2 for a number.
        return None
    tidy = (cell.strip().lower().replace("\u2212", "-") for cell in cells)
    for texts in [c or "nan" for c in cells], ("nan" if c in _MISSING else c for c in tidy):
        with suppress(ValueError, OverflowError):
            return np.fromiter(map(kind, texts), kind)
    return None


def parsed(lines: Sequence[str], delimiter: str, kinds: list[Any]) -> Any:
    """An array for each column: of its kind if every cell suits, or else of text.

    It is None unless each line splits into that many columns.
    """
    text, separator = "".join(lines), None if delimiter == " " else delimiter
    if separator and ' "' in text:  # NumPy misses a quote that follows a space.
        rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        is_table = [len(row) for row in rows] == [len(kinds)] * len(lines)
        return np.array(rows, object).T if is_table else None
    if not text.isascii() and re.search(r"[^\0-\xff]", text):  # unsafe for its integer parser.
        kinds = [object if kind is int else kind for kind in kinds]
    for attempt in kinds, [object if kind in (int, float) else kind for kind in kinds]:
        dtype = [("", kind) for kind in attempt]
        with suppress(ValueError, Warning), warnings.catch_warnings():
            warnings.filterwarnings("error", "loadtxt")  # An old NumPy takes 1.5 for the integer 1.
            table = np.loadtxt(lines, dtype, None, separator, quotechar='"', unpack=True, ndmin=1)
            return table if len(table[0]) == len(lines) else None  # A stray quote joins lines.
    return None
