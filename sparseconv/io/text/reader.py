"""XYZ, PTS, TXT and CSV files: a line of text a point."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from .. import column_names, fields, reader
from ..cloud import PointCloud, concatenated, from_columns
from . import totals
from .cells import SWAP_MARKS, Column, parsed
from .dialect import find_layout, header_cells
from .lines import BLANK, BLOCK_ROWS, COMMENT, completed, edited, quoted, spelt, split
from .writer import ENCODING, header_line

_BOM, _SAMPLE_LINES, _LONGEST_LINE = "\ufeff", 1000, 100_000
# A line, marked by a NUL before it, that does not start with two unquoted cells.
_UNUSUAL = re.compile(r"\0(?! *[-\w.]+[\t ,;|]+[-\w])")

Lines = dict[int, str]  # by their numbers from 0


class TextReader(reader.Reader, reader.Editor):
    """Opening reads the whole file once, since its last line can change a column's type."""

    count: int

    def __init__(
        self, path: Path, columns: Sequence[str] | None = None, is_pts: bool = False
    ) -> None:
        super().__init__(path)
        with path.open(newline="", **ENCODING) as stream:
            lines = [*islice(iter(lambda: stream.readline(_LONGEST_LINE), ""), _SAMPLE_LINES)]
        self._has_bom, self._is_pts = lines[0].startswith(_BOM), is_pts
        lines[0] = lines[0].removeprefix(_BOM)
        self._layout = layout = find_layout(lines, self._is_pts, column_names.checked(columns))
        names = [name for name in layout.names if name]
        self._columns = [
            Column(name, float, False) if name in layout.axes else Column(name, int, True)
            for name in names
        ]
        attributes = [column for column in self._columns if column.is_attribute]

        self.count = 0
        self._last: Lines = {}  # the last few points' lines
        for _, points in self._blocks():  # Bad coordinates mostly show in the first block.
            totals.check_labels(points, layout)
            self._values(points, attributes if self.count else self._columns)
            self.count += len(points)
            self._last = dict([*self._last.items(), *points.items()][-totals.LAST_ROWS :])
        totals.check_labels(dict([*self._last.items()][-1:]), layout, is_last=True)
        if damaged := [column.flaw for column in attributes if column.is_damaged()]:
            raise ValueError(
                f"{damaged[0]}; correct it, or use `columns=` to skip the column with _ "
                "or to name it note, which is text"
            )
        # A column that turned out to be text may have its longest cell among the earlier numbers.
        if widened := [c for c in attributes if c.kind is object and (c.numbers or c.has_gaps)]:
            for _, points in self._blocks():
                self._values(points, widened)
        self.empty = self._cloud({c.name: np.empty(0, c.kind) for c in self._columns})
        guesses = column_names.notices(names) if columns is None and layout.header is None else []
        mixed = (column for column in attributes if column.flaw and column.numbers)
        self.notices = guesses + [f"its {c.name} was taken as text: {c.flaw}" for c in mixed]

    def chunks(self) -> Iterator[PointCloud]:
        blocks = (points for _, points in self._blocks() if points)
        clouds = (self._cloud(self._values(points, self._columns)) for points in blocks)
        sums = totals.Sums()
        while parts := list(islice(clouds, max(1, reader.CHUNK_POINTS // BLOCK_ROWS))):
            sums.add((chunk := concatenated(parts)).points)
            yield chunk
        sums.check(self._last)

    def _blocks(self) -> Iterator[tuple[Lines, Lines]]:
        """The file's lines, a few at a time, and those of them that are points."""
        claimed = found = 0
        with self.path.open(newline="", **ENCODING) as stream:
            numbered = enumerate(stream)
            while lines := dict(islice(numbered, min(BLOCK_ROWS, reader.CHUNK_POINTS))):
                points, text = lines, "\0".join(["", *lines.values()])
                if min(lines) < self._layout.start or '"' in text or _UNUSUAL.search(text):
                    lines, points = self._sifted(iter(lines.items()), numbered)
                    others = (lines[number] for number in lines.keys() - points.keys())
                    claimed += sum(
                        int(line.strip(BLANK)) for line in others if self._is_count(line)
                    )
                found += len(points)
                yield lines, points
        if claimed and claimed != found:
            raise ValueError(f"it counts {claimed:,} points, but has {found:,}")

    def _is_count(self, line: str) -> bool:
        """A PTS file has a line with the number of points before each scan."""
        return self._is_pts and line.strip(BLANK).isdecimal()

    def _sifted(
        self, block: Iterator[tuple[int, str]], later: Iterator[tuple[int, str]]
    ) -> tuple[Lines, Lines]:
        """A block's lines, and its points. A quoted cell may go on into the `later` lines."""
        layout, lines, points = self._layout, {}, {}
        for number, line in block:
            lines[number] = line = line.removeprefix(_BOM)
            if number < layout.start or not line.strip(BLANK) or self._is_count(line):
                continue
            is_open = line.count('"') % 2
            if COMMENT.match(line):  # or a row that starts with an id such as #12
                is_row = len(split(line, layout.delimiter)) >= (4 if is_open else len(layout.names))
                if layout.names[0] in layout.axes or not is_row:
                    continue
            if is_open:
                lines[number] = completed(line, number, chain(block, later), layout.delimiter)
            points[number] = lines[number]
        return lines, points

    def _values(self, block: Lines, columns: list[Column]) -> dict[str, NDArray[Any]]:
        """A block's values in those columns, whose types widen to hold them."""
        if not block or not columns:
            return {}
        layout, numbers, lines = self._layout, list(block), list(block.values())
        delimiter, width = layout.delimiter, len(layout.names)
        if layout.decimal == ",":  # Joined, they are translated several times faster.
            text, ends = "".join(lines).translate(SWAP_MARKS), accumulate(map(len, lines))
            lines = [text[start:end] for start, end in pairwise([0, *ends])]
            delimiter = delimiter.translate(SWAP_MARKS)
        # NumPy has no missing numbers. Of a column that is not wanted, it keeps one letter.
        kinds = {column.name: object if column.has_gaps else column.kind for column in columns}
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

    def rewrite(self, stream: BinaryIO, columns: fields.Columns) -> None:
        layout = self._layout
        replaced = [name for name in columns if name in layout.names]
        added = [name for name in columns if name not in layout.names]
        places = [layout.names.index(name) for name in replaced]
        rows = spelt({n: columns[n] for n in replaced + added}, layout.delimiter, layout.decimal)
        stream.write(_BOM.encode() if self._has_bom else b"")
        for lines, points in self._blocks():
            for number, line in lines.items():
                body = line.rstrip("\r\n")
                ending = line[len(body) :]
                if number in points:
                    body = edited(body, layout.delimiter, places, next(rows))
                if added and number == layout.header:
                    body = _longer_header(body, layout.delimiter, len(layout.names), added)
                elif added and number == layout.start and layout.header is None:
                    body = (
                        header_line(layout.names + added, layout.delimiter)
                        + (ending or "\n")
                        + body
                    )
                stream.write((body + ending).encode(**ENCODING))


def _longer_header(line: str, delimiter: str, width: int, added: list[str]) -> str:
    delimiter, names = header_cells(line, delimiter)
    cells = (quoted(name, delimiter) for name in [""] * (width - len(names)) + added)
    kept = line.rstrip(delimiter + " ") if len(names) > width else line
    return delimiter.join([kept, *cells])
