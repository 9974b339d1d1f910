"""Which suffix is which format, and writing a cloud in any of them."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from . import colours, e57, fields, kitti, numpy, pcd, ply
from .cloud import PointCloud, checked
from .errors import explained
from .files import replacing
from .las import copc
from .las import reader as las
from .las import writer as las_new
from .reader import Reader
from .text import reader as text

Writer = Callable[[BinaryIO, str, PointCloud], None]  # given the suffix


class Format(NamedTuple):
    reader: type[Reader]
    write: Writer | None
    takes_columns: bool = False  # Its columns may have no names, so its reader can be given some.


FORMATS = {
    **dict.fromkeys((".las", ".laz"), Format(las.LasReader, las_new.write)),
    ".ply": Format(ply.PlyReader, ply.write),
    ".pcd": Format(pcd.PcdReader, pcd.write),
    ".e57": Format(e57.E57Reader, None),
    ".bin": Format(kitti.KittiReader, kitti.write_scan, True),
    ".npy": Format(numpy.NpyReader, numpy.write_npy, True),
    ".npz": Format(numpy.NpzReader, numpy.write_npz, True),
    **dict.fromkeys((".xyz", ".pts", ".txt", ".csv"), Format(text.TextReader, text.write, True)),
}
WRITTEN_SUFFIXES = (copc.SUFFIX, *(suffix for suffix, each in FORMATS.items() if each.write))


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path} is not a point-cloud file: those end in {', '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()]


def suffix_of(path: Path) -> str:
    """In lower case, and with both parts of .copc.laz."""
    return copc.SUFFIX if path.name.lower().endswith(copc.SUFFIX) else path.suffix.lower()


def writer_of(path: Path) -> Writer:
    if (writer := format_of(path).write) is None:
        raise ValueError(f"cannot write {path}: {path.suffix} files are only read; write .laz")
    return writer


def write(path: str | os.PathLike[str], cloud: PointCloud, *, overwrite: bool = False) -> None:
    """Saves the cloud in the format that the suffix names. The file appears only when whole."""
    write_in_job(Path(path), cloud, overwrite, lambda: 0)


def write_in_job(
    path: Path, cloud: PointCloud, overwrite: bool, brightest: Callable[[], float]
) -> None:
    """`write`, for one of several files. `brightest` finds the brightest colour in them all."""
    writer_of(path)
    labels = path.with_suffix(".label") if path.suffix.lower() == ".bin" else None
    for target in filter(None, (path, labels)):
        if target.exists() and not overwrite:
            raise FileExistsError(f"{target} already exists; pass overwrite=True to replace it")
    with explained(f"cannot write {path}", ValueError):
        cloud = checked(cloud)
        if suffix_of(path) in (".ply", ".pcd"):  # There a colour's type gives its depth.
            cloud = replace(cloud, attributes=colours.narrowed(cloud.attributes, brightest))
        beside = [labels] if labels and kitti.has_labels(cloud) else []
        with writing_all([path, *beside]) as (stream, *others):
            encode(stream, path, cloud)
            for other in others:
                kitti.write_labels(other, cloud.attributes)
    if labels and not beside:  # The old scan's labels would be read as this one's.
        labels.unlink(missing_ok=True)


def encode(stream: BinaryIO, path: Path, cloud: PointCloud) -> None:
    for name in cloud.attributes:
        fields.check_name(name)
    if suffix_of(path) not in (".pcd", ".npy", ".npz"):  # Elsewhere, packed colours mean nothing.
        cloud = replace(cloud, attributes=colours.separated(cloud.attributes))
    writer_of(path)(stream, suffix_of(path), cloud)


@contextmanager
def writing_all(paths: list[Path]) -> Iterator[list[BinaryIO]]:
    """A stream for each file. None appears until all are whole, and the first appears last."""
    with ExitStack() as renames, ExitStack() as streams:
        partials = [renames.enter_context(replacing(path)) for path in paths]
        yield [streams.enter_context(partial.open("wb")) for partial in partials]
