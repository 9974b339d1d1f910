"""The networks that label points."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ... import checks, nn, ops
from ...backends import placement
from ...functional import voxelize
from ...io.fields import plain
from ...models import UNet
from ...tensor import SparseTensor
from ..data.classes import Class, check_classes, noise_codes
from ..data.clouds import RETURNS, Columns, Reading, Records
from ..data.grid import ORIGIN
from . import terrain
from .features import BLOCK, HEIGHTS, Scales, Surroundings, large_empty

if TYPE_CHECKING:
    from pyproj import CRS

CHANNELS = (24, 32, 48, 64)
ATTRIBUTES = ("intensity", *RETURNS)
_MAX_LEVELS, _HIDDEN = 16, 32
_NO_RETURNS = 0.3  # the share of crops that an aerial model learns from without them
MAX_EXTENT = checks.MAX_COORDINATE / 4


class Segmenter(torch.nn.Module):
    """A U-Net over the voxels, then a small head over each point, so a voxel's points can differ.

    Made directly, it has the features of model format version 2, and takes coordinates as they
    are. `Training` makes a subclass that works in metres.

    Args:
        channels: the U-Net's width at each level, finest first.
        attributes: the fields that it takes besides position. Each is scaled by its own file's
            range, but for `return_number` and `number_of_returns`, which go together.
    """

    format_version = 2
    _scales = Scales()

    def __init__(
        self,
        classes: Sequence[Class],
        voxel_size: float,
        channels: Sequence[int] = CHANNELS,
        attributes: Sequence[str] = ATTRIBUTES,
    ) -> None:
        super().__init__()
        check_classes(classes)
        if not isinstance(voxel_size, (int, float)) or not 0 < voxel_size < math.inf:
            raise ValueError(f"the voxel size must be a positive length, but is {voxel_size!r}")
        checks.integer("the number of levels", len(channels), 1, _MAX_LEVELS)
        self.classes, self.voxel_size, self.channels = list(classes), voxel_size, list(channels)
        self.attributes = ordered(attributes)
        self._has_returns = RETURNS[0] in self.attributes
        self.scaled = len(self.attributes) - 2 * self._has_returns  # The first features are these.
        self._build(self.scaled + 3 * self._has_returns + HEIGHTS + 1)

    def _build(self, inputs: int) -> None:
        inputs += self._scales.surfaces
        self.unet, self.detail = self._unet(inputs), torch.nn.Linear(inputs, _HIDDEN)
        hidden = nn.ReLU(inplace=True), nn.Linear(_HIDDEN, _HIDDEN), nn.ReLU(inplace=True)
        self.head = nn.Sequential(*hidden, nn.Linear(_HIDDEN, len(self.classes)))

    def _unet(self, inputs: int) -> UNet:
        first, *rest = self.channels
        return UNet(inputs, _HIDDEN, stem_channels=first, down_channels=rest)

    def forward(self, points: Tensor, features: Tensor, batch: Tensor | None = None) -> Tensor:
        """Class scores [N, classes], from what `describe` or `Crops` gives."""
        heights, voxels, index = _voxelized(points, features, batch)
        inputs, context = ops.join(features, heights), self.unet(voxels).features
        # On a CPU, torch's linear layers are slower in bfloat16 when the count of rows varies.
        with torch.autocast("cpu", enabled=False):
            return self._score(inputs, voxels.features, context, index)

    def _score(self, inputs: Tensor, means: Tensor, context: Tensor, index: Tensor) -> Tensor:
        return self.head(self.detail(inputs).add_(ops.take_rows(context, index)))

    def describe(
        self, columns: Columns, records: Records, floor: Records | None = None
    ) -> tuple[Tensor, Tensor]:
        """Some of a cloud's points, in voxels, and their features.

        Args:
            floor: the lowest points far around, for a model that looks so far.
        """
        points = in_voxels(self, columns, records)
        if (extent := float(np.ptp(points.numpy().T.copy(), axis=1).max())) >= MAX_EXTENT:
            raise ValueError(
                f"{columns.name} is {extent:.3g} voxels of {self.voxel_size:g} "
                "across, and the limit is 2^28; remove stray points, or use larger voxels"
            )
        values, near = torch.from_numpy(records["values"]), Surroundings(points, self._scales)
        parts = self._scaled(values, columns, near)
        if self._has_returns:
            number, total = values[:, -2:].T
            parts += [flag.float() for flag in (total > 1, number < total, number > 1)]
        parts += self._outlook(points, None if floor is None else in_voxels(self, columns, floor))
        columns_first = torch.stack(parts) if parts else values.T
        del parts  # A tile's memory is at its peak here.
        result = large_empty(len(points), self.detail.in_features - 1, np.float32)
        blocks = (
            result.split(BLOCK),
            columns_first.T.split(BLOCK),
            self._geometry(near),
        )
        for rows, given, geometry in zip(*blocks, strict=True):
            torch.cat([given, geometry], 1, out=rows)
        return points, result

    def brighten(self, features: Tensor, gains: Tensor) -> None:
        """Changes the scaled attributes in place, as another sensor or another scene might."""
        features[:, : self.scaled].add_(2).mul_(gains).sub_(2)

    def _scaled(self, values: Tensor, columns: Columns, near: Surroundings) -> list[Tensor]:
        typical = columns.sample["values"]
        return [self._scale(values[:, at], typical[:, at]) for at in range(self.scaled)]

    def _outlook(self, points: Tensor, floor: Tensor | None) -> list[Tensor]:
        return []

    def _scale(self, values: Tensor, typical: NDArray[np.float32]) -> Tensor:
        """From -2 at zero, or at the lowest values if they are negative, to 1 at bright ones."""
        typical = typical[:: len(typical) // 2**17 + 1]
        typical = typical[np.isfinite(typical)]
        low, high, top = np.percentile(typical, [1, 90, 100]) if len(typical) else (0, 0, 0)
        low = min(low, 0)
        ratio = (values - low) / float(high - low or top - low or 1)
        return ratio.nan_to_num(0.5).clamp(0, 2) * 3 - 2

    def _geometry(self, near: Surroundings) -> Iterator[Tensor]:
        for heights, surfaces in zip(near.heights(), near.surfaces(), strict=True):
            yield torch.cat([heights.clamp_(min=0).mul_(4).log1p_().div_(2).sub_(0.7), surfaces], 1)


class MetricSegmenter(Segmenter):
    """Model format version 3: in metres, with features that depend only on the points nearby.

    So a point has the same label however its survey was cut into files.

    Args:
        ranges: the low and high values of attributes. Any other is taken as a brightness, and
            compared with that of the points around it.
        density: the least and the most points to a square metre in the training files.
    """

    format_version = 3
    _scales = Scales(shapes=(1, 2), planes=(2, 6, 12), ignores_strays=True)

    def __init__(
        self,
        classes: Sequence[Class],
        voxel_size: float,
        channels: Sequence[int],
        attributes: Sequence[str],
        ranges: Mapping[str, Sequence[float]],
        density: Sequence[float],
    ) -> None:
        super().__init__(classes, voxel_size, channels, attributes)
        self.ranges = {name: _interval(f"{name}'s range", each) for name, each in ranges.items()}
        self.density = _interval("density", density)

    def _scaled(self, values: Tensor, columns: Columns, near: Surroundings) -> list[Tensor]:
        parts = []
        for name, column in zip(self.attributes[: self.scaled], values.T, strict=False):
            if name in self.ranges:
                low, high = self.ranges[name]
                ratio = (column - low) / (high - low or 1)
            else:
                ratio = near.relative(column).mul_(2 / 3)
            parts.append(ratio.nan_to_num_(0.5).clamp_(-0.5, 2).mul_(3).sub_(2))
        return parts


class AerialSegmenter(MetricSegmenter):
    """Model format version 4: it is told of the land far around, and can do without returns."""

    format_version = 4
    _scales = Scales(shapes=(1, 2, 4), planes=(2, 6, 12), ignores_strays=True)

    def _build(self, inputs: int) -> None:
        super()._build(inputs + terrain.FEATURES)

    def _outlook(self, points: Tensor, floor: Tensor | None) -> list[Tensor]:
        return terrain.outlook(points, floor)

    def forget_returns(self, features: Tensor, random: np.random.Generator) -> None:
        """Now and then, in place, as if a file had no return numbers or had one value in all."""
        if self._has_returns and random.random() < _NO_RETURNS:
            flags = random.integers(0, 2, 3) * (random.random() < 0.2)
            features[:, self.scaled : self.scaled + 3] = torch.from_numpy(flags)


class FirstSegmenter(Segmenter):
    """The network and the features of model format version 1."""

    format_version = 1

    def _build(self, inputs: int) -> None:
        self.unet, self.detail = self._unet(inputs), torch.nn.Linear(inputs, _HIDDEN, bias=False)
        self.head = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(_HIDDEN, len(self.classes)))

    def _score(self, inputs: Tensor, means: Tensor, context: Tensor, index: Tensor) -> Tensor:
        return self.head(ops.take_rows(context, index) + self.detail(inputs - means[index]))

    def brighten(self, features: Tensor, gains: Tensor) -> None:
        features[:, :1] *= gains

    def _scale(self, values: Tensor, typical: NDArray[np.float32]) -> Tensor:
        return (values / max(float(np.percentile(typical, 90)), 1.0)).clamp(max=2) * 2

    def _geometry(self, near: Surroundings) -> Iterator[Tensor]:
        return ((2 * heights).log1p() / 2 for heights in near.heights())


def in_voxels(model: Segmenter, columns: Columns, records: Records) -> Tensor:
    """The records' points on the model's grid: the world's, or from the cloud's own corner."""
    origin = ORIGIN if isinstance(model, MetricSegmenter) else torch.from_numpy(columns.corner)
    return (torch.from_numpy(records["points"]).contiguous() - origin).div_(model.voxel_size)


def reading_for(
    model: Segmenter,
    units: str | None = None,
    columns: Sequence[str] | None = None,
    exclude: Sequence[int] = (),
    crs: "str | int | CRS | None" = None,
) -> Reading:
    return reading_as(type(model), model.classes, units, columns, exclude, crs)


def reading_as(
    kind: type[Segmenter],
    classes: Sequence[Class] | None,
    units: str | None,
    columns: Sequence[str] | None,
    exclude: Sequence[int],
    crs: "str | int | CRS | None",
) -> Reading:
    """For a model that is yet to be made."""
    optional = RETURNS if issubclass(kind, AerialSegmenter) else ()
    is_metric = issubclass(kind, MetricSegmenter)
    return Reading(
        is_metric, units, columns, exclude, noise_codes(classes), optional=optional, crs=crs
    )


def _interval(name: str, ends: Sequence[float]) -> list[float]:
    is_pair = isinstance(ends, (list, tuple)) and len(ends) == 2
    if not (is_pair and all(type(end) in (int, float) and abs(end) < 1e39 for end in ends)):
        raise ValueError(f"{name} must be two numbers, but is {ends!r}")
    return sorted(map(float, ends))


def ordered(attributes: Sequence[str]) -> list[str]:
    """With the two fields about returns last, under their usual names."""
    if not isinstance(attributes, (list, tuple)) or not all(isinstance(a, str) for a in attributes):
        raise ValueError(f"attributes must be a list of field names, but is {attributes!r}")
    others = [name for name in attributes if plain(name) not in map(plain, RETURNS)]
    if len(set(map(plain, attributes))) < len(attributes):
        raise ValueError(f"attributes names a field twice: {list(attributes)}")
    if len(attributes) - len(others) == 1:
        raise ValueError(f"attributes must have both {' and '.join(RETURNS)}, or neither")
    return others if len(others) == len(attributes) else [*others, *RETURNS]


def _voxelized(
    points: Tensor, features: Tensor, batch: Tensor | None
) -> tuple[Tensor, SparseTensor, Tensor]:
    """Each point's height in its voxel, the means of features and heights, and each one's voxel."""
    heights = 2 * (points[:, 2:] - (points[:, 2:] + 1e-6).floor()).to(features.dtype) - 1
    voxels, index = voxelize(points, features, 1.0, batch=batch)
    means = ops.join(voxels.features, ops.mean_rows(heights, index, len(voxels.coords)))
    return heights, voxels.with_features(means), index


def scores_at(model: Segmenter, points: Tensor, features: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """Blocks of `model(points, features)[rows]`."""
    heights, voxels, index = _voxelized(points, features, None)
    context = voxels.features, model.unet(voxels).features
    for block in rows.split(BLOCK if placement.on_host(rows) else 64 * BLOCK):
        inputs = ops.join(features.index_select(0, block), heights.index_select(0, block))
        yield model._score(inputs, *context, index.index_select(0, block))
