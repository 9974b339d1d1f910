"""Working out, from its first lines, how a text file lays out its points."""

import re
from statistics import mode
from typing import NamedTuple

import numpy as np

from . import fields, naming
from .cells import MISSING, NUMBER, value
from .lines import BLANK, COMMENT, DELIMITERS, is_count, split

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"(?<=\d)[ \xa0\u202f](?=\d{3}\b)")
_UNIT = re.compile(r"[(\[].{0,200}[)\]]$")
_AXES = [fields.AXES, *(("easting", "northing", up) for up in ("z", "elevation", "height"))]

Rows = dict[int, list[str]]  # the cells of each line, by its number from 0


class Layout(NamedTuple):
    delimiter: str
    decimal: str
    names: list[str]  # of each column; empty if it is skipped, or only a spare delimiter makes it
    axes: list[str]
    header: int | None  # the line of names, counted from 0
    start: int  # the first line of points


def find_layout(lines: list[str], is_pts: bool, given: list[str] | None) -> Layout:
    if any("\0" in line for line in lines):
        raise ValueError("it is not UTF-8 text; if it is UTF-16, save it as UTF-8")
    if is_pts and "".join(lines).strip() == "0":
        return Layout(" ", ".", names := given or [*fields.AXES], _axes(names), None, len(lines))
    used = {n: line for n, line in enumerate(lines) if line.strip(BLANK)}
    has_ids = given is not None and given[0] not in _axes(given)  # which may look like "#12"
    delimiter, rows = _rows({n: t for n, t in used.items() if has_ids or not COMMENT.match(t)})
    width = mode(len(row) for row in rows.values() if _count_numbers(row) >= 3)
    header, start = _header_and_start(used, rows, delimiter, width)
    sample = [row for n, row in rows.items() if n >= start and len(row) == width]
    if not sample:
        raise ValueError(f"no line from {start + 1} on has the {width} columns of those before")
    filled = [place for place in range(width) if any(row[place] for row in sample)]

    # A line with a cell over each column is a header too, though it names no x, y and z.
    if header is None and (above := [n for n in rows if n < start]):
        titled = {place for place, cell in enumerate(rows[above[-1]]) if cell}
        header = above[-1] if titled | {0} == {0, *filled} else None  # An index has no name.
    own = [] if header is None else header_cells(lines[header], delimiter)[1]
    fits = len(own) > filled[-1] and not any(own[width:])

    if given is not None:  # Spare delimiters at the end of each line need no names.
        needed = max(filled[-1] + 1, min(len(given), width))
        names, header = naming.for_table(given, needed, own[:needed]), header if fits else None
    elif header is None:
        table = [[value(row[place].replace(",", ".")) for place in filled] for row in sample]
        usual = naming.guessed(np.array(table, float), is_pts, any(map(is_count, lines[:start])))
        names = [usual.pop(0) if place in filled else "" for place in range(width)]
    elif not _axes(own):
        raise ValueError(
            f"line {header + 1} names no x, y and z among {own}; "
            "name the columns with --columns, or start the line with # if it is a title"
        )
    elif not fits:
        raise ValueError(
            f"line {header + 1} names {len(own)} columns, but line {start + 1} has {width}"
            + ("; decimal commas need another delimiter" if delimiter == "," else "")
        )
    else:
        names = naming.from_header(own, filled, _axes(own))
    names = (names + [""] * width)[:width]
    return Layout(delimiter, _decimal(sample, names, delimiter), names, _axes(names), header, start)


def header_cells(line: str, usual: str) -> tuple[str, list[str]]:
    """A header's delimiter and names. The delimiter is `usual` unless another finds x, y and z."""
    line = line[mark.end() :] if (mark := COMMENT.match(line)) else line
    for delimiter in DELIMITERS:
        names = _cells(line, delimiter)
        if delimiter == " ":  # A unit is not a column of its own.
            names = [name for name in names if not _UNIT.match(name)]
        if _axes(names):
            return delimiter, names
    return usual, _cells(line, usual)


def _rows(lines: dict[int, str]) -> tuple[str, Rows]:
    """The first delimiter that makes rows of numbers of most lines, and those rows."""
    # Between tabs or semicolons, 1 234 is one badly written number and not two columns.
    tables = {
        d: {n: _cells(_GROUPED.sub("'", t) if d in "\t;" else t, d) for n, t in lines.items()}
        for d in DELIMITERS
    }
    points = {d: sum(_count_numbers(row) >= 3 for row in tables[d].values()) for d in tables}
    if not any(points.values()):
        raise ValueError("none of its first lines has three numbers, for x, y and z")
    return next((d, tables[d]) for d in DELIMITERS if 2 * points[d] >= max(points.values()))


def _header_and_start(
    lines: dict[int, str], rows: Rows, delimiter: str, width: int
) -> tuple[int | None, int]:
    """The line that names x, y and z, if one does, and the first line of points."""
    header = None
    for number, line in lines.items():
        row = rows.get(number, [])
        if _axes(header_cells(line, delimiter)[1]):
            header = number
        elif header is not None:  # A row of units, or a count of points, may follow it.
            if _count_numbers(row or _cells(line, delimiter)) and not is_count(line):
                return header, number
        # A row that is nearly a point is a bad point, and must not pass for a title.
        elif _count_numbers(row) >= 2 and (len(row) == width or _count_numbers(row[:1])):
            return None, number
    raise ValueError("no line of numbers follows the line that names its columns")


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in split(line, delimiter)]


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) or cell.lower() in MISSING for cell in cells)


def _axes(names: list[str]) -> list[str]:
    bare = {_UNIT.sub("", name).rstrip(): name for name in names if len(name) < 200}
    found = next(filter(None, (fields.find_all(bare, axes) for axes in _AXES)), [])
    return [bare[name] for name in found]


def _decimal(sample: list[list[str]], names: list[str], delimiter: str) -> str:
    """The coordinates' decimal mark, or the other columns' if they are whole numbers."""
    for group in _axes(names), filter(None, names):
        cells = (row[place] for place in map(names.index, group) for row in sample)
        found = list(filter(NUMBER.fullmatch, cells))
        commas = [number for number in found if "," in number]
        if sum("." in number for number in found) > len(commas):
            return "."
        if commas and delimiter != ";" and all(map(_THOUSANDS.fullmatch, commas)):
            raise ValueError(f"the comma in {commas[0]} may mark decimals or thousands")
        if commas:
            return ","
    return "."
