"""Working out, from its first lines, how a text file lays out its points."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from . import fields

_DELIMITERS = ("\t", ";", ",", "|", " ")  # A space stands for any run of white space.
COMMENT = re.compile(r"\s*(#(?!N/A|[A-Z/0]+[!?])|//)+\s*")  # but not a spreadsheet's #VALUE!
BLANK = ' \t\r\n,;|"\x1a\ufeff'  # A spreadsheet's empty row keeps its delimiters.
PTS_COLUMNS = {3: (), 4: ("intensity",), 6: fields.COLOURS, 7: ("intensity", *fields.COLOURS)}

_NUMBER = re.compile(r"[-+\u2212]?([\d.,']*\d\.?(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_GROUPED = re.compile(r"(?<=\d)[ \xa0\u202f](?=\d{3}\b)")
_WITH_UNIT = re.compile(r"([^(\[]*)[(\[].*[)\]]")
_AXES = [fields.AXES, *(("easting", "northing", up) for up in ("z", "elevation", "height"))]


@dataclass(frozen=True)
class Layout:
    delimiter: str
    decimal: str
    names: list[str]  # of each column; empty for one that only a spare delimiter makes
    axes: list[str]
    header: int | None  # the line of names, counted from 0
    start: int  # the first line of points


def split(lines: Iterable[str], delimiter: str) -> list[str]:
    """The cells of the first row, which takes more than a line if a quoted cell does."""
    return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def _cells(line: str, delimiter: str) -> list[str]:
    # Between tabs or semicolons, 1 234 is one badly written number and not two columns.
    return _split_line(_GROUPED.sub("'", line) if delimiter in "\t;" else line, delimiter)


def _split_line(line: str, delimiter: str) -> list[str]:
    line = " ".join(line.split()) if delimiter == " " else line.rstrip("\r\n")
    return [cell.strip() for cell in split([line], delimiter)]


def is_count(line: str) -> bool:
    return line.strip(BLANK).isdecimal()


def header_of(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the names, if the line names x, y and z."""
    for delimiter in _DELIMITERS:
        names = _split_line(_uncommented(line), delimiter)
        if delimiter == " ":  # A unit is not a column of its own.
            names = [name for name in names if not name or _bare(name)]
        if _axes(names):
            return delimiter, names
    return None


def find_layout(lines: list[str], is_pts: bool) -> Layout:
    if any("\0" in line for line in lines):
        raise ValueError("it is not UTF-8 text; if it is UTF-16, save it as UTF-8")
    used = {n: line for n, line in enumerate(lines) if line.strip(BLANK)}
    delimiter, rows = _rows({n: line for n, line in used.items() if not COMMENT.match(line)})
    width = Counter(len(row) for row in rows.values() if _numbers(row) >= 3).most_common(1)[0][0]
    # A row that is nearly a point is a bad point, and must not pass for a title.
    start = _first_point(
        n
        for n, row in rows.items()
        if _numbers(row) >= 2
        and (len(row) == width or _numbers(row[:1]))
        and not header_of(lines[n])
    )
    header = next((n for n in reversed(used) if n < start and header_of(lines[n])), None)
    if header is not None:  # A row of units, or CloudCompare's count of points, may follow it.
        later = ((n, line) for n, line in used.items() if n > header and not is_count(line))
        start = _first_point(n for n, line in later if _numbers(_cells(line, delimiter)))
    sample = [row for n, row in rows.items() if n >= start and len(row) == width]
    if not sample:
        raise ValueError(f"no line from {start + 1} on has the {width} columns of those before")
    filled = [any(row[place] for row in sample) for place in range(width)]

    if header is not None and (found := header_of(lines[header])):
        names = found[1]
        if any(names[width:]) or any(filled[len(names) :]):
            raise ValueError(
                f"line {header + 1} names {len(names)} columns, but line {start + 1} has {width}"
                + ("; decimal commas need another delimiter" if delimiter == "," else "")
            )
        names = (names + [""] * width)[:width]
    else:
        above = max((n for n in rows if n < start), default=None)
        if above is not None and sum(map(bool, rows[above])) == sum(filled):
            raise ValueError(
                f"line {above + 1} names no x, y and z among {rows[above]}; "
                "rename those columns, or start the line with # if it is a title"
            )
        usual = _usual_names(
            [[c for c, f in zip(r, filled, strict=True) if f] for r in sample], is_pts
        )
        names = [usual.pop(0) if is_filled else "" for is_filled in filled]
    names = [name or f"column_{place + 1}" * filled[place] for place, name in enumerate(names)]
    fields.check_distinct([name for name in names if name])
    axes = _axes(names)
    places = [names.index(axis) for axis in axes]
    return Layout(delimiter, _decimal(sample, places, delimiter), names, axes, header, start)


def _first_point(numbers: Iterable[int]) -> int:
    for number in numbers:
        return number
    raise ValueError("no line of numbers follows the line that names its columns")


def _uncommented(line: str) -> str:
    return line[mark.end() :] if (mark := COMMENT.match(line)) else line


def _numbers(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _bare(name: str) -> str:
    return found[1].rstrip() if (found := _WITH_UNIT.fullmatch(name)) else name


def _axes(names: list[str]) -> list[str]:
    bare = {_bare(name): name for name in names if len(name) < 200}
    return next(
        ([bare[n] for n in found] for a in _AXES if (found := fields.find_all(bare, a))), []
    )


def _rows(lines: dict[int, str]) -> tuple[str, dict[int, list[str]]]:
    """The first delimiter that makes rows of numbers of most lines, and those rows."""
    tables = {d: {n: _cells(line, d) for n, line in lines.items()} for d in _DELIMITERS}
    points = {d: sum(_numbers(row) >= 3 for row in rows.values()) for d, rows in tables.items()}
    if not any(points.values()):
        raise ValueError("none of its first lines has three numbers, for x, y and z")
    return next((d, tables[d]) for d in _DELIMITERS if 2 * points[d] >= max(points.values()))


def _usual_names(sample: list[list[str]], is_pts: bool) -> list[str]:
    """Without a header, only what PTS defines and unmistakable normals and colours get names."""
    width = len(sample[0])
    if is_pts and width in PTS_COLUMNS:
        return [*fields.AXES, *PTS_COLUMNS[width]]
    rest = [cell.replace(",", ".") for row in sample for cell in row[3:]]
    if width == 6 and all(re.fullmatch(r"[-+]?(0?\.\d+|[01](\.0*)?|[\d.]+e-\d+)", c) for c in rest):
        lengths = (sum(float(c) ** 2 for c in rest[n : n + 3]) for n in range(0, len(rest), 3))
        if all(abs(length - 1) < 0.05 or length == 0 for length in lengths):
            return [*fields.AXES, *fields.NORMALS]
    if width == 6 and all(cell.isdecimal() and int(cell) < 256 for cell in rest):
        return [*fields.AXES, *fields.COLOURS]
    return fields.numbered(width)


def _decimal(sample: list[list[str]], axes: list[int], delimiter: str) -> str:
    """The coordinates' decimal mark, or the other columns' if they are whole numbers."""
    for cells in ([row[place] for row in sample for place in axes], [*chain(*sample)]):
        numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
        commas = [number for number in numbers if "," in number]
        if sum("." in number for number in numbers) > len(commas):
            return "."
        if commas and delimiter != ";" and all(map(_THOUSANDS.fullmatch, commas)):
            raise ValueError(
                f"the comma in {commas[0]} may mark decimals or thousands; use a point"
            )
        if commas:
            return ","
    return "."
