"""Residual blocks."""

from typing import Any

import torch

from ....fusion.builders import Builder
from ....fusion.modules import run
from ....fusion.roles import Composite, declare
from ..convolution import MinkowskiConvolution
from ..norm import MinkowskiBatchNorm
from ..rows import operand_features, with_features
from ..rowwise import MinkowskiReLU
from ..tensors import SparseTensor

__all__ = ["BasicBlock", "Bottleneck"]


class _Block(torch.nn.Module):
    relu: Any
    downsample: torch.nn.Module | None

    def forward(self, x: SparseTensor) -> SparseTensor:
        return run(self, self._as_composite(), x)

    def _body_layers(self) -> list[Any]:
        raise NotImplementedError

    def _as_composite(self) -> Composite:
        return Composite(_build, (*self._body_layers(), self.downsample, self.relu))


def _build(graph: Builder, layers: tuple[Any, ...], x: Any) -> Any:
    *body, downsample, relu = layers
    y = graph.sequence(body, x)
    shortcut = x if downsample is None else graph.layer(downsample, x)
    return graph.layer(relu, graph.add(_add, y, shortcut, SparseTensor))


def _add(body: SparseTensor, shortcut: SparseTensor) -> SparseTensor:
    """The values of the original's `body += shortcut`, which needs both to have one key."""
    addend = operand_features(body, shortcut)
    total = body.features + (addend if addend.shape == body.shape else addend.expand(body.shape))
    return with_features(body, total.to(body.dtype))


class BasicBlock(_Block):
    """Two convolutions of size 3. `downsample` is the shortcut, where the shape changes."""

    expansion = 1

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: torch.nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        self.conv1 = MinkowskiConvolution(
            inplanes, planes, 3, stride, dilation, dimension=dimension
        )
        self.norm1 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv2 = MinkowskiConvolution(planes, planes, 3, 1, dilation, dimension=dimension)
        self.norm2 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.relu, self.downsample = MinkowskiReLU(), downsample

    def _body_layers(self) -> list[Any]:
        return [self.conv1, self.norm1, self.relu, self.conv2, self.norm2]


class Bottleneck(_Block):
    """Convolutions of sizes 1, 3 and 1, the last to four times `planes`."""

    expansion = 4

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: torch.nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        self.conv1 = MinkowskiConvolution(inplanes, planes, 1, dimension=dimension)
        self.norm1 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv2 = MinkowskiConvolution(planes, planes, 3, stride, dilation, dimension=dimension)
        self.norm2 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv3 = MinkowskiConvolution(planes, planes * self.expansion, 1, dimension=dimension)
        self.norm3 = MinkowskiBatchNorm(planes * self.expansion, momentum=bn_momentum)
        self.relu, self.downsample = MinkowskiReLU(), downsample

    def _body_layers(self) -> list[Any]:
        narrow = self.conv1, self.norm1, self.relu, self.conv2, self.norm2, self.relu
        return [*narrow, self.conv3, self.norm3]


declare([BasicBlock, Bottleneck], lambda block: block._as_composite())
