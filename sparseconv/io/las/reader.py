"""Reading LAS, LAZ and COPC files, and copying them with new columns."""

import copy
import os
import struct
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from .. import fields
from ..cloud import PointCloud
from ..reader import Editor, cut_short, rows_of, spans
from ..records import Records
from . import copc, copying, extra_bytes, laz, output, projection, waveforms
from .dimensions import as_points, assign, holds, new_points
from .header import EXTERNAL_WAVEFORMS, Parts
from .parser import is_near, read_contents

if TYPE_CHECKING:
    from pyproj import CRS

_SAMPLES = 64  # points that a header's bounds are tried on


class LasReader(Editor):
    kind = "a whole LAS or LAZ file"
    count: int
    _decoded: IO[bytes] | None = None  # the first points' records, in `decoding_once`
    _new_system: "CRS | None" = None  # This and the next are set by `amended`.
    _dropped: Collection[str] = ()

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        parts, self.count, self._chunks, notices = read_contents(path)
        self._format = extra_bytes.point_format_of(parts)
        self._tree = copc.tree_of(parts, [chunk.points for chunk in self._chunks], self.count)
        system, remarks = projection.read(parts)
        self._parts = replace(parts, evlrs=[], waveforms=None)  # Those would keep the file open.
        self.bounds = self._true_bounds()
        empty = _cloud(new_points(0, self._format, parts))
        self.empty = PointCloud(empty.points, empty.attributes, system, parts.time_offset())

        has_packets = self._format.has_waveform_packet and not parts.waveforms
        self._packets = waveforms.file_beside(path) if has_packets else None
        if has_packets and not self._packets and parts.get("encoding") & EXTERNAL_WAVEFORMS:
            notices.append(f"its waveforms should be in {path.stem}.wdp, which is missing")
        self.has_waveforms = bool(parts.waveforms or self._packets)
        self.notices = [*notices, *remarks]

    def amended(self, system: "CRS | None", dropped: Collection[str]) -> "LasReader":
        """The same file, but its copies get that coordinate system and lack those fields."""
        reader = copy.copy(self)
        reader._new_system, reader._dropped = system, copying.with_companions(dropped)
        return reader

    def _true_bounds(self) -> NDArray[np.float64] | None:
        """The header's, unless they miss one of a few points that need no decoding."""
        parts = self._parts
        rows = range(0, self.count, self.count // _SAMPLES + 1)
        starts = [chunk.start for chunk in self._chunks if chunk.points]
        starts = starts or [parts.get("points_start") + row * self._format.size for row in rows]
        bounds, stored = parts.bounds(), []
        with self.path.open("rb") as stream:
            for start in starts[:: len(starts) // _SAMPLES + 1]:
                stream.seek(start)
                stored.append(struct.unpack("<3i", stream.read(12).ljust(12)))
        if not stored or not np.isfinite(bounds).all():
            return None
        points = parts.coordinates(stored)
        slack = 0.01 * (bounds[1] - bounds[0]) + 2 * np.abs(parts.get("scales"))
        is_right = ((points >= bounds[0] - slack) & (points <= bounds[1] + slack)).all()
        return bounds if is_right else None

    def chunks(self) -> Iterator[PointCloud]:
        # Damage decodes as points far away, but those may also be sound, under a wrong header.
        is_trusted = not self._chunks
        for _, points in self._points(spans(self.count)):
            cloud = _cloud(points)
            if not is_trusted and not is_near(cloud.points, self._parts):
                self._check_chunks()
                is_trusted = True
            yield cloud

    @contextmanager
    def decoding_once(self, folder: Path) -> Iterator[None]:
        with tempfile.TemporaryFile(dir=folder) as file:
            self._decoded = file if self._chunks else None
            try:
                yield
            finally:
                self._decoded = None

    def _check_chunks(self) -> None:
        left = self.count
        with self.path.open("rb") as stream, self.path.open("rb") as raw:
            decode = laz.decoder(stream, self._parts, self._chunks, in_parallel=False)
            for chunk in self._chunks:
                count = min(chunk.points, left)
                left -= count
                if count and chunk.length:
                    raw.seek(chunk.start)
                    batches = (self._next(decode, rows) for rows in spans(count))
                    if not laz.is_sound(raw.read(chunk.length), count, self._parts, batches):
                        raise ValueError(f"its chunk at byte {chunk.start:,} is damaged")

    def _next(self, decode: laz.Decode, rows: slice) -> NDArray[np.uint8]:
        records = np.empty((rows.stop - rows.start) * self._format.size, np.uint8)
        if decode(records) not in (None, len(records)):  # A plain read returns what it found.
            raise cut_short(self.count)
        return records

    def _points(self, row_spans: Iterable[slice]) -> Iterator[tuple[slice, Any]]:
        """laspy's records, for spans that follow one another from the first row."""
        kept, size = self._decoded, self._format.size
        is_kept = kept and kept.seek(0, os.SEEK_END) == self.count * size
        with self.path.open("rb") as stream:
            stream.seek(self._parts.get("points_start"))
            decode: laz.Decode = stream.readinto
            if is_kept:
                decode = kept.readinto  # type: ignore[union-attr]
            elif self._chunks and self.count:
                decode = laz.decoder(stream, self._parts, self._chunks, in_parallel=True)
            for rows in row_spans:
                if kept:
                    kept.seek(rows.start * size)
                records = self._next(decode, rows)
                if kept and not is_kept:
                    kept.write(records.data)
                yield rows, as_points(records, self._format, self._parts)

    def check_column(self, name: str, values: NDArray[Any]) -> None:
        if name not in self.empty.attributes:
            extra_bytes.extra_field(name, values)
        elif not holds(dimension := self._format.dimension_by_name(name), values):
            raise ValueError(
                f"field {name!r} of its point format holds codes up to {np.max(dimension.max):g}, "
                f"not {values.max()}"
            )

    def check_suffix(self, suffix: str) -> None:
        if self._gives_copc(suffix):
            if self._format.has_waveform_packet and copying.WAVE_PACKET not in self._dropped:
                raise ValueError(
                    "its points refer to waveforms, which COPC cannot; write .laz, "
                    f"or convert it with --drop {copying.WAVE_PACKET}"
                )
            if not self._tree:
                copc.check_memory(self.count, self._format.size)

    def sidecars(self, target: Path) -> dict[Path, Path]:
        if not self._packets or copying.WAVE_PACKET in self._dropped:
            return {}
        place = waveforms.needed_copy(self._packets, target)
        return {place: self._packets} if place else {}

    def _gives_copc(self, suffix: str) -> bool:
        """Some COPC files are named as plain LAZ, and their copies of that name stay COPC."""
        is_unmarked = self._tree is not None and not self.path.name.lower().endswith(copc.SUFFIX)
        return suffix == copc.SUFFIX or (suffix == ".laz" and is_unmarked)

    def rewrite(self, stream: BinaryIO, suffix: str, columns: fields.Columns) -> None:
        parts, is_copc = read_contents(self.path).parts, self._gives_copc(suffix)
        upgrades = is_copc or self._new_system is not None
        copying.change_layout(parts, self._dropped, upgrades)
        if upgrades:
            system = self._new_system or self.empty.crs
            projection.store_as_wkt(parts, system, is_new=self._new_system is not None)
        extra_bytes.add(parts, {n: v for n, v in columns.items() if n not in self.empty.attributes})
        if is_copc and self._tree:
            edges = [0, *accumulate(self._tree.counts)]
            nodes = self._edited(parts, columns, map(slice, edges, edges[1:]))
            copc.write(stream, parts, self._tree.cube, self._tree.keys, nodes)
        else:
            output.write(stream, suffix, parts, self._edited(parts, columns, spans(self.count)))

    def _edited(
        self, parts: Parts, columns: fields.Columns, row_spans: Iterable[slice]
    ) -> Iterator[Records]:
        """The points in the layout of `parts`, with `columns` set."""
        point_format = extra_bytes.point_format_of(parts)
        for rows, old in self._points(row_spans):
            points = copying.converted(old, point_format, parts, self._dropped)
            for name, values in rows_of(columns, rows).items():
                if name in self.empty.attributes:
                    self.check_column(name, values)
                assign(points, name, values)
            yield points.array


def _cloud(points: Any) -> PointCloud:
    names = [name for name in points.point_format.dimension_names if name not in ("X", "Y", "Z")]
    xyz = np.stack([np.asarray(points[axis]) for axis in fields.AXES], axis=1)
    return PointCloud(xyz, {name: np.array(points[name]) for name in names})
