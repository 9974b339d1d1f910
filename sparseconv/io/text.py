"""XYZ, PTS, TXT and CSV files: a line of text a point."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np
from numpy.typing import NDArray

from . import fields, reader
from .cloud import PointCloud, concatenated, from_columns, to_columns
from .layout import BLANK, COMMENT, PTS_COLUMNS, Layout, find_layout, header_of, is_count, split
from .reader import Editor, cut_short, rows_of

_SAMPLE_LINES, _LONGEST_LINE = 1000, 100_000
_PLAIN = re.compile(r' *-?\d[^"]*$')
_MISSING = {"", "na", "n/a", "#n/a", "null", "none"}
_MEASURES = ("intensity", *fields.COLOURS, *fields.NORMALS)  # never text, as a note may be
_ENCODING: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}

Row = tuple[int, str, list[str] | None]  # a line's number and text, and its cells if a point


class TextReader(Editor):
    kind = "a whole table of points"

    def __init__(self, path: Path, columns: Sequence[str] | None = None) -> None:
        super().__init__(path)
        self._longest: dict[str, int] = {}  # cell so far, in each column of text
        self._is_pts = path.suffix.lower() == ".pts"
        with path.open(**_ENCODING) as stream:
            lines = list(islice(iter(lambda: stream.readline(_LONGEST_LINE), ""), _SAMPLE_LINES))
        lines[0] = lines[0].removeprefix("\ufeff")
        if self._is_pts and "".join(lines).strip() == "0":
            self._layout = Layout(" ", ".", [*fields.AXES], [*fields.AXES], None, len(lines))
        else:
            self._layout = find_layout(lines, self._is_pts)
        if (claimed := sum(map(self._count_in, lines[: self._layout.start]))) * 5 > self.size:
            raise cut_short(claimed)
        self.empty = self._cloud([])
        self._cloud([row for row in islice(self._rows(), _SAMPLE_LINES + 1) if row[2]])

    def chunks(self) -> Iterator[PointCloud]:
        points = (row for row in self._rows() if row[2])
        batches = map(self._cloud, iter(lambda: list(islice(points, _batch_rows())), []))
        while parts := list(islice(batches, reader.CHUNK_POINTS // _batch_rows())):
            yield concatenated(parts)

    def check_column(self, name: str, values: NDArray[Any]) -> None:
        """Text holds any number."""

    def rewrite(self, stream: BinaryIO, suffix: str, columns: fields.Columns) -> None:
        layout = self._layout
        added = [name for name in columns if name not in layout.names]
        places = [(layout.names + added).index(name) for name in columns]
        count = len(next(iter(columns.values())))
        texts = _cells(columns, count, layout.delimiter, layout.decimal)
        with _text(stream) as output:
            for number, line, cells in self._rows():
                if added and number == layout.header:
                    line = _longer_header(line, len(layout.names), added)
                if added and number == layout.start and layout.header is None:
                    mark = "\ufeff" * line.startswith("\ufeff")
                    ending = _parts(line := line.removeprefix(mark))[1] or "\n"
                    output.write(mark + _header(layout.names + added, layout.delimiter) + ending)
                if cells:
                    if (new := next(texts, None)) is None:
                        raise ValueError(f"it has more points than the {count:,} rows given")
                    line = _edited(
                        line, cells, dict(zip(places, new, strict=True)), layout.delimiter
                    )
                output.write(line)
        if next(texts, None):
            raise ValueError(f"it has fewer points than the {count:,} rows given")

    def _count_in(self, line: str) -> int:
        """A PTS file has a line with the number of points before each scan."""
        return int(line.strip(BLANK)) if self._is_pts and is_count(line) else 0

    def _rows(self) -> Iterator[Row]:
        layout, claimed, found = self._layout, 0, 0
        delimiter, width, start = layout.delimiter, len(layout.names), layout.start
        separator = None if delimiter == " " else delimiter
        starts_with_note = layout.names[0] not in layout.axes  # such as "#12"
        with self.path.open(**_ENCODING) as stream:
            lines = enumerate(stream)
            for number, line in lines:
                cells = line.split(separator)
                if number >= start and len(cells) == width and _PLAIN.match(line):
                    found += 1  # Nearly every line is this plain, and needs no closer look.
                    yield number, line, cells
                    continue
                text = line.removeprefix("\ufeff")
                cells = text.split(separator)
                is_comment = COMMENT.match(text) and not (starts_with_note and len(cells) >= width)
                count = self._count_in(text) if len(cells) < 3 else 0
                if count or is_comment or number < start or not text.strip(BLANK):
                    claimed += count
                    yield number, line, None
                    continue
                if '"' in text:
                    taken = [line]
                    first = text if separator else text.strip()
                    cells = split(chain([first], _noted(lines, taken)), delimiter)
                    line = "".join(taken)
                    if len(taken) > 1 and line.count('"') % 2:
                        raise ValueError(f"line {number + 1} opens a quote that is never closed")
                if len(cells) != width:
                    raise ValueError(f"line {number + 1} has {len(cells)} columns, not {width}")
                found += 1
                yield number, line, cells
        if claimed and claimed != found:
            raise ValueError(f"it counts {claimed:,} points, but has {found:,}")

    def _cloud(self, rows: list[Row]) -> PointCloud:
        layout, columns = self._layout, {}
        table = list(chain.from_iterable(cells or () for _, _, cells in rows))
        for place, name in enumerate(layout.names):
            cells = table[place :: len(layout.names)]
            try:
                columns[name] = _numbers(cells, layout.decimal, name in layout.axes)
            except ValueError:
                if name in layout.axes or fields.plain(name) in _MEASURES:
                    raise _bad_cell(name, cells, rows, layout.decimal) from None
                self._longest[name] = max(self._longest.get(name, 0), *map(len, cells))
                self._check_padding(len(cells))
                columns[name] = np.array([cell.strip() for cell in cells])
        columns.pop("", None)
        if rows:
            self._check_padding(rows[-1][0] + 1)
        return from_columns(columns, layout.axes)

    def _check_padding(self, lines: int) -> None:
        """NumPy gives every cell of a text column the room of its longest."""
        if sum(self._longest.values()) * lines > 2**24 + 64 * self.size:
            name = max(self._longest, key=self._longest.__getitem__)
            raise ValueError(
                f"column {name!r} has a cell of {self._longest[name]:,} characters, too long for "
                "so many rows; shorten it, or leave the column out"
            )


def write(stream: BinaryIO, suffix: str, cloud: PointCloud) -> None:
    columns, count = fields.flattened(to_columns(cloud)), len(cloud.points)
    if count == 0 and suffix != ".pts":
        raise ValueError("a table without points could not be told from a cut one")
    delimiter, others = "," if suffix == ".csv" else " ", tuple(columns)[3:]
    is_standard = others in {".pts": PTS_COLUMNS.values(), ".xyz": [()]}.get(suffix, [])
    with _text(stream) as output:
        if suffix == ".pts":
            output.write(f"{count}\n")
        if count and not is_standard:
            output.write(_header(list(columns), delimiter) + "\n")
        rows = _cells(columns, count, delimiter, ".")
        output.writelines(delimiter.join(row) + "\n" for row in rows)


def _noted(lines: Iterator[tuple[int, str]], taken: list[str]) -> Iterator[str]:
    for _, line in lines:
        taken.append(line)
        yield line


def _batch_rows() -> int:
    """Few enough that their cells, each a Python object, stay in the cache."""
    return min(250, reader.CHUNK_POINTS)


def _numbers(cells: list[str], decimal: str, is_axis: bool) -> NDArray[Any]:
    if decimal == ",":  # A point would mark thousands, so it is made to fail.
        cells = [cell.replace(".", "?").replace(",", ".") for cell in cells]
    if "_" in "".join(cells):  # Python takes 1_2 for a number.
        raise ValueError
    if not is_axis:
        with suppress(ValueError, OverflowError):
            return np.fromiter(map(int, cells), np.int64)
    with suppress(ValueError):
        return np.fromiter(map(float, cells), np.float64)
    tidy = (cell.strip().replace("\u2212", "-") for cell in cells)
    return np.array(["nan" if cell.lower() in _MISSING else cell for cell in tidy], np.float64)


def _bad_cell(name: str, cells: list[str], rows: list[Row], decimal: str) -> ValueError:
    for cell, (number, _, _) in zip(cells, rows, strict=True):
        try:
            _numbers([cell], decimal, is_axis=True)
        except ValueError:
            return ValueError(
                f"line {number + 1} has {cell.strip()[:40]!r} for {name}, "
                f"which is not a plain number such as 1234{decimal}5"
            )
    raise AssertionError


def _cells(
    columns: fields.Columns, count: int, delimiter: str, decimal: str
) -> Iterator[Sequence[str]]:
    """Each row's values, with the fewest digits that read back the same."""
    for start in range(0, count, _batch_rows()):
        texts = []
        for values in rows_of(columns, slice(start, start + _batch_rows())).values():
            values = values.astype(np.uint8) if values.dtype == bool else values
            cells, is_text = values.astype(str).tolist(), values.dtype.kind not in "iuf"
            if is_text:  # A spreadsheet would run these as formulas.
                cells = [re.sub(r"^(?=\s*[-+=@])", "'", cell) for cell in cells]
            elif decimal != ".":
                cells = [cell.replace(".", decimal) for cell in cells]
            if is_text or decimal == delimiter:
                cells = [_quoted(cell, delimiter) for cell in cells]
            texts.append(cells)
        yield from zip(*texts, strict=True)


