"""A file of any format, to be read in chunks and written again with new columns."""

import io
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .. import checks
from ..notices import notice
from . import fields, kitti
from .cloud import PointCloud, concatenated
from .e57 import E57Reader
from .errors import explained
from .formats import encode, format_of, suffix_of, write, writer_of, writing_all
from .las.reader import LasReader
from .reader import Editor, Reader, rows_of, spans

if TYPE_CHECKING:
    from pyproj import CRS


def read(path: str | os.PathLike[str], *, columns: Sequence[str] | None = None) -> PointCloud:
    """A file's points, and its other fields under the names that it gives them.

    Args:
        columns: a name for each column of text, a `.bin` or a plain array.
    """
    source = open_cloud(Path(path), columns)
    for remark in source.notices:
        notice(remark)
    return source.cloud()


def open_cloud(path: Path, columns: Sequence[str] | None = None) -> "Source":
    """Checks as much of the file as can be checked without reading it all."""
    path.open("rb").close()  # A missing file is reported as that, whatever its suffix.
    reader, _, takes_columns = format_of(path)
    if columns is not None and not takes_columns:
        raise ValueError(f"{path} names its own fields, so it takes no names for columns")
    with explained(f"{path} is not {reader.kind}"):
        return Source(reader(path, columns) if takes_columns else reader(path))  # type: ignore[call-arg]


def output_name(path: Path) -> str:
    """What a file's labelled copy is called."""
    other = {".bin": ".label", ".e57": ".laz"}.get(path.suffix.lower())
    return path.stem + other if other else path.name


class Source:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.path = reader.path
        self.empty, self.bounds = reader.empty, reader.bounds
        self.fields = list(reader.empty.attributes)
        self.notices = [f"{self.path}: {remark}" for remark in reader.notices]
        self.has_waveforms = reader.has_waveforms

    def amended(self, crs: "CRS | None", dropped: Collection[str]) -> "Source":
        """A LAS file, whose LAS copies get that coordinate system and lack those fields."""
        assert isinstance(self._reader, LasReader)
        return Source(self._reader.amended(crs, dropped))

    def chunks(self) -> Iterator[PointCloud]:
        """The points in the file's order, a part at a time. An empty cloud has no chunks."""
        with explained(f"{self.path} is not {self._reader.kind}"):
            for chunk in self._reader.chunks():
                yield replace(self.empty, points=chunk.points, attributes=chunk.attributes)

    def decoding_once(self, folder: Path) -> AbstractContextManager[None]:
        """For reading the file and then rewriting it. It may use that folder's disk meanwhile."""
        return self._reader.decoding_once(folder)

    def cloud(self) -> PointCloud:
        self._check_memory(self._reader.count or 0)
        chunks, seen = [], 0
        for chunk in self.chunks():  # Some files do not tell their count beforehand.
            chunks.append(chunk)
            seen += len(chunk.points)
            self._check_memory(seen)
        return concatenated(chunks or [self.empty])

    def _check_memory(self, count: int) -> None:
        columns = [self.empty.points, *self.empty.attributes.values()]
        size = sum(values.itemsize * int(np.prod(values.shape[1:])) for values in columns)
        checks.fits_in_memory(f"{count:,} points of {self.path}", count * size, "split it")

    def label_field(self, name: str | None) -> str:
        """The field that predictions go in, which the file may not have yet."""
        with explained(str(self.path)):
            if name is not None:
                return fields.find(self.fields, name) or name
            if isinstance(self._reader, LasReader | E57Reader):
                return "classification"
            found = fields.label_fields(self.fields) or ["label"]
            if len(found) > 1:
                raise ValueError(f"the label field could be any of {found}; name it")
            return found[0]

    def check_output(self, target: Path, extremes: fields.Columns) -> None:
        """Raises if `rewrite` could not write columns whose hardest values are these, one each."""
        is_labels = target.suffix.lower() == ".label"
        if not is_labels:
            writer_of(target)
        editor = self._editor(target)
        first = None
        if not is_labels and not editor:  # The output will be made from the whole cloud.
            self._check_memory(self._reader.count or 0)
            first = next(self.chunks(), self.empty)
        with explained(f"cannot write {target} from {self.path}"):
            extremes = self._spelt(extremes)
            if editor:
                editor.check_suffix(suffix_of(target))
                editor.sidecars(target)
                for name, value in extremes.items():
                    editor.check_column(name, value)
            if is_labels or target.suffix.lower() == ".bin":
                codes, *others = extremes.values()
                if others:
                    raise ValueError("KITTI's files hold classes, and no other new field")
                kitti.write_labels(io.BytesIO(), {"label": codes})
            if first:  # A trial, on a few points.
                rows = slice(1000)
                few = PointCloud(first.points[rows], rows_of(first.attributes, rows), first.crs)
                columns = {name: v.repeat(len(few.points)) for name, v in extremes.items()}
                encode(io.BytesIO(), target, _updated(few, columns))

    def rewrite(self, target: Path, columns: fields.Columns) -> None:
        """Writes the file again as `target`, with `columns` replaced or added."""
        suffix, editor = suffix_of(target), self._editor(target)
        with explained(f"cannot write {target} from {self.path}"):
            columns = self._spelt(columns)
            counts = {len(values) for values in columns.values()}
            if len(counts) > 1 or (counts and self._reader.count not in (None, *counts)):
                raise ValueError(f"the columns have {sorted(counts)} rows, not one for each point")
            if suffix == ".label":
                codes = next(values for values in columns.values() if values.dtype.kind in "iu")
                with writing_all([target]) as (stream,):
                    for rows in spans(len(codes)):
                        kitti.write_labels(stream, {"label": codes[rows]})
                return
            if editor:
                editor.check_suffix(suffix)
                for name, values in columns.items():
                    editor.check_column(name, values[:0])
                sidecars = editor.sidecars(target)
                with writing_all([target, *sidecars]) as (stream, *others):
                    editor.rewrite(stream, suffix, columns)
                    for other, original in zip(others, sidecars.values(), strict=True):
                        with original.open("rb") as packets:
                            shutil.copyfileobj(packets, other)
                return
            cloud = _updated(self.cloud(), columns)
        write(target, cloud, overwrite=True)
        if self.has_waveforms:
            notice(f"{target}: its format cannot hold the waveforms of {self.path}")

    def _editor(self, target: Path) -> Editor | None:
        """The reader, if the target is in its format. A CSV file is not a PTS file."""
        suffixes = {self.path.suffix.lower(), target.suffix.lower()}
        is_same = len(suffixes) == 1 or suffixes == {".las", ".laz"}
        return self._reader if is_same and isinstance(self._reader, Editor) else None

    def _spelt(self, columns: fields.Columns) -> fields.Columns:
        """Under the file's own names for them."""
        names = [fields.find(self.fields, name) or name for name in columns]
        fields.check_distinct(names)
        for name in set(names) - set(self.fields):
            fields.check_name(name)
        return dict(zip(names, columns.values(), strict=True))


def _updated(cloud: PointCloud, columns: fields.Columns) -> PointCloud:
    return replace(cloud, attributes=cloud.attributes | rows_of(columns, slice(None)))
