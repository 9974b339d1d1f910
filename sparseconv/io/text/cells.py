"""Turning the cells of a text file into columns of values."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import fields

NUMBER = re.compile(r"[-+\u2212]?([\d.,']*\d\.?(e[-+]?\d+)?|nan|inf)", re.I)  # even a bad one
SWAP_MARKS = str.maketrans(",.", ".,")  # Parsers know only the decimal point.
_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-", "--"}
_PLAIN = r"[-+\u2212]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)"
_PLAIN_NUMBER, _FORMULA = re.compile(_PLAIN, re.I), re.compile(r"['\s]*[-+=@]")
# As in a spreadsheet, an apostrophe marks as text what would be taken for something else.
_MARKABLE = re.compile(
    rf"['\s]*([-+=@].*|{_PLAIN}|{'|'.join(sorted(_MISSING - {''}))})\s*", re.I | re.S
)
# Columns under these names may well mix numbers and words, as 101, 102 and CP1.
_TEXT_NAMES = re.compile(
    r"(point|pt)?(id|name|number|no|code|notes?|desc|description|comments?|remarks?)|point|pt"
)
# So may a column of whole numbers under any name but these, if its words read as names do.
_MEASUREMENTS = re.compile(
    "|".join([*fields.COLOURS, *fields.LABELS, "intensity", "(gps)?time", ".*return.*"])
)
_NAME = re.compile(r"[^\W\d_][\w .-]+")


@dataclass
class Column:
    """What a column has held so far. Its type widens from int, through float, to text."""

    name: str
    kind: type  # int, float, or object for text
    is_attribute: bool  # and not a coordinate
    numbers: int = 0  # the cells that are plain numbers
    words: int = 0  # those that are neither numbers nor missing
    has_gaps: bool = False
    has_only_names: bool = (
        True  # whether each cell is missing, a whole number or a name such as CP1
    )
    has_long_integers: bool = False  # which float64 would round
    longest: int = 1  # of its cells, once they are text
    flaw: str = ""  # says which cell was the first that is not a number

    def read(self, cells: NDArray[Any], lines: Sequence[int], decimal: str) -> NDArray[Any]:
        """The values of its cells on those lines. Decimal commas arrive swapped with points."""
        while self.kind is not object:
            values = as_numbers(cells.tolist(), self.kind) if cells.dtype == object else cells
            if values is not None and self.is_attribute:
                self.has_long_integers |= _has_long_integers(cells, values)
            if values is not None and not (self.has_long_integers and self.kind is float):
                gaps = np.isnan(values)
                self.numbers += len(values) - int(gaps.sum())
                self.has_only_names &= bool((gaps | (values == np.rint(values))).all())
                self.has_gaps = self.has_gaps or bool(gaps.any())
                return values
            self.kind = float if self.kind is int else object
        marks = SWAP_MARKS if decimal == "," else {}
        counts = Counter(cells)
        numbers, words = _numbers_and_words(counts)
        self.numbers, self.words = self.numbers + numbers, self.words + words
        self.has_only_names = self.has_only_names and all(map(_may_be_name, counts))
        typed = {cell: _unmarked(cell.translate(marks).strip()) for cell in counts}
        self.longest = max(self.longest, *map(len, typed.values()))
        texts = [typed[cell] for cell in cells]
        flawed = (row for row, cell in enumerate(cells) if as_numbers([cell]) is None)
        if not self.flaw and (row := next(flawed, None)) is not None:
            self.flaw = f"line {lines[row] + 1} has {texts[row][:40]!r} for {self.name}, "
            self.flaw += f"which is not a plain number such as 1234{decimal}5"
        return np.array(texts, object)

    def is_damaged(self) -> bool:
        """Whether it is a column of numbers, but for a few cells."""
        name = fields.plain(self.name)
        are_names = self.has_only_names and not _MEASUREMENTS.fullmatch(name)
        is_text = are_names or _TEXT_NAMES.fullmatch(name)
        return bool(self.flaw) and not is_text and _are_numbers(self.numbers, self.words)


def marked(texts: list[str]) -> list[str]:
    """Cells of text, with an apostrophe before each that would not be read back as it is.

    Those are formulas, which a spreadsheet would run, and numbers that have few words among them.
    """
    counts = Counter(texts)
    look_numeric = _are_numbers(*_numbers_and_words(counts))
    markable = filter(_MARKABLE.fullmatch, counts)
    ambiguous = {text for text in markable if look_numeric or _FORMULA.match(text) or "'" in text}
    return [f"'{text}" if text in ambiguous else text for text in texts]


def _may_be_name(cell: str) -> bool:
    cell = cell.strip()
    return cell.isdecimal() or cell.lower() in _MISSING or bool(_NAME.fullmatch(cell))


def _has_long_integers(cells: NDArray[Any], values: NDArray[Any]) -> bool:
    long = cells[np.abs(values) > 2**53]
    return any(str(cell).strip().lstrip("-+").isdecimal() for cell in long)


def _unmarked(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _MARKABLE.fullmatch(cell) else cell


def _numbers_and_words(counts: Counter[str]) -> tuple[int, int]:
    present = [
        (cell.strip(), n) for cell, n in counts.items() if cell.strip().lower() not in _MISSING
    ]
    numbers = sum(n for cell, n in present if _PLAIN_NUMBER.fullmatch(cell))
    return numbers, sum(n for _, n in present) - numbers


def _are_numbers(numbers: int, words: int) -> bool:
    return numbers >= 2 * words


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
