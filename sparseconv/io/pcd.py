"""PCD files, with pypcd4 for their headers and compression."""

import io
import struct
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .. import checks
from . import crs, fields
from .cloud import PointCloud, to_columns
from .reader import cut_short, spans
from .records import PADDING, RecordReader, Records, header_lines, packed, record_type, unpacked

_LZF_RATIO = 88  # At best, three bytes stand for 264.


class PcdReader(RecordReader):
    kind = "a whole PCD file"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with path.open("rb") as stream:
            lines = header_lines(stream, b"DATA")
            start, sizes = stream.tell(), stream.read(8)
        self._comments = [line for line in lines if line.startswith(b"#")]
        self._header = header = _parse(lines)
        layout = zip(header.fields, header.type, header.size, header.count, strict=True)
        types = []
        for place, (name, kind, size, count) in enumerate(layout):
            name = f"{PADDING}{place}" if name.startswith("#") else name  # pypcd4's name for "_"
            types.append((name, f"<{kind.lower()}{size}", (count,) if count > 1 else ()))
        self.locate(np.dtype(types), header.points, start, header.data == "ascii")
        self.read_comments(line.removeprefix(b"#") for line in self._comments)
        self._is_compressed = "compressed" in header.data.value
        if self.count == 0 and header.width * header.height:
            raise ValueError("its header counts no points, but gives a width and a height")
        if not self._is_compressed:
            self.check_size()
        elif self.count:
            stored, expanded = struct.unpack("<II", sizes.ljust(8))
            self._stored = 8 + stored
            fits = start + self._stored <= self.size and expanded <= _LZF_RATIO * stored
            if not fits or expanded != self.count * self.dtype.itemsize:
                raise cut_short(self.count)
            checks.fits_in_memory("its points", 2 * expanded, "save it as binary, not compressed")

    def records(self) -> Iterator[tuple[slice, Records]]:
        if not self._is_compressed:
            return super().records()
        whole = self._expanded() if self.count else np.empty(0, self.dtype)
        return ((rows, whole[rows]) for rows in spans(self.count))

    def _expanded(self) -> Records:
        from pypcd4 import pypcd4

        # As one field of bytes, since pypcd4 may read the file's own header another way.
        size = self.count * self.dtype.itemsize
        header = _header(np.dtype([("byte", "u1")]), size, "binary_compressed", width=size)
        stored = np.fromfile(self.path, np.uint8, self._stored, offset=self.start)
        stream: Any = io.BytesIO(header + stored.data)
        try:
            rest = pypcd4.PointCloud.from_fileobj(stream).pc_data["byte"]
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError("its compressed points are damaged") from error
        records = np.empty(self.count, self.dtype)
        for field in unpacked(records).values():  # Each is stored whole, point by point.
            field[...] = rest[: field.nbytes].view(field.dtype).reshape(field.shape)
            rest = rest[field.nbytes :]
        return records

    def rewrite(self, stream: BinaryIO, suffix: str, columns: fields.Columns) -> None:
        added = _storable(self.added(columns))
        dtype = record_type(unpacked(np.empty(0, self.dtype)) | added)
        shape = {name: getattr(self._header, name) for name in ("width", "height", "viewpoint")}
        stream.writelines(self._comments)
        stream.write(_header(dtype, self.count, "ascii" if self.is_text else "binary", **shape))
        self.write_body(stream, columns, dtype)


def write(stream: BinaryIO, suffix: str, cloud: PointCloud) -> None:
    columns = _storable(to_columns(cloud))
    dtype = record_type(columns).newbyteorder("<")
    stream.writelines(b"# %s\n" % comment for comment in crs.to_comments(cloud.crs))
    stream.write(_header(dtype, len(cloud.points), "binary", width=len(cloud.points)))
    stream.write(packed(columns, dtype).tobytes())


def _parse(lines: list[bytes]) -> Any:
    from pypcd4 import pypcd4

    entries = [line.decode("utf-8-sig", errors="replace").strip() for line in lines]
    entries = [entry for entry in entries if entry and not entry.startswith(("#", "VERSION"))]
    words = {key: values for key, *values in map(str.split, entries)}
    if missing := [
        key for key in ("FIELDS", "SIZE", "TYPE", "WIDTH", "POINTS") if key not in words
    ]:
        raise ValueError(f"its header has no {missing[0]} line")
    ones = " ".join(["COUNT", *"1" * len(words["FIELDS"])])  # The default, which pypcd4 lacks.
    header = pypcd4.MetaData.parse_header([ones, *entries])
    if not len(header.fields) == len(header.size) == len(header.type) == len(header.count):
        raise ValueError("its FIELDS, SIZE, TYPE and COUNT lines do not match")
    return header


def _storable(columns: fields.Columns) -> dict[str, Any]:
    pairs = zip(fields.words(columns), columns.items(), strict=True)
    return {word: fields.numeric(name, values) for word, (name, values) in pairs}


def _header(dtype: np.dtype[np.void], count: int, encoding: str, **shape: Any) -> bytes:
    from pypcd4 import pypcd4

    columns = unpacked(np.empty(0, dtype))
    layout: dict[str, Any] = {
        "fields": ["_" if name.startswith(PADDING) else name for name in columns],
        "size": [values.itemsize for values in columns.values()],
        "type": [values.dtype.kind.upper() for values in columns.values()],
        "count": [prod(values.shape[1:]) for values in columns.values()],
    }
    header = pypcd4.MetaData(points=count, data=pypcd4.Encoding(encoding), **layout, **shape)
    return header.compose_header().encode()
