"""PLY files. Their vertices are the points; faces and other elements are carried along."""

import shutil
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

from . import crs, fields
from .cloud import PointCloud, to_columns
from .reader import cut_short
from .records import RecordReader, header_lines, packed, record_type, unpacked

_NAMES = {
    "int8": "char",
    "uint8": "uchar",
    "int16": "short",
    "uint16": "ushort",
    "int32": "int",
    "uint32": "uint",
    "float32": "float",
    "float64": "double",
}
_TYPES = {spelling: name for name in _NAMES for spelling in (name, _NAMES[name])}
_TYPES |= {"int64": "int64", "uint64": "uint64"}  # Not in the standard, but written by some.
_ORDERS: dict[str, Literal["=", "<", ">"]] = {
    "ascii": "=",
    "binary_little_endian": "<",
    "binary_big_endian": ">",
}


@dataclass
class _Element:
    name: str
    count: int
    last_line: int  # of its part of the header
    properties: list[tuple[str, np.dtype[Any]]] = field(default_factory=list)
    lists: dict[str, np.dtype[Any]] = field(default_factory=dict)  # the type of each one's length


class PlyReader(RecordReader):
    kind = "a whole PLY file"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with path.open("rb") as stream:
            self._header = header_lines(stream, b"end_header")
            self._body = stream.tell()
            encoding, elements = _parse(self._header)
            self._order, self.is_text = _ORDERS[encoding], encoding == "ascii"
            place = [element.name for element in elements].index("vertex")
            self._vertex, self._later = elements[place], elements[place + 1 :]
            if self._vertex.lists:
                raise ValueError(f"its vertices have lists, {list(self._vertex.lists)}")
            for element in elements[:place]:
                self._skip(stream, element)
            dtype = np.dtype(self._vertex.properties)
            self.locate(dtype, self._vertex.count, stream.tell(), self.is_text)
            comments = (line for line in self._header if line.startswith(b"comment"))
            self.read_comments(line.removeprefix(b"comment") for line in comments)
            self.check_size()
            if not self.is_text:
                self._skip(stream, self._vertex)
                self.check_rest(stream)

    def check_rest(self, stream: BinaryIO) -> None:
        for element in self._later:
            self._skip(stream, element)
        super().check_rest(stream)

    def rewrite(self, stream: BinaryIO, suffix: str, columns: fields.Columns) -> None:
        added = _storable({name: columns[name] for name in self.added(columns)})
        header, end = self._header, self._vertex.last_line + 1
        stream.writelines([*header[:end], *_property_lines(added), *header[end:]])
        dtype = record_type(unpacked(np.empty(0, self.dtype)) | added).newbyteorder(self._order)
        with self.path.open("rb") as original:
            original.seek(self._body)
            stream.write(original.read(self.start - self._body))
            self.write_body(stream, columns, dtype)
            self._skip(original, self._vertex)
            shutil.copyfileobj(original, stream)

    def _skip(self, stream: BinaryIO, element: _Element) -> None:
        rows, start = 0, stream.tell()
        if element.properties and element.count > self.size:
            raise cut_short(element.count, f"{element.name} rows")
        if self.is_text:
            rows = sum(1 for _ in islice(filter(bytes.strip, stream), element.count))
        while not self.is_text and rows < element.count and stream.tell() <= self.size:
            for name, dtype in element.properties:
                length = 1
                if name in element.lists:
                    raw = stream.read(size := element.lists[name].itemsize)
                    if len(raw) < size:
                        raise cut_short(element.count, f"{element.name} rows")
                    length = int.from_bytes(raw, "big" if self._order == ">" else "little")
                stream.seek(min(length * dtype.itemsize, self.size), 1)
            rows += 1
            if rows == 1:  # There is no need to walk rows of one size, such as triangles.
                end = start + (stream.tell() - start) * element.count
                if not element.lists or end == self.size:
                    rows = element.count
                    stream.seek(min(end, self.size + 1))
        if rows < element.count or stream.tell() > self.size:
            raise cut_short(element.count, f"{element.name} rows")


def write(stream: BinaryIO, suffix: str, cloud: PointCloud) -> None:
    columns = _storable(fields.flattened(to_columns(cloud)))
    stream.write(b"ply\nformat binary_little_endian 1.0\n")
    stream.writelines(b"comment %s\n" % comment for comment in crs.to_comments(cloud.crs))
    stream.write(b"element vertex %d\n" % len(cloud.points))
    stream.writelines([*_property_lines(columns), b"end_header\n"])
    stream.write(packed(columns, record_type(columns).newbyteorder("<")).tobytes())


def _parse(header: list[bytes]) -> tuple[str, list[_Element]]:
    encoding, elements = "", list[_Element]()

    def dtype(name: str) -> np.dtype[Any]:
        return np.dtype(_TYPES[name]).newbyteorder(_ORDERS[encoding])

    for number, line in enumerate(header):
        match line.decode("utf-8-sig", errors="replace").split():
            case [] | ["ply" | "comment" | "obj_info" | "end_header", *_]:
                continue
            case ["format", encoding, _] if encoding in _ORDERS:
                continue
            case ["element", name, count] if encoding and count.isdecimal():
                elements.append(_Element(name, int(count), number))
            case ["property", kind, name] if elements and kind in _TYPES:
                elements[-1].properties.append((name, dtype(kind)))
            case ["property", "list", length, kind, name] if elements and {length, kind} <= {
                *_TYPES
            }:
                elements[-1].properties.append((name, dtype(kind)))
                elements[-1].lists[name] = dtype(length)
            case words:
                raise ValueError(f"line {number + 1}, {' '.join(words)[:60]!r}, is not PLY")
        elements[-1].last_line = number
    if not any(element.name == "vertex" for element in elements):
        raise ValueError("it has no vertex element")
    return encoding, elements


def _storable(columns: fields.Columns) -> dict[str, NDArray[Any]]:
    storable = {}
    for word, (name, values) in zip(fields.words(columns), columns.items(), strict=True):
        values = fields.numeric(name, values)
        if values.dtype.name not in _NAMES:  # PLY has no 64-bit integers.
            values = fields.fitted(name, values, "i4" if fields.holds("i4", values) else "f8")
        storable[word] = values
    return storable


def _property_lines(columns: fields.Columns) -> list[bytes]:
    return [f"property {_NAMES[v.dtype.name]} {name}\n".encode() for name, v in columns.items()]
