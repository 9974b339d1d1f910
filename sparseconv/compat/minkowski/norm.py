"""Normalisation layers."""

from typing import Any

import torch

from ... import checks, functional, nn
from .module import MinkowskiModuleBase, check_dimension
from .rows import Self, check_rows
from .tensors import SparseTensor


class MinkowskiBatchNorm(MinkowskiModuleBase):
    """Holds a `torch.nn.BatchNorm1d`, as `bn`."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn: Any = nn.BatchNorm(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Self) -> Self:
        check_rows(input)
        return input._with(self.bn(input.features))


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Normalises each sample's channels. `weight` and `bias` are [1, C].

    Args:
        dimension: 0.4's argument. If positive, the input must have as many axes.
    """

    eps = 1e-8

    def __init__(self, num_features: int, *, dimension: int = -1) -> None:
        super().__init__()
        self.num_features, self.dimension = checks.integer("num_features", num_features), dimension
        self.weight = torch.nn.Parameter(torch.ones(1, num_features))
        self.bias = torch.nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        torch.nn.init.zeros_(self.bias)

    def forward(self, input: SparseTensor) -> SparseTensor:
        check_rows(input, SparseTensor)
        if self.dimension > 0:
            check_dimension(input, self.dimension)
        weight, bias = self.weight.flatten(), self.bias.flatten()
        output = functional.instance_norm(input._core(), weight=weight, bias=bias, eps=self.eps)
        return input._with(output.features)

    def extra_repr(self) -> str:
        return str(self.num_features)


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    eps = 1e-6
