"""Where the clouds of a job lie, and which of them are of one survey.

Two clouds are of one survey if they share a frame and, wherever their footprints overlap, hold the
same points or are lines of one flight. Map coordinates in one system are evidence of a shared
frame. Other clouds must fit together, by such an overlap or along a seam, directly or through
their neighbours.

Clouds are named by their positions, and everything is measured in the frame of the one that is to
be labelled. A cloud is read only if its bounding box does not settle the matter.
"""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..io import PointCloud, fields
from ..io.files import real
from ..notices import notice
from . import footprints, reprojection
from .clouds import Columns, Records, Watcher, take
from .footprints import Footprint, Relation
from .spool import Spool
from .units import Frame

Box = NDArray[np.float64]  # [..., 2, 2]: the low and the high corner, in x and y
Pair = tuple[int, int]

_LOCAL = 10_000  # Within this many metres of zero, coordinates may be a scan's own.
_MOST_LAYERS = 32  # More clouds than this on one spot are a sequence of scans, and not tiles.
_FINEST_CELL, _WIDEST_SEAM = 1 / 8, 8  # in voxels


class Catalog:
    """Clouds that were given together. Footprints are kept on the disk of `folder`."""

    def __init__(self, clouds: Sequence[Columns], voxel_size: float, folder: Path | None) -> None:
        self._clouds, self._voxel_size = clouds, voxel_size
        self._cells = Spool(footprints.CELL, folder)
        # A key begins with that of the frame that the value is measured in.
        self._boxes: dict[Hashable, Box] = {}
        self._footprints: dict[tuple[Hashable, int], tuple[Footprint, int, int]] = {}
        self._relations: dict[tuple[Hashable, int, int], Relation] = {}
        self._has_told_of_surveys = False

    def close(self) -> None:
        self._cells.close()

    def boxes(self, frame: Frame) -> Box:
        """Every cloud's bounding box. It is NaN, and so near nothing, if the cloud has none."""
        if frame.key not in self._boxes:
            pairs = list(zip(self._own_boxes, (each.frame for each in self._clouds), strict=True))
            corners = np.concatenate([box for box, each in pairs if each.key == frame.key])
            wanted = np.array([np.fmin.reduce(corners), np.fmax.reduce(corners)])
            moved = [reprojection.moved_box(box, each, frame, wanted) for box, each in pairs]
            self._boxes[frame.key] = np.stack(moved)
        return self._boxes[frame.key]

    def near(self, frame: Frame, index: int, gap: float) -> list[int]:
        """The clouds whose boxes come within `gap` of this one's, and so itself too."""
        boxes = self.boxes(frame)
        return np.flatnonzero(_overlap(boxes, boxes[index]) > -gap).tolist()

    def survey(self, index: int, gap: float) -> list[int]:
        """The others of this cloud's survey within `gap`, in an order that is not the job's."""
        frame = self._clouds[index].frame
        boxes, near = self.boxes(frame), self.near(frame, index, gap)
        if len(near) < 2 or _is_stacked(boxes[index], boxes[near]):
            return []
        layers = boxes[near]
        near = [at for at in near if not _is_stacked(boxes[at], layers)]
        near.sort(key=lambda at: (self._paths[at], boxes[at].tolist()))
        surveys = self._surveys(frame, near)
        strangers = [at for at in near if surveys[at] != surveys[index]]
        if strangers and not self._has_told_of_surveys:
            self._has_told_of_surveys = True
            notice(
                f"{self._clouds[index].name} and {self._clouds[strangers[0]].name} are of "
                "different surveys or frames, and such files give each other no buffer"
            )
        return [at for at in near if surveys[at] == surveys[index] and at != index]

    def chunks(self, frame: Frame, index: int, watcher: Watcher | None = None) -> Iterator[Records]:
        """A cloud's records, in that frame."""
        cloud, is_moved = self._clouds[index], self._is_moved(frame, index)
        for records in cloud.chunks(watcher):
            if is_moved:
                places = reprojection.moved(records["points"][:, :2], cloud.frame, frame)
                records["points"][:, :2] = places
                records = take(records, np.flatnonzero(np.isfinite(places).all(1)))
            yield records
        cloud.drop_sample()

    def _surveys(self, frame: Frame, clouds: list[int]) -> dict[int, int]:
        """A number for each cloud's survey.

        Pairs that share a frame are joined one by one, unless that would put a cloud in the same
        survey as its resurvey. Where that leaves a choice, the most alike paths go together.
        """
        systems = {at: self._system(frame, at) for at in clouds}
        boxes, relations = self.boxes(frame)[clouds], dict[Pair, Relation]()
        for place, one in enumerate(clouds):
            overlaps = _overlap(boxes[:place], boxes[place]) / self._voxel_size
            for before in np.flatnonzero(overlaps > -_WIDEST_SEAM).tolist():
                other = clouds[before]
                if overlaps[before] > _FINEST_CELL or systems[one] != systems[other]:
                    relations[other, one] = self._relation(frame, other, one)

        def pairs(wanted: Relation) -> list[Pair]:
            return [pair for pair, found in relations.items() if found is wanted]

        rivals, links = pairs(Relation.RESURVEYED), pairs(Relation.ADJOINING)
        for system in dict.fromkeys(systems.values()):
            members = [at for at in clouds if systems[at] == system]
            links += itertools.combinations(members, 2) if rivals else itertools.pairwise(members)
        links.sort(key=lambda pair: _likeness(*(self._paths[at] for at in pair)), reverse=True)
        surveys = {at: at for at in clouds}
        for one, other in pairs(Relation.OVERLAPPING) + links:
            kept, gone = both = surveys[one], surveys[other]
            if kept != gone and all({surveys[a], surveys[b]} != {*both} for a, b in rivals):
                surveys = {at: kept if each == gone else each for at, each in surveys.items()}
        return surveys

    def _system(self, frame: Frame, index: int) -> Hashable:
        """A value that is equal for clouds whose map coordinates are in one system."""
        own, (low, high) = self._clouds[index].frame, self._own_boxes[index]
        if not reprojection.is_georeferenced(own) and np.maximum(low, -high).max() < _LOCAL:
            return index
        return own.key if self._is_moved(frame, index) else frame.key

    def _is_moved(self, frame: Frame, index: int) -> bool:
        return not np.array_equal(self.boxes(frame)[index], self._own_boxes[index])

    def _relation(self, frame: Frame, one: int, other: int) -> Relation:
        if (key := (frame.key, one, other)) not in self._relations:
            both = self._footprint(frame, one), self._footprint(frame, other)
            self._relations[key] = footprints.relation(*both)
        return self._relations[key]

    def _footprint(self, frame: Frame, index: int) -> Footprint:
        if (key := (frame.key, index)) not in self._footprints:
            found, start = self._traced(frame, index), self._cells.count
            self._cells.append(found.cells)
            without_cells = found._replace(cells=np.empty(0, footprints.CELL))
            self._footprints[key] = without_cells, start, len(found.cells)
        found, start, count = self._footprints[key]
        self._cells.read_into(cells := np.empty(count, footprints.CELL), start)
        return found._replace(cells=cells)

    def _traced(self, frame: Frame, index: int) -> Footprint:
        times, finest = list[float](), _FINEST_CELL * self._voxel_size

        def note_times(chunk: PointCloud, hidden: NDArray[np.bool_]) -> None:
            name = fields.find(chunk.attributes, "gps_time")
            if name and (values := chunk.attributes[name]).dtype.kind == "f" and values.size:
                times.extend([values.min(), values.max()])

        try:
            chunks = (records["points"] for records in self.chunks(frame, index, note_times))
            found = footprints.footprint_of(chunks, finest)
        except ValueError as error:
            notice_no_buffer(error)
            return footprints.footprint_of([], finest)
        return found._replace(period=(min(times), max(times))) if times else found

    @cached_property
    def _own_boxes(self) -> Box:
        return np.stack([_box_of(cloud) for cloud in self._clouds])

    @cached_property
    def _paths(self) -> list[tuple[str, ...]]:
        """Each cloud's folders, and then the words and numbers of its file's name."""
        paths = (real(Path(cloud.name).parent) / Path(cloud.name).name for cloud in self._clouds)
        return [
            (*path.parent.parts, "/", *re.findall(r"\d+|[^\W\d_]+", path.name)) for path in paths
        ]


