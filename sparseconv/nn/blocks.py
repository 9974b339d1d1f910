"""Building blocks of residual networks."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from .. import functional
from ..checks import PerAxis
from ..fusion.builders import Builder
from ..fusion.modules import run
from ..fusion.roles import Composite, declare
from ..tensor import SparseTensor
from ..torch_private import UpgradesState, registered
from .containers import Sequential
from .convolution import SubmanifoldConv
from .module import ON_FEATURES, Device, SparseModule, member_of, placed
from .norm import BatchNorm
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
        return run(self, _as_composite(self), x)


def _as_composite(block: ResidualBlock) -> Composite:
    return Composite(_build, registered(block, *_PARTS))


def mixed_sequence(graph: Builder, layers: Sequence[Any], x: Any, sparse: Container[int]) -> Any:
    """Layers of which those at the positions in `sparse` get the sparse tensor, whatever they are.

    The others may be plain row-wise modules. Neighbours stay in one sequence, so they can fuse.
    """
    start = 0
    for position, layer in enumerate(layers):
        if position in sparse and not isinstance(layer, SparseModule):
            x = graph.layer(layer, graph.sequence(layers[start:position], x, ON_FEATURES))
            start = position + 1
    return graph.sequence(layers[start:], x, ON_FEATURES)


def _build(graph: Builder, layers: tuple[Any, ...], x: Any) -> Any:
    conv1, norm1, conv2, norm2, shortcut, relu = layers
    y = mixed_sequence(graph, [conv1, norm1, relu, conv2, norm2], x, sparse=(0, 3))
    y = graph.add(_add, y, graph.layer(shortcut, x), SparseTensor)
    return graph.layer(relu, y, ON_FEATURES)


def _add(body: SparseTensor, shortcut: SparseTensor) -> SparseTensor:
    """The sum, in the body's type: under autocast the shortcut's may be wider."""
    total = functional.add_table([body, shortcut])
    return total.with_features(total.features.to(body.dtype))


_PARTS = "conv1", "norm1", "conv2", "norm2", "shortcut", "relu"
declare([ResidualBlock], _as_composite)
