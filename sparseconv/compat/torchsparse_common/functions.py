"""The functions on a sparse tensor that are the same in both versions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import checks, functional
from ...backends.placement import constant
from .tensor import Voxels, check_tensor, fapply, level_of, space_of


def relu(input: Voxels, inplace: bool = True) -> Any:
    return fapply(input, torch.nn.functional.relu, inplace)


def leaky_relu(input: Voxels, negative_slope: float = 0.1, inplace: bool = True) -> Any:
    return fapply(input, torch.nn.functional.leaky_relu, negative_slope, inplace)


def silu(input: Voxels, inplace: bool = True) -> Any:
    return fapply(input, torch.nn.functional.silu, inplace)


def global_avg_pool(inputs: Voxels) -> Tensor:
    """[samples, C]: each sample's mean, or zero if it is empty."""
    return functional.global_avg_pool(level_of(inputs).by_sample(inputs.feats))


def global_max_pool(inputs: Voxels) -> Tensor:
    """[samples, C]: each sample's maximum, or zero if it is empty."""
    return functional.global_max_pool(level_of(inputs).by_sample(inputs.feats))


def spcrop(
    input: Voxels, coords_min: Sequence[int] | None = None, coords_max: Sequence[int] | None = None
) -> Any:
    """The rows from `coords_min` up to but not including `coords_max`, with no caches."""
    check_tensor(input)
    space = space_of(input)
    is_inside = torch.ones_like(space, dtype=torch.bool)
    if coords_min is not None:
        is_inside &= space >= constant(checks.each_axis("coords_min", coords_min, 3), space)
    if coords_max is not None:
        is_inside &= space < constant(checks.each_axis("coords_max", coords_max, 3), space)
    rows, kind = is_inside.all(1), type(input.with_feats(input.feats))
    return kind(input.feats[rows], input.coords[rows], input.stride)
