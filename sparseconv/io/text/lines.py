"""A line of a text file: splitting it into cells, changing some of them, and spelling new ones."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import fields
from .cells import marked

BLANK = ' \t\r\n,;|"\x1a\ufeff'  # A spreadsheet's empty row keeps its delimiters.
COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|//)+\s*")  # but not a spreadsheet's #VALUE!
DELIMITERS = ("\t", ";", ",", "|", " ")  # A space stands for any run of white space.
BLOCK_ROWS = 1000  # few enough that their cells, each a Python object, stay in the cache

# For each delimiter, a cell as it is typed, with its quotes.
_QUOTED = '"(?:[^"]|"")*"'
_CELL = {mark: re.compile(rf"(?<![^{mark}])((?: *{_QUOTED})?[^{mark}]*)") for mark in DELIMITERS}
_CELL[" "] = re.compile(rf"({_QUOTED}\S*|\S+)")


def split(line: str, delimiter: str) -> list[str]:
    """The line's cells, without their quotes or the space around them."""
    line = " ".join(_CELL[" "].findall(line)) if delimiter == " " else line
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def completed(line: str, number: int, later: Iterator[tuple[int, str]], delimiter: str) -> str:
    """The line, joined to the later ones for as long as a quoted cell goes on."""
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


def edited(line: str, delimiter: str, places: list[int], cells: Sequence[str]) -> str:
    """The line with the first `cells` at those places, and the others added at its end."""
    if places:
        pieces = _CELL[delimiter].split(line)  # what comes before a cell, the cell, and so on
        for place, cell in zip(places, cells, strict=False):
            pieces[2 * place + 1] = cell
        line = "".join(pieces)
    return delimiter.join([line, *cells[len(places) :]])


def spelt(columns: fields.Columns, delimiter: str, decimal: str) -> Iterator[Sequence[str]]:
    """Each row's cells, with the fewest digits that read back the same."""
    for start in range(0, len(next(iter(columns.values()))), BLOCK_ROWS):
        block = (np.asarray(values[start : start + BLOCK_ROWS]) for values in columns.values())
        yield from zip(*(_texts(values, delimiter, decimal) for values in block), strict=True)


def _texts(values: NDArray[Any], delimiter: str, decimal: str) -> list[str]:
    texts = (values.astype(np.uint8) if values.dtype == bool else values).astype(str).tolist()
    if values.dtype.kind not in "biuf":
        return [quoted(text, delimiter) for text in marked(texts)]
    if decimal == "," and values.dtype.kind == "f":
        return [quoted(text.replace(".", ","), delimiter) for text in texts]
    return texts


def quoted(cell: str, delimiter: str) -> str:
    is_plain = delimiter not in cell and '"' not in cell and cell.isprintable()
    return cell if is_plain and (cell or delimiter != " ") else '"' + cell.replace('"', '""') + '"'
