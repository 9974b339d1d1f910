"""Building blocks of residual networks."""

from collections.abc import Callable

import torch

from .. import functional
from ..checks import PerAxis
from ..tensor import SparseTensor
from ..torch_private import UpgradesState, registered
from .containers import Sequential
from .convolution import SubmanifoldConv
from .merging import run
from .module import ON_FEATURES, Device, SparseModule, member_of, placed
from .norm import BatchNorm
from .roles import Branches, Chain, Sum, declare
from .rowwise import ReLU

Norm = Callable[[int], torch.nn.Module]


def check_norm(norm: Norm) -> None:
    if isinstance(norm, torch.nn.Module) or not callable(norm):
        raise TypeError(
            f"norm must make a module from a width, as nn.BatchNorm does, but is {norm!r}"
        )


class ResidualBlock(UpgradesState, SparseModule):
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
        conv = member_of(SubmanifoldConv, dimensions)
        with placed(self, device, dtype):
            self.conv1 = conv(in_channels, out_channels, kernel_size, bias=False)
            self.norm1 = norm(out_channels)
            self.conv2 = conv(out_channels, out_channels, kernel_size, bias=False)
            self.norm2 = norm(out_channels)
            self.shortcut = Sequential()
            if in_channels != out_channels:
                self.shortcut.append(conv(in_channels, out_channels, 1, bias=False))
                self.shortcut.append(norm(out_channels))
        self.relu = ReLU()

    def forward(self, x: SparseTensor) -> SparseTensor:
        return run(_residual_chain(self), x)


def on_features(*layers: torch.nn.Module) -> Chain:
    """Layers of a block, any of which may be a plain row-wise module."""
    return Chain(layers, ON_FEATURES)


def _residual_chain(block: ResidualBlock) -> Chain:
    conv1, norm1, conv2, norm2, shortcut, relu = [registered(block, name) for name in _PARTS]
    body = Chain([conv1, on_features(norm1, relu), conv2, on_features(norm2)])
    return Chain([Branches([body, shortcut]), _RESIDUAL_SUM, on_features(relu)])


def _add(branches: list[SparseTensor]) -> SparseTensor:
    """The sum, in the body's type: under autocast the shortcut's may be wider."""
    total = functional.add_table(branches)
    return total.with_features(total.features.to(branches[0].dtype))


_PARTS = "conv1", "norm1", "conv2", "norm2", "shortcut", "relu"
_RESIDUAL_SUM = Sum(SparseTensor, _add)
declare([ResidualBlock], _residual_chain, takes=(SparseTensor,))
