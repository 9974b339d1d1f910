"""Layers that treat each site alone. They take a plain matrix too, as after global pooling."""

from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..functional.convolution import check_channels, parameter
from ..ops.registry import autocast
from ..tensor import SparseTensor
from .module import SparseModule


class OnFeatures(SparseModule):
    """Put before a torch module among the bases, this runs that module on the features."""

    def forward(self, x: Any) -> Any:
        if isinstance(x, SparseTensor):
            return x.with_features(self._on_rows(x.features))
        return self._on_rows(x)

    def _on_rows(self, features: Tensor) -> Tensor:
        return super().forward(features)


class ReLU(OnFeatures, torch.nn.ReLU):
    """`torch.nn.ReLU` on each site."""


class Linear(OnFeatures, torch.nn.Linear):
    """`torch.nn.Linear` on each site."""

    def _on_rows(self, features: Tensor) -> Tensor:
        features = autocast(checks.tensor("the input", features, "N", "C"))
        check_channels(features, self.in_features)
        weight = parameter("weight", self.weight, features)
        return torch.nn.functional.linear(features, weight, self.bias)
