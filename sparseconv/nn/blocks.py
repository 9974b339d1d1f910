"""Building blocks of residual networks."""

from collections.abc import Callable

import torch

from ..checks import PerAxis
from ..tensor import SparseTensor, aligned_features
from .containers import Sequential
from .convolution import _SubmanifoldConv
from .fused import FusedConv, absorbing
from .module import Device, SparseModule, call, is_plain, placed
from .norm import BatchNorm, norm_relu
from .rowwise import ReLU

Norm = Callable[[int], torch.nn.Module]


def check_norm(norm: Norm) -> None:
    if isinstance(norm, torch.nn.Module) or not callable(norm):
        raise TypeError(
            f"norm must make a module from a width, as nn.BatchNorm does, but is {norm!r}"
        )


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
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_norm(norm)
        conv = _SubmanifoldConv._in(dimensions)
        with placed(self, device, dtype):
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
        private = is_plain(self.conv2, *_SubmanifoldConv._members.values())
        y = self.conv2(norm_relu(self.norm1, self.relu, self.conv1(x), private=private))
        return norm_relu(self.norm2, self.relu, y, self.shortcut(x))

    def _sparseconv_fused(self) -> torch.nn.Module:
        """For `fuse`, which has already done the children."""
        if not is_plain(self, ResidualBlock):
            return self
        first = absorbing(self.conv1, self.norm1, self.relu)
        second = absorbing(self.conv2, self.norm2, self.relu)
        return _FusedBlock(first, second, self.shortcut) if first and second else self


class _FusedBlock(SparseModule):
    def __init__(self, conv1: FusedConv, conv2: FusedConv, shortcut: torch.nn.Module) -> None:
        super().__init__()
        self.conv1, self.conv2, self.shortcut = conv1, conv2, shortcut

    def forward(self, x: SparseTensor) -> SparseTensor:
        y = self.conv1(x)
        return self.conv2(y, residual=aligned_features(call(self.shortcut, x), y))
