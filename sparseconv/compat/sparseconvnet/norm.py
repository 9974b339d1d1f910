"""Batch normalisation, with its activation."""

from typing import Any

import torch
from torch import Tensor

from ... import checks
from ...functional.norm import normalize_rows
from .tensor import Layer, SparseConvNetTensor, features_of, with_features

_OLD_KEYS = {"runningMean": "running_mean", "runningVar": "running_var"}


class BatchNormalization(Layer):
    """Normalises over all active sites, then applies a leaky ReLU.

    Args:
        momentum: the weight of the old running statistics, and so one minus torch's.
        leakiness: the slope below zero: 0 for a ReLU, and 1 for no activation.
    """

    _shown = "nPlanes", "eps", "momentum", "affine", "leakiness"
    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self,
        nPlanes: int,
        eps: float = 1e-4,
        momentum: float = 0.99,
        affine: bool = True,
        leakiness: float = 1,
    ) -> None:
        super().__init__()
        self.nPlanes = checks.integer("nPlanes", nPlanes)
        self.eps, self.momentum, self.affine, self.leakiness = eps, momentum, affine, leakiness
        self.register_buffer("running_mean", torch.zeros(self.nPlanes))
        self.register_buffer("running_var", torch.ones(self.nPlanes))
        if affine:
            self.weight = torch.nn.Parameter(torch.ones(self.nPlanes))
            self.bias = torch.nn.Parameter(torch.zeros(self.nPlanes))

    def forward(self, input: SparseConvNetTensor) -> SparseConvNetTensor:
        features = self._normalize(features_of(input, self.nPlanes), None, self.leakiness == 0)
        if self.leakiness not in (0, 1):
            features = torch.nn.functional.leaky_relu(features, self.leakiness, self.leakiness > 0)
        return with_features(input, features)

    def _normalize(self, features: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        weight, bias = (self.weight, self.bias) if self.affine else (None, None)
        settings = self.training, 1 - self.momentum, self.eps, residual, relu
        return normalize_rows(features, mean, variance, weight, bias, *settings)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for old, new in _OLD_KEYS.items():
            if prefix + old in state_dict and prefix + new not in state_dict:
                state_dict[prefix + new] = state_dict.pop(prefix + old)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class BatchNormReLU(BatchNormalization):
    def __init__(self, nPlanes: int, eps: float = 1e-4, momentum: float = 0.99) -> None:
        super().__init__(nPlanes, eps, momentum, leakiness=0)


class BatchNormLeakyReLU(BatchNormalization):
    def __init__(
        self, nPlanes: int, eps: float = 1e-4, momentum: float = 0.99, leakiness: float = 0.333
    ) -> None:
        super().__init__(nPlanes, eps, momentum, leakiness=leakiness)
