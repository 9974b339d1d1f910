"""LAS, LAZ and COPC files, through laspy."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from . import crs, fields, laz
from .cloud import PointCloud
from .extra_bytes import add_fields, extra_field, join_records
from .las_parts import read_parts
from .reader import Editor, cut_short, rows_of, spans

_MINOR_VERSION_AT, _POINTS_START_AT, _RECORD_COUNT_AT = 25, 96, 100
_RECORD_HEADER, _LATE_RECORD_HEADER = 54, struct.Struct("<20xQ32x")


class LasReader(Editor):
    kind = "a whole LAS or LAZ file"
    count: int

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
            join_records(self._header)
            self.count = self._header.point_count
            self._check(stream)
            parts = read_parts(stream, crs.RECORDS)
        system, self.notices = crs.from_records(parts, self._header.global_encoding.wkt)
        empty = _cloud(laspy.ScaleAwarePointRecord.zeros(0, header=self._header))
        self.empty = PointCloud(empty.points, empty.attributes, system)
        self.bounds = np.array([self._header.mins, self._header.maxs])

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
        self._is_parallel = False
        if header.are_points_compressed and self.count:
            counts = laz.checked_chunks(stream, header, self.size)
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

    def chunks(self) -> Iterator[PointCloud]:
        # LAZ has no checksum, and damage decodes as points far away. Many headers have bounds
        # that are a little stale, or none.
        low, high = self._header.mins, self._header.maxs
        slack = 100 * (high - low).max() + 1000
        is_checked = self._header.are_points_compressed and (high > low).any()
        for _, points in self._points():
            cloud = _cloud(points)
            ends = np.array([(axis.min(), axis.max()) for axis in cloud.points.T])
            if is_checked and ((ends[:, 0] < low - slack) | (ends[:, 1] > high + slack)).any():
                raise ValueError("it is damaged, with points far outside the bounds in its header")
            yield cloud

    def _points(self) -> Iterator[tuple[slice, Any]]:
        import laspy

        backend = laz.coder(self._is_parallel)
        with laspy.open(self.path, read_evlrs=False, laz_backend=backend) as reader:
            join_records(reader.header)
            for rows in spans(self.count):
                yield rows, reader.read_points(rows.stop - rows.start)

    def check_column(self, name: str, values: NDArray[Any]) -> None:
        if self._header.global_encoding.waveform_data_packets_internal:
            raise ValueError("it holds waveforms, which would be lost in writing it")
        if name not in self.empty.attributes:
            extra_field(name, values)
        elif not _holds(dimension := self._header.point_format.dimension_by_name(name), values):
            raise ValueError(
                f"field {name!r} of its point format holds codes up to {np.max(dimension.max):g}, "
                f"not {values.max()}"
            )

    def rewrite(self, stream: BinaryIO, suffix: str, columns: fields.Columns) -> None:
        """A COPC file loses its index and becomes plain."""
        import laspy

        header = self._header.copy()
        with self.path.open("rb") as original:
            header.read_evlrs(original)
        if added := {n: v for n, v in columns.items() if n not in self.empty.attributes}:
            add_fields(header, added)
        _keep_records(header)
        minor = header.version.minor
        if minor == 0:  # laspy writes no LAS 1.0, but 1.1 has the same layout.
            header.version = laspy.header.Version(1, 1)
        # "ignore" lets through header text that is not ASCII, byte for byte.
        options = {"closefd": False, "encoding_errors": "ignore"}
        with laspy.LasWriter(stream, header, suffix == ".laz", laz.coder(), **options) as writer:
            for rows, old in self._points():
                points = laspy.ScaleAwarePointRecord.zeros(len(old), header=header)
                _bytes(points)[:, : old.array.itemsize] = _bytes(old)
                for name, values in rows_of(columns, rows).items():
                    if name in self.empty.attributes:
                        self.check_column(name, values)
                    _assign(points, name, values)
                writer.write_points(points)
            if header.evlrs:
                writer.write_evlrs(header.evlrs)
        stream.seek(_MINOR_VERSION_AT)
        stream.write(bytes([minor]))


def write(stream: BinaryIO, suffix: str, cloud: PointCloud) -> None:
    import laspy

    columns = {name: fields.numeric(name, values) for name, values in cloud.attributes.items()}
    labels = [columns[name] for name in fields.label_fields(columns) if columns[name].ndim == 1]
    if labels and not fields.find(columns, "classification") and fields.holds("u1", labels[0]):
        columns["classification"] = labels[0]  # Viewers look only there.
    colours = bool(fields.find_all(columns, fields.COLOURS))
    point_format = 6 + colours + (colours and "nir" in columns)
    header = laspy.LasHeader(point_format=point_format, version="1.4")
    header.global_encoding.wkt = True
    header.offsets, header.scales = map(np.array, _grid(cloud))
    if cloud.crs:
        header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(crs.to_wkt(cloud.crs)))

    standard = {}
    for dimension in list(header.point_format.dimensions)[3:]:
        name = fields.find(columns, dimension.name)
        if name and _holds(dimension, columns[name]):
            standard[dimension.name] = columns.pop(name)
        elif name and dimension.name == "classification":
            raise ValueError(f"LAS classes are whole numbers from 0 to 255, but {name!r} is not")
        elif name and name == dimension.name:
            fields.check_distinct([*columns, f"original_{name}"])
            columns[f"original_{name}"] = columns.pop(name)
    vectors = [name for name, values in columns.items() if values.shape[1:] in ((2,), (3,))]
    extra = fields.flattened(columns, keep=vectors)
    header.add_extra_dims([extra_field(name, values) for name, values in extra.items()])

    points = laspy.ScaleAwarePointRecord.zeros(len(cloud.points), header=header)
    points.X, points.Y, points.Z = np.rint((cloud.points - header.offsets) / header.scales).T
    for name, values in (standard | extra).items():
        _assign(points, name, values)
    with laspy.LasWriter(stream, header, suffix == ".laz", laz.coder(), closefd=False) as writer:
        writer.write_points(points)


def _cloud(points: Any) -> PointCloud:
    names = [name for name in points.point_format.dimension_names if name not in ("X", "Y", "Z")]
    xyz = np.stack([np.asarray(points[axis]) for axis in fields.AXES], axis=1)
    return PointCloud(xyz, {name: np.array(points[name]) for name in names})


def _grid(cloud: PointCloud) -> tuple[list[float], list[float]]:
    """The offset and the scale of each axis. Degrees need a far finer step than heights do."""
    if not np.isfinite(cloud.points).all():
        raise ValueError("LAS cannot hold NaN or infinite points; leave them out, or write .ply")
    plan, heights = cloud.points[:, :2], cloud.points[:, 2:]
    (plan_offsets, plan_step), (height_offsets, height_step) = _steps(plan), _steps(heights)
    return [*plan_offsets, *height_offsets], [plan_step, plan_step, height_step]


def _steps(values: NDArray[np.float64]) -> tuple[NDArray[np.float64], float]:
    """Offsets, and the coarsest decimal step that loses nothing, or else the finest that fits."""
    offsets = np.rint((values.min(0) + values.max(0)) / 2) if len(values) else values.sum(0)
    local = values - offsets
    reach, noise = np.abs(local).max(initial=0), 4 * np.spacing(np.abs(values).max(initial=0))
    steps = [step for digits in range(2, 10) if reach / (step := 10.0**-digits) < 2**31 - 1]
    if not steps:
        raise ValueError(f"LAS cannot hold points that are {2 * reach:g} apart")
    exact = (s for s in steps if (np.abs(np.rint(local / s) * s - local) <= noise).all())
    return offsets, next(exact, steps[-1])


def _holds(dimension: Any, values: NDArray[Any]) -> bool:
    if values.ndim != 1 or dimension.num_elements != 1:
        return False
    if dimension.is_scaled:
        values = np.rint((values - dimension.offsets) / dimension.scales)
    if dimension.dtype is None:  # A few bits of a byte.
        return fields.holds(np.uint8, values) and values.max(initial=0) <= dimension.max
    return fields.holds(dimension.dtype, values)


def _assign(points: Any, name: str, values: NDArray[Any]) -> None:
    is_bits = points.point_format.dimension_by_name(name).dtype is None
    if len(values):
        points[name] = values.astype(np.uint8) if is_bits else values


def _bytes(points: Any) -> NDArray[np.uint8]:
    return points.array.view(np.uint8).reshape(len(points), -1)


def _keep_records(header: Any) -> None:
    """Readies a header's records to be written as they were, less those of the compression."""
    import laspy

    for records in (header.vlrs, header.evlrs or []):
        # As plain bytes, or laspy would reset the ranges that extra fields declare.
        records[:] = [
            laspy.VLR(r.user_id, r.record_id, r.description, r.record_data_bytes())
            for r in records
            if r.user_id not in ("copc", "laszip encoded")
        ]