def _quoted(cell: str, delimiter: str) -> str:
    is_plain = delimiter not in cell and '"' not in cell and cell.isprintable()
    return cell if is_plain and (cell or delimiter != " ") else '"' + cell.replace('"', '""') + '"'


def _joined(cells: Iterable[str], delimiter: str) -> str:
    return delimiter.join(_quoted(cell, delimiter) for cell in cells)


def _header(names: list[str], delimiter: str) -> str:
    # With the mark, programs that expect only numbers in such a file pass over the line.
    return "# " * (delimiter == " ") + _joined(names, delimiter)


def _parts(line: str) -> tuple[str, str]:
    body = line.rstrip("\r\n")
    return body, line[len(body) :]


def _longer_header(line: str, width: int, added: list[str]) -> str:
    body, ending = _parts(line)
    delimiter, names = header_of(body.removeprefix("\ufeff")) or (" ", [])
    named = max(place for place, name in enumerate(names) if name) + 1
    cells = [""] * (width - named) + added
    return body.rstrip(delimiter + " ") + delimiter + _joined(cells, delimiter) + ending


def _edited(line: str, cells: list[str], new: dict[int, str], delimiter: str) -> str:
    """The line with the cells at those places replaced or added, and the rest as it was."""
    body, ending = _parts(line)
    if min(new) >= len(cells):
        return delimiter.join([body, *new.values()]) + ending
    step = 1  # from one cell's piece to the next
    if '"' in body:
        pieces = [_quoted(cell, delimiter) for cell in cells]
    elif delimiter == " ":  # Each cell follows its white space, which keeps columns aligned.
        pieces, step = re.split(r"([^\s\ufeff]+)", body), 2
    else:
        pieces = body.split(delimiter)
    glue = delimiter if step == 1 else ""
    for place, text in new.items():
        if place < len(cells):
            pieces[step * (place + 1) - 1] = text
        else:
            pieces.append(text if glue else f" {text}")
    return glue.join(pieces) + ending


@contextmanager
def _text(stream: BinaryIO) -> Iterator[TextIO]:
    output = io.TextIOWrapper(stream, **_ENCODING)
    try:
        yield output
    finally:
        output.detach()  # which flushes it, and leaves the stream open
