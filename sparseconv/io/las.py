"""Reading LAS, LAZ and COPC files through laspy, and copying them with new columns."""

import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from . import copc, crs, extra_bytes, fields, las_output, laz
from .cloud import PointCloud
from .las_fields import assign, bytes_of, holds
from .las_parts import read_parts
from .las_upgrade import upgraded
from .reader import Editor, cut_short, rows_of, spans
from .records import Records

_SAMPLES = 64  # points that a header's bounds are tried on
_POINTS_START_AT, _RECORD_COUNT_AT = 96, 100
_RECORD_HEADER, _LATE_RECORD_HEADER = 54, struct.Struct("<20xQ32x")


class LasReader(Editor):
    kind = "a whole LAS or LAZ file"
    count: int
    _decoded: IO[bytes] | None = None  # the first points' records, in `decoding_once`

    def __init__(self, path: Path) -> None:
        import laspy  # On first use, so that `import sparseconv` needs only torch and NumPy.

        super().__init__(path)
        with path.open("rb") as stream:
            start = stream.read(_RECORD_COUNT_AT + 4)
            records = int.from_bytes(start[_RECORD_COUNT_AT:], "little")
            if start.startswith(b"LASF") and records * _RECORD_HEADER > self.size:
                raise cut_short(records, "records")
            before = int.from_bytes(start[_POINTS_START_AT:_RECORD_COUNT_AT], "little")
            if start.startswith(b"LASF") and before > self.size:
                raise cut_short(before, "bytes")
            stream.seek(0)
            self._header = laspy.LasHeader.read_from(stream)
            self.count = self._header.point_count
            self._check(stream)
            self.bounds = self._true_bounds(stream)
            parts = read_parts(stream, (*crs.RECORDS, *copc.RECORDS, extra_bytes.RECORD))
        extra_bytes.join_records(self._header, parts)
        self._tree = copc.tree_of(parts, [chunk.points for chunk in self._chunks], self.count)
        system, self.notices = crs.from_records(parts, self._header.global_encoding.wkt)
        empty = _cloud(laspy.ScaleAwarePointRecord.zeros(0, header=self._header))
        self.empty = PointCloud(empty.points, empty.attributes, system)

    def _check(self, stream: BinaryIO) -> None:
        """laspy would trust any count, and return a cut file's points as if they were all."""
        header = self._header
        end = header.start_of_first_evlr if header.number_of_evlrs else self.size
        spare = end - header.offset_to_point_data
        if self.count == 0 and spare > 64:  # An empty LAZ file has a small chunk table.
            raise ValueError(f"its header counts no points, but {spare:,} bytes of them follow")
        if not np.isfinite([header.scales, header.offsets]).all():
            raise ValueError("its scales or offsets are not finite numbers")
        if self.count and not header.scales.all():
            raise ValueError("one of its scales is zero, which would put all points in one plane")
        room = spare // header.point_format.size
        self._is_parallel, self._chunks = False, []
        if header.are_points_compressed and self.count:
            self._chunks = laz.checked_chunks(stream, header, self.size)
            counts = [chunk.points for chunk in self._chunks]
            room = sum(counts)
            # Threads need room for as many points as a chunk claims, and one thread does not.
            self._is_parallel = len(counts) > 1 and max(counts) * header.point_format.size < 2**27
        if room < self.count:
            raise cut_short(self.count)
        for _ in range(header.number_of_evlrs):
            stream.seek(min(end, self.size))
            raw = stream.read(_LATE_RECORD_HEADER.size).ljust(_LATE_RECORD_HEADER.size)
            end += len(raw) + _LATE_RECORD_HEADER.unpack(raw)[0]
            if end > self.size:
                raise cut_short(header.number_of_evlrs, "extended records")

    def _true_bounds(self, stream: BinaryIO) -> NDArray[np.float64] | None:
        """The header's, unless they miss one of a few points that need no decoding."""
        header = self._header
        rows = range(0, self.count, self.count // _SAMPLES + 1)
        starts = [header.offset_to_point_data + row * header.point_format.size for row in rows]
        if self._chunks:
            starts = [chunk.start for chunk in self._chunks if chunk.points]
        bounds, stored = np.array([header.mins, header.maxs]), []
        for start in starts[:: len(starts) // _SAMPLES + 1]:
            stream.seek(start)
            stored.append(struct.unpack("<3i", stream.read(12)))
        if not stored or not np.isfinite(bounds).all():
            return None
        points = np.array(stored) * header.scales + header.offsets
        slack = 0.01 * (bounds[1] - bounds[0]) + 2 * np.abs(header.scales)
        return bounds if _is_within(points, bounds, slack) else None

    def chunks(self) -> Iterator[PointCloud]:
        # Damage decodes as points far away, but those may also be sound, under a wrong header.
        claimed = np.array([self._header.mins, self._header.maxs])
        slack = 100 * (claimed[1] - claimed[0]).max() + 1000
        is_trusted = not self._chunks
        for _, points in self._points(spans(self.count)):
            cloud = _cloud(points)
            if not is_trusted and not _is_within(cloud.points, claimed, slack):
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
        with self._opened(in_parallel=False) as reader:
            for chunk in self._chunks:
                count = min(chunk.points, self.count - reader.points_read)
                batches = (reader.read_points(r.stop - r.start).array for r in spans(count))
                if count and chunk.length and not laz.has_length(chunk, self._header, batches):
                    raise ValueError(f"its chunk at byte {chunk.start:,} is damaged")

    def _opened(self, in_parallel: bool) -> Any:
        import laspy

        return laspy.open(self.path, read_evlrs=False, laz_backend=laz.decoder(in_parallel))

    def _points(self, row_spans: Iterable[slice]) -> Iterator[tuple[slice, Any]]:
        """laspy's records, for spans that follow one another from the first row."""
        import laspy

        header = self._header
        layout = header.point_format, header.scales, header.offsets
        for rows, records in self._records(row_spans):
            yield rows, laspy.ScaleAwarePointRecord(records.view(layout[0].dtype()), *layout)

    def _records(self, row_spans: Iterable[slice]) -> Iterator[tuple[slice, NDArray[np.uint8]]]:
        kept, size = self._decoded, self._header.point_format.size
        if kept and kept.seek(0, os.SEEK_END) == self.count * size:
            for rows in row_spans:
                kept.seek(rows.start * size)
                yield rows, np.fromfile(kept, np.uint8, (rows.stop - rows.start) * size)
            return
        with self._opened(self._is_parallel) as reader:
            for rows in row_spans:
                records = reader.read_points(rows.stop - rows.start).array.view(np.uint8)
                if kept:
                    kept.seek(rows.start * size)
                    kept.write(records.data)
                yield rows, records

    def check_column(self, name: str, values: NDArray[Any]) -> None:
        if name not in self.empty.attributes:
            extra_bytes.extra_field(name, values)
        elif not holds(dimension := self._header.point_format.dimension_by_name(name), values):
            raise ValueError(
                f"field {name!r} of its point format holds codes up to {np.max(dimension.max):g}, "
                f"not {values.max()}"
            )

    def check_suffix(self, suffix: str) -> None:
        if self._header.global_encoding.waveform_data_packets_internal:
            raise ValueError("it holds waveforms, which would be lost in writing it")
        if self._gives_copc(suffix):
            copc.import_copclib()
            if self._header.point_format.has_waveform_packet:
                raise ValueError("its points refer to waveforms, which COPC cannot; write .laz")
            if not self._tree:
                copc.check_memory(self.count, self._header.point_format.size)

    def _gives_copc(self, suffix: str) -> bool:
        """Some COPC files are named as plain LAZ, and their copies of that name stay COPC."""
        is_unmarked = self._tree is not None and not self.path.name.lower().endswith(copc.SUFFIX)
        return suffix == copc.SUFFIX or (suffix == ".laz" and is_unmarked)

    def rewrite(self, stream: BinaryIO, suffix: str, columns: fields.Columns) -> None:
        header = self._header.copy()
        with self.path.open("rb") as original:
            parts = read_parts(original)
        if added := {n: v for n, v in columns.items() if n not in self.empty.attributes}:
            extra_bytes.add_fields(header, added)
        extra_bytes.describe(header, parts)
        if self._gives_copc(suffix) and self._tree:
            edges = [0, *accumulate(self._tree.counts)]
            nodes = self._edited(header, columns, map(slice, edges, edges[1:]))
            copc.write(stream, parts, self._tree.cube, zip(self._tree.keys, nodes, strict=True))
            return
        batches = self._edited(header, columns, spans(self.count))
        if suffix == copc.SUFFIX:
            records = np.concatenate([np.empty(0, header.point_format.dtype()), *batches])
            parts, records = upgraded(header, parts, records, self.empty.crs)
            copc.write_unsorted(stream, parts, records)
        else:
            las_output.write(stream, suffix, parts, batches)

    def _edited(
        self, header: Any, columns: fields.Columns, row_spans: Iterable[slice]
    ) -> Iterator[Records]:
        """The points in the layout of `header`, which may have more fields, with `columns` set."""
        import laspy

        for rows, old in self._points(row_spans):
            points = laspy.ScaleAwarePointRecord.zeros(len(old), header=header)
            bytes_of(points)[:, : old.array.itemsize] = bytes_of(old)
            for name, values in rows_of(columns, rows).items():
                if name in self.empty.attributes:
                    self.check_column(name, values)
                assign(points, name, values)
            yield points.array


def _is_within(points: NDArray[np.float64], bounds: NDArray[np.float64], slack: Any) -> bool:
    ends = np.array([(axis.min(), axis.max()) for axis in points.T]).T
    return bool(((ends[0] >= bounds[0] - slack) & (ends[1] <= bounds[1] + slack)).all())


def _cloud(points: Any) -> PointCloud:
    names = [name for name in points.point_format.dimension_names if name not in ("X", "Y", "Z")]
    xyz = np.stack([np.asarray(points[axis]) for axis in fields.AXES], axis=1)
    return PointCloud(xyz, {name: np.array(points[name]) for name in names})
