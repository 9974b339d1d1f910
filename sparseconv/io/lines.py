"""The lines of a text file: splitting them into cells, and changing a cell."""

import csv
import re
from collections.abc import Iterator

BOM = "\ufeff"
BLANK = f' \t\r\n,;|"\x1a{BOM}'  # A spreadsheet's empty row keeps its delimiters.
COMMENT = re.compile(rf"[\s{BOM}]*(#(?!N/A|[A-Z/0]+[!?])|//)+\s*")  # but not Excel's #VALUE!
DELIMITERS = ("\t", ";", ",", "|", " ")  # A space stands for any run of white space.

_QUOTED = '"(?:[^"]|"")*"'
_CELL = {d: re.compile(rf"(?<![^{d}])( *{_QUOTED}[^{d}]*|[^{d}]*)") for d in DELIMITERS}
_CELL[" "] = re.compile(rf"({_QUOTED}\S*|\S+)")


def split(line: str, delimiter: str) -> list[str]:
    """The line's cells, without their quotes."""
    if '"' not in line:
        return line.split(None if delimiter == " " else delimiter)
    line = " ".join(_CELL[" "].findall(line)) if delimiter == " " else line
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def completed(line: str, number: int, later: Iterator[tuple[int, str]], delimiter: str) -> str:
    """The line, joined to the later ones for as long as a quoted cell goes on."""
    cells = split(line, delimiter)
    if len(split(line.rstrip("\r\n") + delimiter + "0", delimiter)) > len(cells):
        return line  # One more cell can follow, so no quote is open.
    taken = [line]
    for _, more in later:
        taken.append(more)
        if more.count('"') % 2:
            break
    # Two stray quotes, such as ditto marks, must not swallow the points between them.
    are_points = all(len(split(part, delimiter)) == len(cells) for part in taken)
    if are_points or "".join(taken).count('"') % 2:
        raise ValueError(f"line {number + 1} opens a quote that it never closes")
    return "".join(taken)


def is_count(line: str) -> bool:
    return line.strip(BLANK).isdecimal()


def edited(line: str, delimiter: str, width: int, new: dict[int, str]) -> str:
    """The line with the cells at those places replaced or added, and the rest as it was."""
    if min(new) >= width:
        return delimiter.join([line, *new.values()])
    pieces = _CELL[delimiter].split(line)  # what comes before a cell, the cell, and so on
    for place, cell in new.items():
        if place < width:
            pieces[2 * place + 1] = cell
        else:
            pieces += delimiter, cell
    return "".join(pieces)
