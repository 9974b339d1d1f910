"""Layers that treat each site alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...backends.interface import RELU, leaky_relu
from ...backends.placement import constant
from ...fusion import graph
from ...fusion.roles import declare
from .tensor import Layer, SparseConvNetTensor, features_of, to_native, with_features


class Identity(Layer):
    def forward(self, input: Any) -> Any:
        return input


class _RowWise(Layer):
    _on_rows: Callable[..., Tensor]

    def forward(self, input: SparseConvNetTensor) -> SparseConvNetTensor:
        return with_features(input, self._on_rows(features_of(input)))


class ELU(_RowWise):
    _on_rows = staticmethod(torch.nn.functional.elu)


class ReLU(_RowWise):
    _on_rows = staticmethod(torch.relu)


class SELU(_RowWise):
    _on_rows = staticmethod(torch.selu)


class Sigmoid(_RowWise):
    _on_rows = staticmethod(torch.sigmoid)


class Tanh(_RowWise):
    _on_rows = staticmethod(torch.tanh)


class LeakyReLU(_RowWise):
    _shown = ("leak",)

    def __init__(self, leak: float = 1 / 3) -> None:
        super().__init__()
        self.leak = leak

    def _on_rows(self, features: Tensor) -> Tensor:
        return torch.nn.functional.leaky_relu(features, self.leak)


class Dropout(_RowWise):
    """Zeroes values in training. Unlike torch's, it scales by `1 - p` in evaluation instead."""

    _shown = ("p",)
    _shares_mask = False

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p must be from 0 to 1, but is {p}")
        self.p = p

    def _on_rows(self, features: Tensor) -> Tensor:
        if not self.training:
            return features * (1 - self.p)
        shape = features.shape[1:] if self._shares_mask else features.shape
        return features * features.new_empty(shape).bernoulli_(1 - self.p)


class BatchwiseDropout(Dropout):
    """Zeroes the same channels at every site of the batch."""

    _shares_mask = True


class AddCoords(Layer):
    """Appends each site's coordinates as channels, scaled to run from -1 to 1."""

    def forward(self, input: SparseConvNetTensor) -> SparseConvNetTensor:
        x = to_native(input)
        half = (constant(x.spatial_shape or (), x.coords) - 1).double() / 2
        scaled = (x.coords[:, 1:] - half) / half.clamp(min=0.5)  # An axis of one cell gives zero.
        return with_features(input, torch.cat([x.features, scaled.to(x.dtype)], 1))


declare([Identity], lambda _: graph.Identity(), takes=(SparseConvNetTensor,))
declare([ReLU], lambda _: RELU, takes=(SparseConvNetTensor,))
declare([LeakyReLU], lambda layer: leaky_relu(layer.leak), takes=(SparseConvNetTensor,))
