"""The convolutions. `weight` is [taps, groups, in / groups, out / groups], last axis fastest."""

import math
from typing import Any

import torch
from torch import Tensor

from ... import checks, functional
from ...checks import PerAxis
from ...functional.convolution import parameter
from ...metadata import Metadata as Sites
from ...ops.registry import autocast
from ...tensor import SparseTensor
from ...window import Shape, Window
from .metadata import Metadata, checked_dimension, size_tensor
from .resampling import Down, Resampling, Up, fine_size, unpadded
from .tensor import Layer, SparseConvNetTensor, features_of, to_native, with_features


class _Weighted(Layer):
    nIn: int
    nOut: int

    def _make_parameters(self, shape: Shape, fan_in: int, bias: bool) -> None:
        self.weight = torch.nn.Parameter(torch.empty(shape).normal_(0, math.sqrt(2 / fan_in)))
        if bias:  # Otherwise there is no such attribute, and users test for that.
            self.bias = torch.nn.Parameter(torch.zeros(self.nOut))

    @property
    def _bias(self) -> Tensor | None:
        return getattr(self, "bias", None)


class NetworkInNetwork(_Weighted):
    """A linear map of each site's channels. `weight` is [in, out]."""

    _shown = "nIn", "nOut"

    def __init__(self, nIn: int, nOut: int, bias: bool) -> None:
        super().__init__()
        self.nIn, self.nOut = checks.integer("nIn", nIn), checks.integer("nOut", nOut)
        self._make_parameters((self.nIn, self.nOut), self.nIn, bias)

    def forward(self, input: SparseConvNetTensor) -> SparseConvNetTensor:
        features = autocast(features_of(input, self.nIn))
        weight = parameter("weight", self.weight, features)
        return with_features(input, torch.nn.functional.linear(features, weight.T, self._bias))


class _Filtered(_Weighted):
    _shown: tuple[str, ...] = "nIn", "nOut", "filter_size", "groups"

    def __init__(
        self, dimension: int, nIn: int, nOut: int, filter_size: PerAxis, bias: bool, groups: int = 1
    ) -> None:
        super().__init__()
        self.dimension, self.groups = checked_dimension(dimension), checks.integer("groups", groups)
        self.nIn, self.nOut = checks.integer("nIn", nIn), checks.integer("nOut", nOut)
        if nIn % groups or nOut % groups:
            raise ValueError(f"groups={groups} must divide both nIn={nIn} and nOut={nOut}")
        self.filter_size = size_tensor("filter_size", filter_size, dimension)
        taps = math.prod(self.filter_size.tolist())
        self.filter_volume = checks.integer("the filter's volume", taps, 1, checks.MAX_TAPS)
        inputs, outputs = self.nIn // self.groups, self.nOut // self.groups
        self._make_parameters((taps, self.groups, inputs, outputs), taps * inputs, bias)

    def _torch_weight(self, transposed: bool = False) -> Tensor:
        """[out, in / groups, *filter_size], or if `transposed` [in, out / groups, *filter_size]."""
        weight = self.weight.permute((1, 2, 3, 0) if transposed else (1, 3, 2, 0))
        return weight.flatten(0, 1).unflatten(2, self.filter_size.tolist())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        weight = state_dict.get(prefix + "weight")
        if isinstance(weight, Tensor) and weight.ndim == 3:  # From before there were groups.
            state_dict[prefix + "weight"] = weight[:, None]
        super()._load_from_state_dict(state_dict, prefix, *rest)


class SubmanifoldConvolution(_Filtered):
    """Convolves on the input's sites. An even filter reaches one further back than forward."""

    def forward(self, input: SparseConvNetTensor) -> SparseConvNetTensor:
        x, ones = to_native(input, self.nIn), (1,) * self.dimension
        padding = tuple(size // 2 for size in self.filter_size.tolist())
        weight = self._torch_weight()
        y = functional.conv(x, weight, self._bias, ones, padding, ones, self.groups, target=x)
        return with_features(input, y.features)


class ValidConvolution(SubmanifoldConvolution):
    """The older name of `SubmanifoldConvolution`."""


class _Strided(_Filtered, Resampling):
    _shown = "nIn", "nOut", "filter_size", "filter_stride", "groups"

    def __init__(
        self,
        dimension: int,
        nIn: int,
        nOut: int,
        filter_size: PerAxis,
        filter_stride: PerAxis,
        bias: bool,
        groups: int = 1,
    ) -> None:
        super().__init__(dimension, nIn, nOut, filter_size, bias, groups)
        self.filter_stride = size_tensor("filter_stride", filter_stride, dimension)

    def _window(self) -> Window:
        return unpadded(self.filter_size, self.filter_stride)


class Convolution(_Strided, Down):
    """Convolves onto every site whose window holds an active input."""

    def _compute(self, x: SparseTensor, window: Window, target: Sites) -> SparseTensor:
        settings = window.stride, window.padding, window.dilation, self.groups
        return functional.conv(x, self._torch_weight(), self._bias, *settings, target=target)


class _Transposed(_Strided, Up):
    def _compute(self, x: SparseTensor, window: Window, target: Sites) -> SparseTensor:
        weight = self._torch_weight(transposed=True)
        settings = window.stride, window.padding, 0, self.groups, window.dilation
        return functional.conv_transpose(x, weight, self._bias, *settings, target=target)


class Deconvolution(_Transposed):
    """A transposed convolution, back onto the sites that a `Convolution` or pooling came from."""


class FullConvolution(_Transposed):
    """A transposed convolution onto every site that it reaches. They start new metadata."""

    def _destination(
        self, metadata: Metadata, sites: Sites, window: Window
    ) -> tuple[Metadata, Shape]:
        size = fine_size(sites.spatial_shape, window)
        return Metadata._of(sites, sites._transposed_sites(window, size)), size


TransposeConvolution = FullConvolution
