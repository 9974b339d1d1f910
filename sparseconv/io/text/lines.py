"""Splitting a line of text into cells, replacing some of them, and formatting new ones."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import fields
from .inference import escaped

BLANK = ' \t\r\n,;|"\x1a\ufeff'  # A spreadsheet's empty row keeps its delimiters.
COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|//)+\s*")  # but not a spreadsheet's #VALUE!
DELIMITERS = ("\t", ";", ",", "|", " ")  # A space stands for any run of white space.
BLOCK_ROWS = 1000  # The cells of so many rows, each a Python object, fit in the CPU cache.

# These match a cell with its quotes and spaces, which `csv` would drop and a copy must keep.
_QUOTED = '"(?:[^"]|"")*"'
_CELL = {mark: re.compile(rf"(?<![^{mark}])((?: *{_QUOTED})?[^{mark}]*)") for mark in DELIMITERS}
_CELL[" "] = re.compile(rf"({_QUOTED}\S*|\S+)")


def split(line: str, delimiter: str) -> list[str]:
    """The line's cells, without their quotes or the space around them."""
    line = " ".join(_CELL[" "].findall(line)) if delimiter == " " else line
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def completed(line: str, number: int, later: Iterator[tuple[int, str]], delimiter: str) -> str:
    """Joins the later lines to this one until its open quote is closed."""
    width, taken = len(split(line, delimiter)), [line]
    if len(split(line.rstrip("\r\n") + delimiter + "0", delimiter)) > width:
        return line  # One more cell can follow, so no quote is open.
    for _, more in later:
        taken.append(more)
        if more.count('"') % 2:
            if all(len(split(part, delimiter)) == width for part in taken):
                break  # Two stray quotes, such as ditto marks, must not swallow points.
            return "".join(taken)
    raise ValueError(f"line {number + 1} opens a quote that it never closes")


def edited(line: str, delimiter: str, indices: list[int], cells: Sequence[str]) -> str:
    """Replaces the cells at `indices` with the first of `cells`, and appends the rest."""
    if indices:
        pieces = _CELL[delimiter].split(line)  # what comes before a cell, the cell, and so on
        for index, cell in zip(indices, cells, strict=False):
            pieces[2 * index + 1] = cell
        line = "".join(pieces)
    return delimiter.join([line, *cells[len(indices) :]])


def formatted(columns: fields.Columns, delimiter: str, decimal: str) -> Iterator[Sequence[str]]:
    """Each row's cells, with the fewest digits that read back the same."""
    for start in range(0, len(next(iter(columns.values()))), BLOCK_ROWS):
        block = (np.asarray(values[start : start + BLOCK_ROWS]) for values in columns.values())
        yield from zip(*(_texts(values, delimiter, decimal) for values in block), strict=True)


def _texts(values: NDArray[Any], delimiter: str, decimal: str) -> list[str]:
    texts = (values.astype(np.uint8) if values.dtype == bool else values).astype(str).tolist()
    if values.dtype.kind not in "biuf":
        return [quoted(text, delimiter) for text in escaped(texts)]
    if decimal == "," and values.dtype.kind == "f":
        return [quoted(text.replace(".", ","), delimiter) for text in texts]
    return texts


def quoted(cell: str, delimiter: str) -> str:
    is_plain = delimiter not in cell and '"' not in cell and cell.isprintable()
    return cell if is_plain and (cell or delimiter != " ") else '"' + cell.replace('"', '""') + '"'
