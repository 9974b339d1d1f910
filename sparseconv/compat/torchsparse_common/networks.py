"""The backbones and their blocks, with the original's `state_dict` keys.

Each version subclasses these to name its `Conv3d`.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from ...checks import PerAxis
from ...fusion.builders import Builder, sequential
from ...fusion.modules import run
from ...fusion.roles import Composite, declare
from .layers import BatchNorm, ReLU
from .tensor import Voxels, cat, make_ntuple


class _Layers(torch.nn.Sequential):
    def forward(self, input: Voxels) -> Any:
        return run(self, sequential(self), input)

    def __getitem__(self, index: Any) -> Any:
        """A slice cannot be of a block's own class, whose constructor takes sizes."""
        return (
            _Layers(*list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)
        )


class _Version:
    Conv3d: ClassVar[Any]

    def _normed(self, *sizes: Any, **options: Any) -> list[torch.nn.Module]:
        return [self.Conv3d(*sizes, **options), BatchNorm(sizes[1])]

    def _activated(self, *sizes: Any, **options: Any) -> list[torch.nn.Module]:
        return [*self._normed(*sizes, **options), ReLU()]


class ConvBlock(_Version, _Layers):
    """A convolution, a batch norm and a ReLU."""

    _transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        dilation: int = 1,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride
        super().__init__(*self._activated(*sizes, dilation=dilation, transposed=self._transposed))


class ConvTransposeBlock(ConvBlock):
    """A transposed convolution, a batch norm and a ReLU."""

    _transposed = True


class ResBlock(_Version, torch.nn.Module):
    """Two convolutions with norms, plus the input."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        self.main = _Layers(
            *self._activated(in_channels, out_channels, kernel_size, stride, dilation=dilation),
            *self._normed(out_channels, out_channels, kernel_size, dilation=dilation),
        )
        self.shortcut: torch.nn.Module = torch.nn.Identity()
        if in_channels != out_channels or math.prod(make_ntuple(stride, 3)) > 1:
            self.shortcut = _Layers(*self._normed(in_channels, out_channels, 1, stride))
        self.relu = ReLU()

    def forward(self, x: Voxels) -> Any:
        return run(self, Composite(_Residual(type(x)), (self.main, self.shortcut, self.relu)), x)


class _Residual(NamedTuple):
    """Builds the graph of a `ResBlock` on one version's tensors."""

    tensor: type

    def __call__(self, graph: Builder, layers: tuple[Any, ...], x: Any) -> Any:
        main, shortcut, relu = layers
        branches = graph.layer(main, x), graph.layer(shortcut, x)
        return graph.layer(relu, graph.add(operator.add, *branches, self.tensor))


class ResNet(torch.nn.ModuleList):
    """Gives the output of each stage. `blocks` has each one's count, width, kernel and stride."""

    Block: ClassVar[Any]
    Residual: ClassVar[Any]

    def __init__(
        self, blocks: Sequence[Any], *, in_channels: int = 4, width_multiplier: float = 1.0
    ) -> None:
        super().__init__()
        self.blocks, self.in_channels, self.width_multiplier = blocks, in_channels, width_multiplier
        for count, channels, kernel_size, stride in blocks:
            width = int(channels * width_multiplier)
            first = self.Block(in_channels, width, kernel_size, stride)
            self.append(
                _Layers(
                    first, *(self.Residual(width, width, kernel_size) for _ in range(count - 1))
                )
            )
            in_channels = width

    def forward(self, x: Voxels) -> list[Any]:
        return [x := stage(x) for stage in self]


class ResUNet(_Version, torch.nn.Module):
    """Gives the stem's output, and then that of each stage down and each stage up."""

    Down: ClassVar[Any]
    Up: ClassVar[Any]
    Residual: ClassVar[Any]

    def __init__(
        self,
        stem_channels: int,
        encoder_channels: Sequence[int],
        decoder_channels: Sequence[int],
        *,
        in_channels: int = 4,
        width_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.stem_channels, self.in_channels = stem_channels, in_channels
        self.encoder_channels, self.decoder_channels = encoder_channels, decoder_channels
        self.width_multiplier = width_multiplier

        def pair(inputs: int, outputs: int) -> list[torch.nn.Module]:
            return [self.Residual(inputs, outputs, 3), self.Residual(outputs, outputs, 3)]

        width, skips = int(width_multiplier * stem_channels), []
        self.stem = _Layers(
            *self._activated(in_channels, width, 3), *self._activated(width, width, 3)
        )
        self.encoders, self.decoders = torch.nn.ModuleList(), torch.nn.ModuleList()
        for channels in encoder_channels:
            wider = int(width_multiplier * channels)
            self.encoders.append(_Layers(self.Down(width, width, 2, 2), *pair(width, wider)))
            skips.append(width)
            width = wider
        for channels, skip in zip(decoder_channels, reversed(skips), strict=True):
            wider = int(width_multiplier * channels)
            parts = {
                "upsample": self.Up(width, wider, 2, 2),
                "fuse": _Layers(*pair(wider + skip, wider)),
            }
            self.decoders.append(torch.nn.ModuleDict(parts))
            width = wider

    def forward(self, x: Voxels) -> list[Any]:
        outputs = [self.stem(x)]
        for encoder in self.encoders:
            outputs.append(encoder(outputs[-1]))
        decoder: Any
        for decoder, skip in zip(self.decoders, outputs[-2::-1], strict=True):
            outputs.append(decoder["fuse"](cat([decoder["upsample"](outputs[-1]), skip])))
        return outputs


RESNET_21D = [
    (3, 16, 3, 1),
    (3, 32, 3, 2),
    (3, 64, 3, 2),
    (3, 128, 3, 2),
    (1, 128, (1, 3, 1), (1, 2, 1)),
]
RESUNET_42 = 32, [32, 64, 128, 256], [256, 128, 96, 96]

declare([_Layers], sequential)
