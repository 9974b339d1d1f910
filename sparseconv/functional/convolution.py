"""Convolution. Values equal torch's on the densified input, read at the output sites."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import checks
from ..checks import Array, PerAxis
from ..metadata import Metadata
from ..rulebook import Rulebook
from ..tensor import SparseTensor, check_sparse, trusted_tensor
from ..window import Shape
from .product import TorchLayout, check_layout, multiply
from .windowed import (
    Target,
    conv_rules,
    conv_transpose_rules,
    offset_rules,
    submanifold_rules,
)


def submanifold_conv(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> SparseTensor:
    """Convolves on the sites of `x`, in their order. `weight` is [out, in / groups, *kernel]."""
    layout = TorchLayout(groups, transposed=False)
    return _convolve(
        x, weight, bias, layout, submanifold_rules(x, _kernel_size(x, weight, layout), dilation)
    )


def conv(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    sites: str = "reach",
    target: Target = None,
) -> SparseTensor:
    """Convolves onto new sites. `weight` is [out, in / groups, *kernel].

    Args:
        sites: "reach" for every site whose window holds an active input, or "parent" for
            `floor(coords / stride)` alone.
        target: sites to compute on instead. The result shares their metadata.
    """
    layout = TorchLayout(groups, transposed=False)
    window = _kernel_size(x, weight, layout), stride, padding, dilation
    return _convolve(x, weight, bias, layout, conv_rules(x, *window, sites, target))


def conv_transpose(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    target: Target = None,
) -> SparseTensor:
    """The adjoint of `conv`, onto every site it reaches. `weight` is [in, out / groups, *kernel].

    Args:
        output_padding: widens the output's bounds, and so matters only if `x` has bounds.
        target: sites to compute on instead. The result shares their metadata.
    """
    layout = TorchLayout(groups, transposed=True)
    window = _kernel_size(x, weight, layout), stride, padding, dilation
    return _convolve(
        x, weight, bias, layout, conv_transpose_rules(x, *window, output_padding, target)
    )


def offset_conv(
    x: SparseTensor,
    weight: Tensor,
    offsets: Array | Sequence[Sequence[int]],
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    groups: int = 1,
    target: Target = None,
) -> SparseTensor:
    """Convolves over [taps, D] `offsets`. `weight` is [out, in / groups, taps].

    Output site `o` reads `o * stride + offset`. The output sites are the target's, or else
    `floor(coords / stride)`: with a stride of one, those of `x` in their order.
    """
    layout = TorchLayout(groups, transposed=False)
    return _convolve(
        x,
        weight,
        bias,
        layout,
        offset_rules(x, _kernel_size(x, weight, layout), offsets, stride, target),
    )


def cross_offsets(radius: int, dimensions: int = 3) -> list[tuple[int, ...]]:
    """The offsets along each axis, up to `radius` either way, in ascending order."""
    axes = range(checks.integer("dimensions", dimensions, 1, checks.MAX_DIMENSIONS))
    checks.integer("radius", radius, 0, checks.MAX_TAPS // (2 * dimensions) - 1)
    steps = range(-radius, radius + 1)
    return sorted({tuple(step * (a == axis) for a in axes) for axis in axes for step in steps})


def ball_offsets(radius: float, dimensions: int = 3) -> list[tuple[int, ...]]:
    """The offsets no further than `radius` from the centre, in ascending order."""
    checks.integer("dimensions", dimensions, 1, checks.MAX_DIMENSIONS)
    most = int((checks.MAX_TAPS ** (1 / dimensions) - 1) / 2) + 1
    if not 0 <= checks.number("radius", radius) < most:
        raise ValueError(f"radius must be from 0 to less than {most}, but is {radius}")
    cube = itertools.product(range(-int(radius), int(radius) + 1), repeat=dimensions)
    return [tap for tap in cube if math.hypot(*tap) <= radius]


def _kernel_size(x: SparseTensor, weight: Tensor, layout: TorchLayout) -> Shape:
    """It checks the arguments that the output sites depend on."""
    check_sparse("the input", x)
    weight = checks.tensor("weight", weight)
    check_layout(weight, *layout)
    return weight.shape[2:]


def _convolve(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None,
    layout: Any,
    rules: tuple[Metadata, Rulebook],
) -> SparseTensor:
    return trusted_tensor(multiply(x.features, weight, bias, layout, rules[1]), rules[0])
