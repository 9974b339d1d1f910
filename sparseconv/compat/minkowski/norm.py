"""Normalisation layers."""

from typing import Any

import torch

from ... import checks, functional, nn
from ...fusion.roles import Wrapper, declare
from ...nn.single_row import call_on_rows
from .module import MinkowskiModuleBase, check_dimension
from .rows import Self, check_rows, with_features
from .tensors import SparseTensor, to_native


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
        return with_features(input, call_on_rows(self.bn, input.features))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """Takes its statistics over the rows of all processes in a group."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.bn = nn.SyncBatchNorm.convert_sync_batchnorm(self.bn, process_group)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: torch.nn.Module, process_group: Any = None
    ) -> torch.nn.Module:
        """Synchronises every `MinkowskiBatchNorm` in `module`, in place, and no other norm."""
        for norm in [each for each in module.modules() if isinstance(each, MinkowskiBatchNorm)]:
            norm.bn = nn.SyncBatchNorm.convert_sync_batchnorm(norm.bn, process_group)
            if type(norm) is MinkowskiBatchNorm:  # A user's subclass keeps its own behaviour.
                norm.__class__ = cls
        return module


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
        output = functional.instance_norm(to_native(input), weight=weight, bias=bias, eps=self.eps)
        return with_features(input, output.features)

    def extra_repr(self) -> str:
        return str(self.num_features)


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    eps = 1e-6


declare(
    [MinkowskiBatchNorm, MinkowskiSyncBatchNorm],
    lambda layer: Wrapper(layer.bn),
    takes=(SparseTensor,),
)
