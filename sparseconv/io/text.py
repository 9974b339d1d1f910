"""XYZ, PTS, TXT and CSV files: a line of text a point."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from . import fields, naming, reader
from .cells import SWAP_MARKS, Column, parsed
from .cloud import PointCloud, concatenated, from_columns, to_columns
from .layout import find_layout, header_cells
from .lines import BLANK, BLOCK_ROWS, COMMENT, completed, edited, quoted, spelt, split

_BOM, _SAMPLE_LINES, _LONGEST_LINE = "\ufeff", 1000, 100_000
_ENCODING: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape"}


class TextReader(reader.Editor):
    """Opening reads the whole file once, since its last line can change a column's type."""

    kind = "a whole table of points"
    count: int

    def __init__(self, path: Path, columns: Sequence[str] | None = None) -> None:
        super().__init__(path)
        with path.open(newline="", **_ENCODING) as stream:
            lines = [*islice(iter(lambda: stream.readline(_LONGEST_LINE), ""), _SAMPLE_LINES)]
        self._has_bom, self._is_pts = lines[0].startswith(_BOM), path.suffix.lower() == ".pts"
        lines[0] = lines[0].removeprefix(_BOM)
        self._layout = layout = find_layout(lines, self._is_pts, naming.checked(columns))
        names = [name for name in layout.names if name]
        self._columns = [Column(name, float if name in layout.axes else int) for name in names]
        attributes = [column for column in self._columns if column.name not in layout.axes]

        self.count = 0
        for block in self._blocks():  # Bad coordinates mostly show in the first block.
            self._values(block, attributes if self.count else self._columns)
            self.count += len(block)
        self.empty = self._cloud({c.name: np.empty(0, c.kind) for c in self._columns})
        guesses = naming.notices(names) if columns is None and layout.header is None else []
        mixed = (column for column in attributes if column.flaw and column.has_numbers)
        self.notices = guesses + [f"its {c.name} was taken as text: {c.flaw}" for c in mixed]

    def chunks(self) -> Iterator[PointCloud]:
        clouds = (self._cloud(self._values(block, self._columns)) for block in self._blocks())
        while parts := list(islice(clouds, max(1, reader.CHUNK_POINTS // BLOCK_ROWS))):
            yield concatenated(parts)

    def _lines(self) -> Iterator[tuple[int, str, bool]]:
        """Each line's number from 0, its text, and whether it is a point."""
        layout, claimed, found = self._layout, 0, 0
        with self.path.open(newline="", **_ENCODING) as stream:
            for number, line in (lines := enumerate(stream)):
                line, bare = line.removeprefix(_BOM), line.strip(BLANK)
                is_point = number >= layout.start and bare != ""
                if self._is_pts and bare.isdecimal():  # the number of points in the next scan
                    claimed, is_point = claimed + int(bare), False
                elif is_point and bare[0] in "#/" and COMMENT.match(line):  # or an id such as #12
                    needed = 4 if line.count('"') % 2 else len(layout.names)  # Its row may go on.
                    is_row = len(split(line, layout.delimiter)) >= needed
                    is_point = is_row and layout.names[0] not in layout.axes
                if is_point and '"' in line and line.count('"') % 2:
                    line = completed(line, number, lines, layout.delimiter)
                found += is_point
                yield number, line, is_point
        if claimed and claimed != found:
            raise ValueError(f"it counts {claimed:,} points, but has {found:,}")

    def _blocks(self) -> Iterator[dict[int, str]]:
        """The lines of points, by their numbers, a few at a time."""
        points = ((number, line) for number, line, is_point in self._lines() if is_point)
        while block := dict(islice(points, min(BLOCK_ROWS, reader.CHUNK_POINTS))):
            yield block

    def _values(self, block: dict[int, str], columns: list[Column]) -> dict[str, NDArray[Any]]:
        """A block's values in those columns, whose types widen to hold them."""
        if not columns:
            return {}
        layout, numbers, lines = self._layout, list(block), list(block.values())
        delimiter, width = layout.delimiter, len(layout.names)
        if layout.decimal == ",":  # Joined, they are translated several times faster.
            lines = "\0".join(lines).translate(SWAP_MARKS).split("\0", len(lines) - 1)
            delimiter = delimiter.translate(SWAP_MARKS)
        kinds = {column.name: column.kind for column in columns}  # Others get a single letter.
        table = parsed(lines, delimiter, [kinds.get(name, "U1") for name in layout.names])
        if table is None:
            rows = [split(line, delimiter) for line in lines]
            for number, row in zip(numbers, rows, strict=True):
                if len(row) != width:
                    raise ValueError(f"line {number + 1} has {len(row)} columns, not {width}")
            table = np.array(rows, object).T
        cells = dict(zip(layout.names, table, strict=True))
        values = {c.name: c.read(cells[c.name], numbers, layout.decimal) for c in columns}
        if flaws := [c.flaw for c in columns if c.flaw and c.name in layout.axes]:
            raise ValueError(flaws[0])
        return values

    def _cloud(self, values: dict[str, NDArray[Any]]) -> PointCloud:
        # NumPy's strings each take the room of the longest, so a huge cell leaves them objects.
        longest = {c.name: c.longest for c in self._columns if c.kind is object}
        if sum(longest.values()) * self.count <= 2**24 + 64 * self.size:
            values |= {name: values[name].astype(f"U{size}") for name, size in longest.items()}
        return from_columns(values, self._layout.axes)

    def check_column(self, name: str, values: NDArray[Any]) -> None:
        """Text holds any number."""

    def rewrite(self, stream: BinaryIO, suffix: str, columns: fields.Columns) -> None:
        layout = self._layout
        replaced = [name for name in columns if name in layout.names]
        added = [name for name in columns if name not in layout.names]
        places = [layout.names.index(name) for name in replaced]
        rows = spelt({n: columns[n] for n in replaced + added}, layout.delimiter, layout.decimal)
        stream.write(_BOM.encode() if self._has_bom else b"")
        for number, line, is_point in self._lines():
            body = line.rstrip("\r\n")
            ending = line[len(body) :]
            if is_point:
                body = edited(body, layout.delimiter, places, next(rows))
            if added and number == layout.header:
                body = _longer_header(body, layout.delimiter, len(layout.names), added)
            elif added and number == layout.start and layout.header is None:
                body = _header(layout.names + added, layout.delimiter) + (ending or "\n") + body
            stream.write((body + ending).encode(**_ENCODING))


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
