"""COPC: a LAZ file whose chunks are the nodes of an octree, so that a viewer can fetch a few.

copclib compresses the nodes and indexes them. It cannot name extra fields or carry a file's own
records, so it writes a scratch file, whose points and index are then put under the true header.
"""

import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import checks, system
from . import laz, octree
from .las_parts import Parts, Record, read_parts
from .octree import Cube, Key
from .records import Records

SUFFIX = ".copc.laz"
POINT_FORMATS = (6, 7, 8)
_INFO, _INDEX = (b"copc", 1), (b"copc", 1000)
RECORDS = (_INFO, _INDEX, (b"copc", 10000))  # The last is an old one, of each field's range.

_HEADER_SIZE = 375
_INFO_LAYOUT = struct.Struct("<5dQQ2d88x")  # the cube, the index's place and size, and GPS times
# A count of -1 marks a link to another page of entries.
_ENTRY = np.dtype([("key", "<i4", 4), ("start", "<u8"), ("size", "<i4"), ("count", "<i4")])
_SORTING_BYTES = 70  # for each point, beside its record


class Tree(NamedTuple):
    cube: Cube
    keys: list[Key]  # of the nodes with points, in the file's order
    counts: list[int]  # of their points


def import_copclib() -> Any:
    try:
        import copclib
    except ImportError:
        raise ValueError(
            "COPC needs copclib, which is not installed; pip install copclib, or write plain .laz"
        ) from None
    return copclib


def tree_of(parts: Parts, chunk_counts: list[int], count: int) -> Tree | None:
    """A file's own octree, if it has one that agrees with its chunks."""
    info, index = parts.find(_INFO) or b"", parts.find(_INDEX) or b""
    if len(info) != _INFO_LAYOUT.size or parts.point_layout()[0] not in POINT_FORMATS:
        return None
    entries = np.frombuffer(index, _ENTRY, len(index) // _ENTRY.itemsize)
    entries = np.sort(entries[entries["count"] > 0], order="start")
    keys, counts = [Key(*key) for key in entries["key"].tolist()], entries["count"].tolist()
    is_sound = len(set(keys)) == len(keys) and all(min(k) >= 0 and k.depth < 32 for k in keys)
    if not is_sound or counts != list(filter(None, chunk_counts)) or sum(counts) != count:
        return None
    return Tree(Cube(*_INFO_LAYOUT.unpack(info)[:5]), keys, counts)


def check_memory(count: int, point_size: int) -> None:
    """A new octree is built with every point in memory."""
    size = count * (2 * point_size + _SORTING_BYTES)
    checks.fits_in_memory(f"sorting {count:,} points for COPC", size, "write plain .laz")


def write_unsorted(stream: BinaryIO, parts: Parts, records: Records) -> None:
    """Sorts the records into a new octree."""
    points = parts.coordinates(records)
    cube = octree.cube_around(points)
    write(stream, parts, cube, ((key, records[rows]) for key, rows in octree.split(points, cube)))


def write(stream: BinaryIO, parts: Parts, cube: Cube, nodes: Iterable[tuple[Key, Records]]) -> None:
    """Of point format 6, 7 or 8. It holds one node in memory at a time."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder) / f"points{SUFFIX}"
        times = _compress(scratch, parts, nodes)
        with scratch.open("rb") as written:
            made = read_parts(written)
            parts.remove((*RECORDS, laz.RECORD))
            parts.records.insert(0, Record(*_INFO, bytes(_INFO_LAYOUT.size), b"COPC info"))
            parts.records.append(Record(*laz.RECORD, made.find(laz.RECORD) or b""))
            del parts.header[_HEADER_SIZE:]  # Readers look for the first record just there.
            parts.set("header_size", _HEADER_SIZE)
            parts.set("point_format", made.get("point_format"))
            parts.write_start(stream)
            shift = parts.get("points_start") - made.get("points_start")
            written.seek(made.get("points_start"))
            table_start = int.from_bytes(written.read(8), "little")
            stream.write((table_start + shift).to_bytes(8, "little"))
            shutil.copyfileobj(written, stream)
            stream.truncate(end := made.get("late_start") + shift)
    index = Record(*_INDEX, _shifted(made.find(_INDEX) or b"", shift), b"COPC hierarchy")
    index_start = end + len(index.encoded(is_late=True)) - len(index.data)
    info = _INFO_LAYOUT.pack(*cube, index_start, len(index.data), *times)
    parts.records[0] = parts.records[0]._replace(data=info)
    parts.late_records.insert(0, index)
    parts.finish(stream)


def _compress(path: Path, parts: Parts, nodes: Iterable[tuple[Key, Records]]) -> list[float]:
    """Has copclib write the nodes, and returns their first and last GPS times."""
    copclib = import_copclib()
    point_format, extra_size = parts.point_layout()
    config = copclib.CopcConfigWriter(point_format, extra_bytes_vlr=copclib.EbVlr(extra_size))
    name = system.narrow_name(path)
    writer, times, corners = copclib.FileWriter(name, config), [], []
    try:
        for key, records in nodes:
            writer.AddNode(copclib.VoxelKey(*key), copclib.VectorChar(records.view(np.int8)))
            times += [records["gps_time"].min(), records["gps_time"].max()]
            corners.append(parts.corners(records))
    finally:
        writer.Close()
    try:  # copclib does not notice a full disk.
        copclib.FileReader(name).GetAllNodes()
    except RuntimeError:
        raise OSError(f"{path.parent} has no room for a copy of the points; set TMPDIR") from None
    parts.mend_bounds(corners, steps=0)
    return [min(times, default=0), max(times, default=0)]


def _shifted(index: bytes, shift: int) -> bytes:
    """The index of chunks that have moved, with an empty entry for each parent that has none."""
    entries: NDArray[Any] = np.frombuffer(index, _ENTRY).copy()
    entries["start"] = entries["start"].astype(np.int64) + shift
    keys = {Key(*key) for key in entries["key"].tolist()}
    missing = {Key(0, 0, 0, 0), *(parent for key in keys for parent in _parents(key))} - keys
    empty = np.array([(key, 0, 0, 0) for key in sorted(missing)], _ENTRY)
    return entries.tobytes() + empty.tobytes()


def _parents(key: Key) -> Iterator[Key]:
    for up in range(1, key.depth + 1):
        yield Key(key.depth - up, key.x >> up, key.y >> up, key.z >> up)
