"""KITTI scans: a .bin of float32 x, y, z and intensity, and a .label of one uint32 a point."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from . import fields
from .cloud import PointCloud, from_columns
from .reader import Reader, spans
from .records import read_records, unpacked

_POINT = np.dtype([(name, "<f4") for name in (*fields.AXES, "intensity")])
_LABEL = np.dtype([("label", "<u2"), ("instance", "<u2")])  # the low 16 bits, then the high


def label_paths(scan: Path) -> tuple[Path, Path]:
    """Where its labels are looked for."""
    beside = scan.with_suffix(".label")
    return beside, scan.absolute().parent / ".." / "labels" / beside.name


class KittiReader(Reader):
    kind = "a whole KITTI scan"
    count: int

    def __init__(self, path: Path, columns: Sequence[str] | None = None) -> None:
        super().__init__(path)
        self.count, spare = divmod(self.size, _POINT.itemsize)
        if spare or path.name.endswith(".pcd.bin"):  # nuScenes has five numbers a point.
            raise ValueError("it is not rows of four float32 numbers: x, y, z and intensity")
        self._labels = next((place for place in label_paths(path) if place.exists()), None)
        if self._labels and self._labels.stat().st_size != self.count * _LABEL.itemsize:
            labels = self._labels.stat().st_size // _LABEL.itemsize
            raise ValueError(f"it has {self.count:,} points, but {self._labels} has {labels:,}")
        self.empty = self._cloud(slice(0, 0))
        # There is no header to check, but other bytes make absurdly large or small numbers.
        with np.errstate(invalid="ignore"):
            sizes = np.abs(self._cloud(slice(0, min(self.count, 1000))).points)
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        if len(sizes) and not 1e-3 < sizes.max() < 1e8:
            raise ValueError("its bytes are not float32 coordinates")

    def chunks(self) -> Iterator[PointCloud]:
        return map(self._cloud, spans(self.count))

    def _cloud(self, rows: slice) -> PointCloud:
        columns: dict[str, NDArray[Any]] = {}
        for path, dtype in (self.path, _POINT), (self._labels, _LABEL):
            if path:
                columns |= unpacked(read_records(path, dtype, rows))
        return from_columns(columns)


def write_scan(stream: BinaryIO, suffix: str, cloud: PointCloud) -> None:
    intensity = fields.find(cloud.attributes, "intensity")
    held = [intensity, *_label_names(cloud.attributes).values()]
    if others := [name for name in cloud.attributes if name not in held]:
        raise ValueError(f"KITTI holds only intensity, label and instance, not {others}")
    if len(cloud.points) == 0:
        raise ValueError("a KITTI scan cannot be empty")
    scan = np.zeros((len(cloud.points), 4), "<f4")
    scan[:, :3] = cloud.points
    if not np.allclose(scan[:, :3], cloud.points, rtol=0, atol=1e-3, equal_nan=True):
        raise ValueError("float32 would move its points by over 0.001; subtract an origin first")
    if intensity:
        scan[:, 3] = fields.fitted(intensity, cloud.attributes[intensity], np.float32)
    stream.write(scan.tobytes())


def write_labels(stream: BinaryIO, columns: fields.Columns) -> None:
    labels = np.zeros(len(next(iter(columns.values()))), _LABEL)
    for part, name in _label_names(columns).items():
        labels[part] = fields.fitted(name, columns[name], np.uint16)
    stream.write(labels.tobytes())


def has_labels(cloud: PointCloud) -> bool:
    return bool(_label_names(cloud.attributes))


def _label_names(columns: fields.Columns) -> dict[str, str]:
    """The field that goes in each half of a label."""
    label = next(iter(fields.label_fields(columns)), None)
    names = {"label": label, "instance": fields.find(columns, "instance")}
    return {part: name for part, name in names.items() if name}
