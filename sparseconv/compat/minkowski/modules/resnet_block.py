"""Residual blocks."""

from typing import Any

import torch

from ....nn.module import is_plain
from ....nn.norm import norm_relu
from ..convolution import MinkowskiConvolution
from ..norm import MinkowskiBatchNorm
from ..rowwise import MinkowskiReLU
from ..tensors import SparseTensor

__all__ = ["BasicBlock", "Bottleneck"]


class _Block(torch.nn.Module):
    relu: Any
    downsample: torch.nn.Module | None

    def _shortcut(self, x: SparseTensor) -> SparseTensor:
        return x if self.downsample is None else self.downsample(x)

    def _activate(
        self, norm: Any, x: SparseTensor, residual: SparseTensor | None = None, reader: Any = None
    ) -> SparseTensor:
        """`relu(norm(x) + residual)` for `reader`: in one pass, if all are the usual layers."""
        if residual is not None:
            x._operand(residual)
        if is_plain(norm, MinkowskiBatchNorm) and is_plain(self.relu, MinkowskiReLU):
            private = reader is not None and is_plain(reader, MinkowskiConvolution)
            added = None if residual is None else residual._core()
            return x._with(norm_relu(norm.bn, self.relu.module, x._core(), added, private).features)
        return self.relu(norm(x) if residual is None else norm(x) + residual)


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
        self.relu, self.downsample = MinkowskiReLU(inplace=True), downsample

    def forward(self, x: SparseTensor) -> SparseTensor:
        y = self.conv2(self._activate(self.norm1, self.conv1(x), reader=self.conv2))
        return self._activate(self.norm2, y, self._shortcut(x))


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
        self.relu, self.downsample = MinkowskiReLU(inplace=True), downsample

    def forward(self, x: SparseTensor) -> SparseTensor:
        y = self.conv2(self._activate(self.norm1, self.conv1(x), reader=self.conv2))
        y = self.conv3(self._activate(self.norm2, y, reader=self.conv3))
        return self._activate(self.norm3, y, self._shortcut(x))
