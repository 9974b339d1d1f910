"""What a sample of the training set says of the whole."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ..io import fields
from . import grid
from .classes import MAX_CODE
from .clouds import RETURNS, Cloud, Columns, Reading, Records, random_part
from .labels import Meaning
from .model import ATTRIBUTES, MetricSegmenter, Segmenter, reading_as
from .settings import Settings

PART_POINTS = 2_000_000  # the most that training holds of one file at a time
BLOCK_VOXELS = 256  # the side of the blocks that make up such a part
_SAMPLED_FILES, _SAMPLED_POINTS = 200, 50_000_000
_POINTS_PER_VOXEL = 2.7
_SIZED_FILES, _SIZED_POINTS = 9, 2**19
_DENSITY_VOXELS = 24  # the side of the squares that points are counted in
_RAW = "none of its points has a code above 1, so it looks unlabelled; it is learnt from as it is"


class Census:
    """Opens every cloud, and reads some labelled ones: 50 million points or 200 files."""

    def __init__(
        self,
        clouds: Sequence[Cloud],
        settings: Settings,
        attributes: Sequence[str] | None,
        reading: Reading | None = None,
    ) -> None:
        if not clouds:
            raise ValueError("there is nothing to train on")
        self.reading = reading or reading_of(settings, MetricSegmenter)
        how = True, settings.label_field, self.reading
        opened = [Columns(cloud, attributes or (), *how) for cloud in clouds]
        for meaning in map(Meaning.parse, settings.any_of):
            if not any(meaning.covers(each.name) for each in opened):
                raise ValueError(
                    f"any_of is for {meaning.pattern}, and no training file is so named; "
                    "folders are no part of a name"
                )
        self.is_las = all(each.is_las for each in opened)
        self._given_size = settings.voxel_size and settings.voxel_size * _common_length(opened)
        shared = [n for n in ATTRIBUTES if all(fields.find(each.fields, n) for each in opened)]
        self._candidates = shared if attributes is None else list(attributes)
        self._varying = np.zeros(len(self._candidates), bool)
        self._extremes: list[NDArray[np.float64]] = []  # [2, candidates] for each sampled file
        self._voxel_sizes: list[tuple[float, int]] = []  # each with the points that it is from
        self._densities: list[float] = []
        self._remarks = [remark for each in opened for remark in each.remarks()]
        self.codes: Counter[int] = Counter()
        self.files: list[tuple[str, Counter[int]]] = []  # each sampled one's name and codes
        self.hidden = 0  # points of the sampled files
        self.sizes: list[int] = []  # each sampled file's points
        self.labelled: list[int] = []  # the sampled clouds
        self.unlabelled: list[int] = []  # others that were met on the way
        for index in np.random.default_rng(0).permutation(len(clouds)).tolist():
            if len(self.sizes) < _SAMPLED_FILES and sum(self.sizes) < _SAMPLED_POINTS:
                columns = Columns(clouds[index], self._candidates, *how)
                (self.labelled if self._count(columns, settings) else self.unlabelled).append(index)
        if not self.labelled:
            wanted = "of these classes; check --classes" if settings.classes else "to learn from"
            raise ValueError(f"no training point has a code {wanted}")

    @property
    def remarks(self) -> list[tuple[str, str]]:
        """Files' names, each with something that the user should know of it."""
        has_others = max(self.codes) > 1
        return [pair for pair in self._remarks if has_others or pair[1] != _RAW]

    @property
    def attributes(self) -> list[str]:
        """The usual inputs that every file has, and that are not the same for all points."""
        kept = [
            name for name, varies in zip(self._candidates, self._varying, strict=True) if varies
        ]
        has_returns = RETURNS[1] in kept and RETURNS[0] in self._candidates
        return [name for name in kept if name not in RETURNS] + list(RETURNS) * has_returns

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The low and high values of each attribute, but for returns and a true brightness."""
        lows, highs = np.min(self._extremes, 0)[0].tolist(), np.max(self._extremes, 0)[1].tolist()
        return {
            name: (low, high)
            for name, low, high in zip(self._candidates, lows, highs, strict=True)
            if not fields.find(RETURNS, name) and (fields.plain(name) != "intensity" or low < 0)
        }

    @property
    def voxel_size(self) -> float:
        """The one that the settings give, or else one that suits the files, in the model's unit."""
        if self._given_size:
            return self._given_size
        sizes, counts = np.array(sorted(self._voxel_sizes)).T
        return float(f"{sizes[counts.cumsum().searchsorted(counts.sum() / 2)]:.2g}")

    @property
    def density(self) -> list[float]:
        """The least and the most points to a unit of area, among the files."""
        return [float(f"{pick(self._densities):.3g}") for pick in (min, max)]

    def _count(self, columns: Columns, settings: Settings) -> bool:
        """False, and nothing is counted, if no point has a code that could be learnt."""
        first, found = None, Counter[int]()
        varying = np.zeros_like(self._varying)
        for records in columns.chunks():
            first = records if first is None else first
            codes, counts = np.unique(records["code"], return_counts=True)
            found.update(dict(zip(codes.tolist(), counts.tolist(), strict=True)))
            varying |= (records["values"] != records["values"][0]).any(0)
        if first is None or not learnable(found, settings, columns.is_las):
            return False
        if max(found) == 1 and fields.find(columns.fields, "classification"):
            self._remarks.append((columns.name, _RAW))
        self.codes.update(found)
        self.files.append((columns.name, found))
        self.hidden += columns.hidden
        self.sizes.append(columns.rows)
        self._varying |= varying
        self._extremes.append(_extremes(columns.sample["values"]))
        if len(self._voxel_sizes) < _SIZED_FILES:
            size = self._given_size or _suitable_size(_distinct(first))
            if len(first) < found.total():  # A file's first points may be a thin cover of it all.
                first = random_part(columns, max(len(first), _SIZED_POINTS), size * 64, [0])
                size = self._given_size or _suitable_size(_distinct(first))
            self._voxel_sizes.append((size, len(first)))
            _, cells = grid.cells_of(_distinct(first)[:, :2] / (size * _DENSITY_VOXELS))
            self._densities.append(grid.density(np.bincount(cells), size * _DENSITY_VOXELS))
        return True


