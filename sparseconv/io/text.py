"""XYZ, PTS, TXT and CSV files: a line of text a point."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from . import fields, naming, reader
from .cells import Column, quoted, spelt
from .cloud import PointCloud, concatenated, from_columns, to_columns
from .layout import find_layout, header_cells
from .lines import BLANK, BOM, COMMENT, completed, edited, split
from .reader import Editor

_BLOCK_LINES, _LONGEST_LINE = 2000, 100_000
_MEASURES = ("intensity", *fields.COLOURS, *fields.NORMALS)  # never numbers mixed with text
_ENCODING: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape"}
_SWAP_MARKS = str.maketrans(",.", ".,")


class TextReader(Editor):
    """Opening reads the whole file once, since its last line can change a column's type."""

    kind = "a whole table of points"
    count: int

    def __init__(self, path: Path, columns: Sequence[str] | None = None) -> None:
        super().__init__(path)
        with path.open(newline="", **_ENCODING) as stream:
            lines = [*islice(iter(lambda: stream.readline(_LONGEST_LINE), ""), naming.SAMPLE_ROWS)]
        lines[0] = lines[0].removeprefix(BOM)
        given = None if columns is None else naming.checked(columns)
        self._is_pts = path.suffix.lower() == ".pts"
        self._layout = layout = find_layout(lines, self._is_pts, given)
        self._columns = {
            n: Column(n, float if n in layout.axes else int) for n in layout.names if n
        }
        is_guess = given is None and layout.header is None
        self.count = 0
        for block in self._blocks():
            self.count += len(block[layout.axes[0]])
            for name, column in self._columns.items():
                is_measure = column.has_numbers and fields.plain(name) in _MEASURES
                if column.flaw and (is_measure or name in layout.axes):
                    raise ValueError(column.flaw + "; --columns names its columns" * is_guess)
        self.empty = self._cloud({n: np.empty(0, c.kind) for n, c in self._columns.items()})
        guesses = naming.notices(list(self._columns)) if is_guess else []
        mixed = (c for c in self._columns.values() if c.flaw and c.has_numbers)
        self.notices = [*guesses, *(f"its {c.name} was taken as text: {c.flaw}" for c in mixed)]

    def chunks(self) -> Iterator[PointCloud]:
        blocks = map(self._cloud, self._blocks())
        while parts := list(islice(blocks, max(1, reader.CHUNK_POINTS // _BLOCK_LINES))):
            yield concatenated(parts)

    def _cloud(self, block: fields.Columns) -> PointCloud:
        # NumPy's strings each take the room of the longest, so a huge cell leaves them objects.
        longest = {c.name: c.longest for c in self._columns.values() if c.kind is object}
        if sum(longest.values()) * self.count <= 2**24 + 64 * self.size:
            block = {**block, **{n: block[n].astype(f"U{size}") for n, size in longest.items()}}
        return from_columns(block, self._layout.axes)

    def _lines(self) -> Iterator[tuple[int, str, bool]]:
        """Each line's number from 0, its text, and whether it is a point."""
        delimiter, _, names, axes, _, start = self._layout
        claimed = found = 0
        with self.path.open(newline="", **_ENCODING) as stream:
            for number, line in (lines := enumerate(stream)):
                text = line.strip(BLANK)
                is_point = number >= start and text != ""
                if self._is_pts and text.isdecimal():  # the number of points in the next scan
                    claimed, is_point = claimed + int(text), False
                elif is_point and text[0] in "#/" and COMMENT.match(line):  # or an id such as #12
                    needed = 4 if line.count('"') % 2 else len(names)  # Its row may go on.
                    is_point = names[0] not in axes and len(split(line, delimiter)) >= needed
                if is_point and '"' in line and line.count('"') % 2:
                    line = completed(line, number, lines, delimiter)
                found += is_point
                yield number, line, is_point
        if claimed and claimed != found:
            raise ValueError(f"it counts {claimed:,} points, but has {found:,}")

    def _blocks(self) -> Iterator[fields.Columns]:
        """The columns of each block of points, in the types that they have needed so far."""
        names, decimal = self._layout.names, self._layout.decimal
        points = ((n, line.removeprefix(BOM)) for n, line, is_point in self._lines() if is_point)
        while block := dict(islice(points, min(_BLOCK_LINES, reader.CHUNK_POINTS))):
            table = dict(
                zip(names, self._parsed([*block.values()]) or self._split(block), strict=True)
            )
            yield {n: c.read(table[n], [*block], decimal) for n, c in self._columns.items()}

    def _parsed(self, lines: list[str]) -> list[NDArray[Any]] | None:
        """The columns, by NumPy's fast parser, unless a cell does not suit its column's type."""
        delimiter, decimal, names = self._layout[:3]
        columns, text = map(self._columns.get, names), "\0".join(lines)
        kinds = [c.kind if c and not c.has_gaps else object for c in columns]
        if not text.isascii():  # Its parser of integers reads out of bounds on other characters.
            kinds = [object if kind is int else kind for kind in kinds]
        if ' "' in text and delimiter != " ":  # It misses a quote that follows a space.
            return None
        if decimal == ",":  # It knows only the decimal point.
            lines = text.translate(_SWAP_MARKS).split("\0", len(lines) - 1)
            delimiter = delimiter.translate(_SWAP_MARKS)
        dtype, separator = [("", kind) for kind in kinds], None if delimiter == " " else delimiter
        with suppress(ValueError, Warning), warnings.catch_warnings():
            warnings.filterwarnings("error", "loadtxt")  # An old NumPy takes 1.5 for the integer 1.
            table = np.loadtxt(lines, dtype, None, separator, quotechar='"', ndmin=1)
            parsed = [table[name] for name in table.dtype.names or ()]
            for cells in parsed:
                if decimal == "," and cells.dtype == object:
                    cells[:] = [cell.translate(_SWAP_MARKS) for cell in cells]
            return parsed if len(table) == len(lines) else None
        return None

    def _split(self, lines: dict[int, str]) -> list[NDArray[Any]]:
        """The columns, as text."""
        rows = [split(line, self._layout.delimiter) for line in lines.values()]
        for number, cells in zip(lines, rows, strict=True):
            if len(cells) != (width := len(self._layout.names)):
                raise ValueError(f"line {number + 1} has {len(cells)} columns, not {width}")
        return list(np.array(rows, object).T)

    def check_column(self, name: str, values: NDArray[Any]) -> None:
        """Text holds any number."""

    def rewrite(self, stream: BinaryIO, suffix: str, columns: fields.Columns) -> None:
        delimiter, decimal, names, _, header, start = self._layout
        added = [name for name in columns if name not in names]
        places = [(names + added).index(name) for name in columns]
        new_cells = spelt(columns, delimiter, decimal)
        for number, line, is_point in self._lines():
            body = line.removeprefix(BOM).rstrip("\r\n")
            before = BOM if line.startswith(BOM) else ""
            ending = line[len(before) + len(body) :]
            if added and number == header:
                body = _longer_header(body, delimiter, len(names), added)
            elif added and number == start and header is None:
                before += _header(names + added, delimiter) + (ending or "\n")
            if is_point:
                new = dict(zip(places, next(new_cells), strict=True))
                body = edited(body, delimiter, len(names), new)
            stream.write((before + body + ending).encode(**_ENCODING))


def write(stream: BinaryIO, suffix: str, cloud: PointCloud) -> None:
    columns, points = fields.flattened(to_columns(cloud)), len(cloud.points)
    if points == 0 and suffix != ".pts":
        raise ValueError("a table without points could not be told from a cut one")
    delimiter, others = "," if suffix == ".csv" else " ", tuple(columns)[3:]
    is_standard = others in {".pts": naming.PTS_COLUMNS.values(), ".xyz": [()]}.get(suffix, [])
    top = [str(points)] if suffix == ".pts" else []
    if points and not is_standard:
        top.append(_header(columns, delimiter))
    lines = chain(top, map(delimiter.join, spelt(columns, delimiter, ".")))
    stream.writelines(f"{line}\n".encode(**_ENCODING) for line in lines)


def _header(names: Iterable[str], delimiter: str) -> str:
    # With the mark, programs that expect only numbers in such a file pass over the line.
    return "# " * (delimiter == " ") + delimiter.join(quoted(name, delimiter) for name in names)


def _longer_header(line: str, delimiter: str, width: int, added: list[str]) -> str:
    delimiter, names = header_cells(line, delimiter)
    cells = (quoted(name, delimiter) for name in [""] * (width - len(names)) + added)
    kept = line.rstrip(delimiter + " ") if len(names) > width else line
    return delimiter.join([kept, *cells])
