"""A file of any format, to be read in chunks and written again with new columns."""

import io
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import numpy as np

from .. import system
from ..notices import notice
from . import fields, formats, kitti
from .cloud import PointCloud, concatenated
from .errors import explained
from .files import writing_all
from .formats import FORMATS, Format, format_of, is_cloud, is_label_file, suffix_of, writer_of
from .las import las14, waveforms
from .las.editor import LasChanges, LasEditor
from .las.output import Container
from .las.reader import LasReader
from .reader import Editor, Reader, rows_of
from .writing import encode, write

_UNCHANGED = LasChanges()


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
    format = format_of(path)
    if columns is not None and not format.takes_columns:
        raise ValueError(f"{path} names its own fields, so it takes no names for columns")
    assert format.reader is not None
    with explained(f"{path} is not {format.description}"):
        return Source(format, format.reader(path, *([columns] if format.takes_columns else [])))


def output_name(path: Path, las14: bool = False) -> str:
    """The name of a file's labelled copy."""
    if not is_cloud(path):
        return path.name
    suffix = ".laz" if las14 and not format_of(path).is_las else format_of(path).copy_suffix
    return path.stem + suffix if suffix else path.name


class Source:
    """An open file of any format. Its errors and notices name the file."""

    def __init__(self, format: Format, reader: Reader) -> None:
        self.format, self._reader, self.path = format, reader, reader.path
        self.empty, self.bounds = reader.empty, reader.bounds
        self.fields = list(reader.empty.attributes)
        self.notices = [f"{self.path}: {remark}" for remark in reader.notices]
        self.has_waveforms = reader.has_waveforms

    def chunks(self) -> Iterator[PointCloud]:
        """The points in the file's order, a part at a time. An empty cloud has no chunks."""
        with explained(f"{self.path} is not {self.format.description}"):
            for chunk in self._reader.chunks():
                yield replace(self.empty, points=chunk.points, attributes=chunk.attributes)

    def decoding_once(self, folder: Path) -> AbstractContextManager[None]:
        """Avoids decoding twice to read and then rewrite, with a scratch file in `folder`."""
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
        system.check_memory(f"{count:,} points of {self.path}", count * size, "split it")

    def label_field(self, name: str | None) -> str:
        """The field that predictions go in, which the file may not have yet."""
        with explained(str(self.path)):
            if name is not None:
                return fields.find(self.fields, name) or name
            if self.format.label_field:
                return self.format.label_field
            found = fields.label_fields(self.fields) or ["label"]
            if len(found) > 1:
                raise ValueError(f"the label field could be any of {found}; name it")
            return found[0]

    def check_output(
        self, target: Path, extremes: fields.Columns, changes: LasChanges = _UNCHANGED
    ) -> None:
        """Raises if `rewrite` could not write columns with these extreme values, one in each."""
        if changes.las14:
            formats.check_las14(target)
        if not is_label_file(target):
            writer_of(target)
        context = f"cannot write {target} from {self.path}"
        with explained(context):
            editor = self._editor(target, changes)
        first = None
        if not editor:  # The output will be made from the whole cloud.
            self._check_memory(self._reader.count or 0)
            first = next(self.chunks(), self.empty)
        with explained(context):
            extremes = self._renamed(extremes)
            FORMATS[suffix_of(target)].check_new_columns(extremes)
            if editor:
                _sidecars(editor, target)
                for name, value in extremes.items():
                    editor.check_column(name, value)
            if first:  # Try the writer on a few points.
                rows = slice(1000)
                few = PointCloud(first.points[rows], rows_of(first.attributes, rows), first.crs)
                columns = {name: v.repeat(len(few.points)) for name, v in extremes.items()}
                encode(io.BytesIO(), target, _updated(few, columns, changes))

    def rewrite(
        self, target: Path, columns: fields.Columns, changes: LasChanges = _UNCHANGED
    ) -> None:
        """Writes the file again as `target`, with `columns` replaced or added."""
        with explained(f"cannot write {target} from {self.path}"):
            columns = self._renamed(columns)
            counts = {len(values) for values in columns.values()}
            if len(counts) > 1 or (counts and self._reader.count not in (None, *counts)):
                raise ValueError(f"the columns have {sorted(counts)} rows, not one for each point")
            if editor := self._editor(target, changes):
                for name, values in columns.items():
                    editor.check_column(name, values[:0])
                sidecars = _sidecars(editor, target)
                with writing_all([target, *sidecars]) as (stream, *others):
                    editor.rewrite(stream, columns)
                    for other, original in zip(others, sidecars.values(), strict=True):
                        with original.open("rb") as packets:
                            shutil.copyfileobj(packets, other)
            else:
                cloud = _updated(self.cloud(), columns, changes)
        if not editor:
            write(target, cloud, overwrite=True)
        if not editor and self.has_waveforms:
            notice(f"{target}: its format cannot hold the waveforms of {self.path}")
        if changes.las14:
            self.notice_shortcomings(target)

    def notice_shortcomings(self, target: Path) -> None:
        """Says what its LAS 1.4 copy lacks, that a delivery should have."""
        had_times = bool(fields.find(self.fields, "gps_time"))
        for remark in las14.shortcomings(open_cloud(target).empty, had_times):
            notice(f"{target}: {remark}")

    def _editor(self, target: Path, changes: LasChanges) -> Editor | None:
        """What writes `target` a chunk at a time, or None if the whole cloud must be converted."""
        reader, format = self._reader, FORMATS.get(suffix_of(target))
        if isinstance(reader, LasReader) and format and format.container:
            # Some COPC files are named as plain LAZ, and their copies of that name stay COPC.
            is_unmarked = reader.tree and self.format.container is not Container.COPC
            stays_copc = is_unmarked and format.container is Container.LAZ
            container = Container.COPC if stays_copc else format.container
            return LasEditor(reader, container, changes)
        assert not changes.dropped
        if is_label_file(target):
            return kitti.LabelEditor()
        return reader if format is self.format and isinstance(reader, Editor) else None

    def _renamed(self, columns: fields.Columns) -> fields.Columns:
        """The columns under the file's own spelling of their names."""
        names = [fields.find(self.fields, name) or name for name in columns]
        fields.check_distinct(names)
        for name in set(names) - set(self.fields):
            fields.check_name(name)
        return dict(zip(names, columns.values(), strict=True))


def _sidecars(editor: Editor, target: Path) -> dict[Path, Path]:
    """The files that must be written beside the copy, each with its original."""
    if not editor.packets:
        return {}
    copy = waveforms.needed_copy(editor.packets, target, formats.las_namesakes(target))
    return {copy: editor.packets} if copy else {}


def _updated(cloud: PointCloud, columns: fields.Columns, changes: LasChanges) -> PointCloud:
    attributes = cloud.attributes | rows_of(columns, slice(None))
    new = replace(cloud, attributes=attributes, crs=changes.crs or cloud.crs)
    return las14.conformed(new, cloud) if changes.las14 else new
