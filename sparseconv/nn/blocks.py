"""Building blocks of residual networks."""

from collections.abc import Callable

import torch

from .. import functional
from ..checks import PerAxis
from ..tensor import SparseTensor
from .containers import Sequential
from .convolution import _SubmanifoldConv
from .module import SparseModule, call
from .norm import BatchNorm
from .rowwise import ReLU

Norm = Callable[[int], torch.nn.Module]


class ResidualBlock(SparseModule):
    """Two submanifold convolutions, each with a norm, then the input added and a ReLU.

    Where the width changes, the input passes through a 1x1 convolution and a norm.

    Args:
        dimensions: 1 to 4.
        norm: makes a norm from a channel count. A plain row-wise torch module will do.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        *,
        dimensions: int = 3,
        norm: Norm = BatchNorm,
    ) -> None:
        super().__init__()
        conv = _SubmanifoldConv._in(dimensions)
        self.conv1 = conv(in_channels, out_channels, kernel_size, bias=False)
        self.norm1 = norm(out_channels)
        self.conv2 = conv(out_channels, out_channels, kernel_size, bias=False)
        self.norm2 = norm(out_channels)
        self.shortcut = Sequential()
        if in_channels != out_channels:
            self.shortcut.append(conv(in_channels, out_channels, 1, bias=False))
            self.shortcut.append(norm(out_channels))
        self.relu = ReLU(inplace=True)

    def forward(self, x: SparseTensor) -> SparseTensor:
        y = self.relu(call(self.norm1, self.conv1(x)))
        y = call(self.norm2, self.conv2(y))
        return self.relu(functional.add_table([y, self.shortcut(x)], inplace=True))