def notice_no_buffer(error: Exception) -> None:
    notice(
        "A file gives its neighbours no buffer, so label them again with --overwrite once it is "
        f"fixed: {error}"
    )


def _box_of(cloud: Columns) -> Box:
    """In its own frame, from its header or else its points."""
    box = np.full((2, 2), np.nan)
    try:
        bounds = cloud.source.bounds if cloud.source else None
        # Some sensors store a miss as a point at zero, which a header's bounds would take in.
        if cloud.frame.kind == "plane" and bounds is not None and bounds[:, :2].all():
            return cloud.frame.to_metres(bounds)[:, :2]
        for records in cloud.chunks():
            x, y, _ = records["points"].T
            if (is_hit := (x != 0) | (y != 0)).any():
                x, y = x[is_hit], y[is_hit]
                box = np.array(
                    [np.fmin(box[0], [x.min(), y.min()]), np.fmax(box[1], [x.max(), y.max()])]
                )
    except (OSError, ValueError) as error:
        notice_no_buffer(error)
        box[:] = np.nan
    cloud.drop_sample()
    return box


def _overlap(boxes: Box, box: Box) -> NDArray[np.float64]:
    """The narrower side of each box's intersection with that one. A gap is negative."""
    return (np.minimum(boxes[:, 1], box[1]) - np.maximum(boxes[:, 0], box[0])).min(1)


def _is_stacked(box: Box, boxes: Box) -> bool:
    middle = box.mean(0)
    return int((_overlap(boxes, np.array([middle, middle])) >= 0).sum()) > _MOST_LAYERS


def _likeness(one: tuple[str, ...], other: tuple[str, ...]) -> tuple[int, int]:
    """How many parts two paths begin with in common, and how many they have in common in all."""
    leading = itertools.takewhile(bool, map(operator.eq, one, other))
    return sum(leading), (Counter(one) & Counter(other)).total()
