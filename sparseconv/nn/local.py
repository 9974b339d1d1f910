"""Local convolution layers, with Torch7's shapes and initialisation."""

import math

import torch
from torch import Tensor

from .. import checks, functional
from ..checks import PerAxis
from ..functional.local import SparseOrDense
from ..functional.windowed import Target
from ..tensor import SparseTensor
from ..window import Shape, Window, make_window, submanifold_window
from .module import Device, Windowed


class _Local(Windowed):
    bias: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        input_size: PerAxis,
        window: Window,
        bias: bool,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.in_channels = checks.integer("in_channels", in_channels)
        self.out_channels = checks.integer("out_channels", out_channels)
        self.input_size = checks.integers("input_size", input_size, self.dimensions)
        self.kernel_size, self.stride, self.padding, self.dilation = window
        self.output_size = self._output_size()
        shape = [*self.output_size, self.out_channels, self.in_channels, *self.kernel_size]
        like = torch.empty(0, device=device, dtype=dtype)
        remedy = "a filter per position needs a small input_size"
        size = math.prod(shape) * like.itemsize
        checks.fits_in_memory(f"a weight of shape {shape}", size, remedy, like.device)
        self.weight = torch.nn.Parameter(like.new_empty(shape))
        biases = like.new_empty(self.out_channels, *self.output_size)
        self.register_parameter("bias", torch.nn.Parameter(biases) if bias else None)
        self.reset_parameters()

    def reset_parameters(self, std: float | None = None) -> None:
        """Uniform within 1 / sqrt(fan-in) or, given `std`, with that standard deviation."""
        fan_in = self.in_channels * math.prod(self.kernel_size)
        bound = 1 / math.sqrt(fan_in) if std is None else std * math.sqrt(3)
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, input_size={self.input_size}, {self._settings()}"

    def _output_size(self) -> Shape:
        return self._window().output_shape(self.input_size)

    def _output_shape(self, input_shape: Shape) -> Shape:
        if input_shape != self.input_size:
            raise ValueError(f"this layer's input_size is {self.input_size}, not {input_shape}")
        return self.output_size


class _LocalConv(_Local):
    """Convolution with a filter and a bias of its own at every output position.

    It takes a `SparseTensor` within `input_size`, or a dense [B, in, *input_size] or
    [in, *input_size], and returns the same kind. `weight` is [*output_size, out, in, *kernel] and
    `bias` is [out, *output_size].
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        input_size: PerAxis,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = make_window(self.dimensions, kernel_size, stride, padding, 1)
        super().__init__(in_channels, out_channels, input_size, window, bias, device, dtype)

    def forward(self, x: SparseOrDense, target: Target = None) -> SparseOrDense:
        operands = self.weight, self.bias, self.stride, self.padding
        return functional.local_conv(x, *operands, input_size=self.input_size, target=target)


class _SubmanifoldLocalConv(_Local):
    """Local convolution that keeps the input's sites and row order."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        input_size: PerAxis,
        kernel_size: PerAxis,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        window = submanifold_window(self.dimensions, kernel_size, 1)
        super().__init__(in_channels, out_channels, input_size, window, bias, device, dtype)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return functional.submanifold_local_conv(x, self.weight, self.bias)

    def _output_size(self) -> Shape:
        return self.input_size


class LocalConv1d(_LocalConv, dimensions=1): ...


class LocalConv2d(_LocalConv, dimensions=2): ...


class LocalConv3d(_LocalConv, dimensions=3): ...


class LocalConv4d(_LocalConv, dimensions=4): ...


class SubmanifoldLocalConv1d(_SubmanifoldLocalConv, dimensions=1): ...


class SubmanifoldLocalConv2d(_SubmanifoldLocalConv, dimensions=2): ...


class SubmanifoldLocalConv3d(_SubmanifoldLocalConv, dimensions=3): ...


class SubmanifoldLocalConv4d(_SubmanifoldLocalConv, dimensions=4): ...
