"""The networks that label points."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import checks, nn, ops
from ..functional import voxelize
from ..io.fields import plain
from ..models import UNet
from ..tensor import SparseTensor
from .classes import Class, check_classes
from .clouds import RETURNS, Columns, Records
from .features import BLOCK, HEIGHTS, SURFACES, Surroundings

CHANNELS = (24, 32, 48, 64)
ATTRIBUTES = ("intensity", *RETURNS)
_MAX_LEVELS, _HIDDEN = 16, 32


class Segmenter(torch.nn.Module):
    """A U-Net over the voxels, then a small head over each point, so a voxel's points can differ.

    Args:
        channels: the U-Net's width at each level, finest first.
        attributes: the fields that it takes besides position. Each is scaled by its own file's
            range, but for `return_number` and `number_of_returns`, which go together.
    """

    format_version = 2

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
        inputs += SURFACES
        self.unet, self.detail = self._unet(inputs), torch.nn.Linear(inputs, _HIDDEN)
        hidden = nn.ReLU(inplace=True), nn.Linear(_HIDDEN, _HIDDEN), nn.ReLU(inplace=True)
        self.head = nn.Sequential(*hidden, nn.Linear(_HIDDEN, len(self.classes)))

    def _unet(self, inputs: int) -> UNet:
        first, *rest = self.channels
        return UNet(inputs, _HIDDEN, stem_channels=first, down_channels=rest)

    def forward(self, points: Tensor, features: Tensor, batch: Tensor | None = None) -> Tensor:
        """Class scores [N, classes], from what `describe` or `Crops` gives."""
        inputs, voxels, index = _voxelized(points, features, batch)
        return self._score(inputs, voxels.features, self.unet(voxels).features, index)

    def _score(self, inputs: Tensor, means: Tensor, context: Tensor, index: Tensor) -> Tensor:
        return self.head(self.detail(inputs).add_(ops.take_rows(context, index)))

    def describe(self, columns: Columns, records: Records) -> tuple[Tensor, Tensor]:
        """Some of a cloud's points, in voxels from its corner, and their features."""
        points = torch.from_numpy(records["points"]).contiguous()
        points = (points - torch.from_numpy(columns.corner)).div_(self.voxel_size)
        if points.max() >= checks.MAX_COORDINATE / 4:
            raise ValueError(
                f"{columns.name} is {float(points.max()):.3g} voxels of {self.voxel_size:g} "
                "across, and the limit is 2^28; remove stray points, or use larger voxels"
            )
        values, typical = torch.from_numpy(records["values"]), columns.sample["values"]
        parts = [self._scale(values[:, at], typical[:, at]) for at in range(self.scaled)]
        if self._has_returns:
            number, total = values[:, -2:].T
            parts += [flag.float() for flag in (total > 1, number < total, number > 1)]
        columns_first = torch.stack(parts) if parts else values.T
        result = values.new_empty(len(points), self.detail.in_features - 1)
        blocks = (
            result.split(BLOCK),
            columns_first.T.split(BLOCK),
            self._geometry(Surroundings(points)),
        )
        for rows, given, geometry in zip(*blocks, strict=True):
            torch.cat([given, geometry], 1, out=rows)
        return points, result

    def brighten(self, features: Tensor, gains: Tensor) -> None:
        """Changes the scaled attributes in place, as another sensor or another scene might."""
        features[:, : self.scaled].add_(2).mul_(gains).sub_(2)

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
            yield torch.cat([heights.mul_(4).log1p_().div_(2).sub_(0.7), surfaces], 1)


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
    """The features with each point's height in its voxel, their means, and each point's voxel."""
    height = points[:, 2:] - (points[:, 2:] + 1e-6).floor()
    inputs = ops.join(features, 2 * height.to(features.dtype) - 1)
    return inputs, *voxelize(points, inputs, 1.0, batch=batch)


def scores_at(model: Segmenter, points: Tensor, features: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """Blocks of `model(points, features)[rows]`."""
    inputs, voxels, index = _voxelized(points, features, None)
    context = voxels.features, model.unet(voxels).features
    for block in rows.split(BLOCK if rows.is_cpu else 64 * BLOCK):
        yield model._score(inputs.index_select(0, block), *context, index.index_select(0, block))
