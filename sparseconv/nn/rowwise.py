"""Layers that treat each site alone. They take a plain matrix too, as after global pooling."""

from collections.abc import Callable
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


class RowWise(OnFeatures):
    """Applies any torch module that treats each row alone to the features."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        checks.instance("module", module, Callable, "a torch.nn.Module")
        self.module = module

    def _on_rows(self, features: Tensor) -> Tensor:
        return self.module(features)


class CELU(OnFeatures, torch.nn.CELU): ...


class Dropout(OnFeatures, torch.nn.Dropout): ...


class ELU(OnFeatures, torch.nn.ELU): ...


class GELU(OnFeatures, torch.nn.GELU): ...


class Hardswish(OnFeatures, torch.nn.Hardswish): ...


class Identity(OnFeatures, torch.nn.Identity): ...


class LeakyReLU(OnFeatures, torch.nn.LeakyReLU): ...


class Mish(OnFeatures, torch.nn.Mish): ...


class PReLU(OnFeatures, torch.nn.PReLU): ...


class ReLU(OnFeatures, torch.nn.ReLU): ...


class ReLU6(OnFeatures, torch.nn.ReLU6): ...


class SELU(OnFeatures, torch.nn.SELU): ...


class Sigmoid(OnFeatures, torch.nn.Sigmoid): ...


class SiLU(OnFeatures, torch.nn.SiLU): ...


class Softplus(OnFeatures, torch.nn.Softplus): ...


class Tanh(OnFeatures, torch.nn.Tanh): ...


class Softmax(OnFeatures, torch.nn.Softmax):
    """Over each site's channels."""

    def __init__(self) -> None:
        super().__init__(dim=1)


class LogSoftmax(OnFeatures, torch.nn.LogSoftmax):
    """Over each site's channels."""

    def __init__(self) -> None:
        super().__init__(dim=1)


class Linear(OnFeatures, torch.nn.Linear):
    """`torch.nn.Linear` on each site."""

    def _on_rows(self, features: Tensor) -> Tensor:
        features = autocast(checks.tensor("the input", features, "N", "C"))
        check_channels(features, self.in_features)
        weight = parameter("weight", self.weight, features)
        return torch.nn.functional.linear(features, weight, self.bias)
