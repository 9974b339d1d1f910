"""What a sample of the training set says of the whole, and the model that suits it."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ..functional import voxelize
from ..io import fields
from .classes import MAX_CLASSES, MAX_CODE, Class, classes_found
from .clouds import RETURNS, Cloud, Columns, Records, random_part
from .folder import load
from .model import ATTRIBUTES, CHANNELS, Segmenter, ordered
from .settings import Settings

PART_POINTS = 2_000_000  # the most that training holds of one file at a time
BLOCK_VOXELS = 256  # the side of the blocks that make up such a part
_SAMPLED_FILES, _SAMPLED_POINTS = 200, 50_000_000
_POINTS_PER_VOXEL = 2.7
_SIZED_FILES = 9


class Census:
    """Opens every cloud, and reads some labelled ones: 50 million points or 200 files."""

    def __init__(
        self, clouds: Sequence[Cloud], settings: Settings, attributes: Sequence[str] | None
    ) -> None:
        if not clouds:
            raise ValueError("there is nothing to train on")
        opened = [Columns(cloud, attributes or (), True, settings.label_field) for cloud in clouds]
        self.is_las = all(each.is_las for each in opened)
        shared = [n for n in ATTRIBUTES if all(fields.find(each.fields, n) for each in opened)]
        self._candidates, self._varying = shared, np.zeros(len(shared), bool)
        self._voxel_sizes: list[tuple[float, int]] = []  # each with the points that it is from
        self.codes: Counter[int] = Counter()
        self.sizes: list[int] = []  # each sampled file's points
        self.labelled: list[int] = []  # the sampled clouds
        self.unlabelled: list[int] = []  # others that were met on the way
        for index in np.random.default_rng(0).permutation(len(clouds)).tolist():
            if sum(self.sizes) < _SAMPLED_POINTS and len(self.sizes) < _SAMPLED_FILES:
                columns = Columns(clouds[index], shared, True, settings.label_field)
                (self.labelled if self._count(columns, settings) else self.unlabelled).append(index)
        if not self.labelled:
            wanted = "of these classes; check --classes" if settings.classes else "to learn from"
            raise ValueError(f"no training point has a code {wanted}")

    @property
    def attributes(self) -> list[str]:
        """The usual inputs that every file has, and that are not the same for all points."""
        kept = [
            name for name, varies in zip(self._candidates, self._varying, strict=True) if varies
        ]
        has_returns = RETURNS[1] in kept and RETURNS[0] in self._candidates
        return [name for name in kept if name not in RETURNS] + list(RETURNS) * has_returns

    @property
    def voxel_size(self) -> float:
        sizes, counts = np.array(sorted(self._voxel_sizes)).T
        return float(f"{sizes[counts.cumsum().searchsorted(counts.sum() / 2)]:.2g}")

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
        self.codes.update(found)
        self.sizes.append(columns.rows)
        self._varying |= varying
        if not settings.voxel_size and len(self._voxel_sizes) < _SIZED_FILES:
            size = _suitable_size(first)
            if len(first) < columns.rows:  # A file's first points may be a thin cover of it all.
                size = _suitable_size(random_part(columns, len(first), size * 64, [0]))
            self._voxel_sizes.append((size, len(first)))
        return True


def learnable(codes: Iterable[int], settings: Settings, is_las: bool) -> list[int]:
    """Those that are, or would become, a class's. In a LAS file, 0 means never classified."""
    if settings.classes:
        return [code for code in codes if any(code in known.codes for known in settings.classes)]
    return [code for code in codes if is_las <= code <= MAX_CODE and code not in settings.ignore]


def new_model(clouds: Sequence[Cloud], settings: Settings) -> tuple[Segmenter, Census]:
    """A seeded model for these clouds, with the weights of `settings.init` if there is one."""
    start = None if settings.init is None else load(settings.init)
    if start is not None:
        fixed = {name: getattr(start, name) for name in ("voxel_size", "channels", "attributes")}
        for name, value in fixed.items():
            given = getattr(settings, name)
            given = ordered(given) if name == "attributes" and given is not None else given
            if given is not None and not np.array_equal(given, value):
                raise ValueError(f"{settings.init} has {name} {value}, which fine-tuning keeps")
        inherited = [
            Class(name, kept)
            for name, codes in start.classes
            if (kept := tuple(code for code in codes if code not in settings.ignore))
        ]
        settings = dataclasses.replace(settings, **fixed, classes=settings.classes or inherited)
    census = Census(clouds, settings, settings.attributes)
    codes = learnable(census.codes, settings, census.is_las)
    if settings.classes is None and not 2 <= len(codes) <= MAX_CLASSES:
        found = f"only code {codes[0]}" if len(codes) == 1 else f"{len(codes)} codes"
        raise ValueError(f"the training points have {found}; training needs labelled files")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        model = (Segmenter if start is None else type(start))(
            settings.classes or classes_found(codes, census.is_las),
            settings.voxel_size or census.voxel_size,
            settings.channels or CHANNELS,
            census.attributes if settings.attributes is None else settings.attributes,
        )
    if start is not None:
        _inherit(model, start)
    return model, census


@torch.no_grad()
def _inherit(model: Segmenter, start: Segmenter) -> None:
    """Every weight, but in the last layer only those of the classes with the same names."""
    state, last = start.state_dict(), f"head.{len(start.head) - 1}."
    known = {each.name: row for row, each in enumerate(start.classes)}
    for name, value in model.state_dict().items():
        if not name.startswith(last):
            value.copy_(state[name])
            continue
        for row, each in enumerate(model.classes):
            if each.name in known:
                value[row] = state[name][known[each.name]]


def _suitable_size(records: Records) -> float:
    """The voxel size at which an active voxel holds a few points, found by bisection."""
    points: NDArray[np.float64] = records["points"] - np.median(records["points"], 0)
    points = points[: 2**19]
    high = float(np.percentile(np.abs(points).max(1), 99)) or 1.0
    points, low = points.clip(-4 * high, 4 * high), high / 2**16
    for _ in range(12):
        middle = (low * high) ** 0.5
        voxels, _ = voxelize(points, points[:, :1], middle, reduce="first")
        is_fine = len(points) < _POINTS_PER_VOXEL * len(voxels.coords)
        low, high = (middle, high) if is_fine else (low, middle)
    return high