def reading_of(settings: Settings, kind: type[Segmenter]) -> Reading:
    return reading_as(kind, settings.classes, settings.units, settings.columns, settings.exclude)


def learnable(codes: Iterable[int], settings: Settings, is_las: bool) -> list[int]:
    """Those that are, or would become, a class's. In a LAS file, 0 means never classified."""
    if settings.classes:
        taken = {code for known in settings.classes for code in known.codes}
        taken |= {each.code for each in map(Meaning.parse, settings.any_of) if each.names}
        return [code for code in codes if code in taken]
    return [code for code in codes if is_las <= code <= MAX_CODE and code not in settings.ignore]


def _common_length(opened: Sequence[Columns]) -> float:
    """The files' unit of length, in the model's."""
    first, *others = opened
    for other in others:
        if not np.isclose(other.frame.length, first.frame.length, 1e-4):
            raise ValueError(
                f"{first.name} and {other.name} have different units, so --voxel-size could be in "
                "either; leave it out"
            )
    return first.frame.length


def _extremes(values: NDArray[np.float32]) -> NDArray[np.float64]:
    """[2, attributes]: the values that all but a few lie between."""
    result = np.zeros((2, values.shape[1]))
    for at, column in enumerate(values[:: len(values) // 2**16 + 1].T):
        if len(finite := column[np.isfinite(column)]):
            low, high = np.percentile(finite, [0.5, 99.5])
            result[:, at] = (low, high) if low < high else (finite.min(), finite.max())
    return result


def _distinct(records: Records) -> torch.Tensor:
    """The first points, about their middle, without those that repeat another."""
    points = records["points"][: 4 * _SIZED_POINTS]
    points = points - np.median(points, 0)
    _, rows = np.unique(points @ np.sqrt([1, 2, 3]), return_index=True)
    return torch.from_numpy(points[np.sort(rows)])


def _suitable_size(points: torch.Tensor) -> float:
    """The voxel size at which an active voxel holds a few points, found by bisection."""
    high = float(np.percentile(points.abs().amax(1), 99)) or 1.0
    low = high / 2**32
    for _ in range(13):
        middle = (low * high) ** 0.5
        is_fine = len(points) < _POINTS_PER_VOXEL * grid.cells_of(points / middle)[0]
        low, high = (middle, high) if is_fine else (low, middle)
    return high
