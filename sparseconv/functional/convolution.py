"""Convolution. Values equal torch's on the densified input, read at the output sites."""

import itertools
import math
from collections.abc import Sequence

from torch import Tensor

from .. import checks, ops
from ..checks import Array, PerAxis
from ..ops.registry import autocast
from ..tensor import SparseTensor, check_sparse
from ..window import make_offsets, make_window, submanifold_window
from .windowed import Target, check_dimensions, offset_rules, regular_rules, transposed_rules


def submanifold_conv(
    x: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> SparseTensor:
    """Convolves on the sites of `x`, in their order. `weight` is [out, in / groups, *kernel]."""
    operands = _operands(x, weight, bias, groups, transposed=False)
    check_dimensions(x, weight.ndim - 2)
    window = submanifold_window(x.metadata.dimensions, weight.shape[2:], dilation)
    rulebook = x.metadata._rulebook(window, x.metadata)
    return SparseTensor._trusted(ops.gather_multiply(*operands, rulebook), x.metadata)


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
    operands = _operands(x, weight, bias, groups, transposed=False)
    check_dimensions(x, weight.ndim - 2)
    window = make_window(x.metadata.dimensions, weight.shape[2:], stride, padding, dilation)
    output, rulebook = regular_rules(x, window, sites, target)
    return SparseTensor._trusted(ops.gather_multiply(*operands, rulebook), output)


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
    operands = _operands(x, weight, bias, groups, transposed=True)
    check_dimensions(x, weight.ndim - 2)
    window = make_window(x.metadata.dimensions, weight.shape[2:], stride, padding, dilation)
    output, rulebook = transposed_rules(x, window, output_padding, target)
    return SparseTensor._trusted(ops.gather_multiply(*operands, rulebook), output)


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
    operands = _operands(x, weight, bias, groups, transposed=False)
    window = make_offsets(offsets, stride)
    check_dimensions(x, len(window.stride))
    if weight.shape[2:] != (len(window.taps),):
        raise ValueError(
            f"weight must be [out, in / groups, {len(window.taps)}], with a tap for each offset, "
            f"but has shape {list(weight.shape)}"
        )
    output, rulebook = offset_rules(x, window, target)
    return SparseTensor._trusted(ops.gather_multiply(*operands, rulebook), output)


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


def _operands(
    x: SparseTensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The features, the weight as [groups, outputs, inputs, taps], and the bias: all checked."""
    check_sparse("the input", x)
    features = autocast(x.features)
    checks.floating("features", features)
    weight = parameter("weight", weight, features)
    groups = checks.integer("groups", groups)
    if weight.ndim < 3 or weight.numel() == 0 or weight.shape[0] % groups:
        layout = "in, out / groups" if transposed else "out, in / groups"
        raise ValueError(
            f"weight must be [{layout}, *kernel] with groups={groups}, "
            f"but has shape {list(weight.shape)}"
        )

    filters = as_filters(weight, groups, transposed)
    check_channels(features, groups * filters.shape[2])
    if bias is not None:
        bias = parameter("bias", bias, features)
        if bias.shape != (groups * filters.shape[1],):
            raise ValueError(
                f"bias must have shape [{groups * filters.shape[1]}], one value per output "
                f"channel, but has shape {list(bias.shape)}"
            )
    if groups > 1 and filters.shape[1] > 1 and filters.shape[2] == 1:
        # Several outputs per input channel: depthwise still, once each has its own copy.
        features = features.repeat_interleave(filters.shape[1], 1)
        filters = filters.flatten(0, 1)[:, None]
    return features, filters, bias


def as_filters(weight: Tensor, groups: int, transposed: bool) -> Tensor:
    """A view of torch's layout as [groups, outputs, inputs, taps]."""
    filters = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
    return filters.transpose(1, 2) if transposed else filters


def parameter(name: str, value: Tensor, features: Tensor) -> Tensor:
    """A weight or bias after autocast, checked against the features that it will meet."""
    value = autocast(checks.tensor(name, value))
    checks.same_device(name, value, "the input", features)
    if value.dtype != features.dtype:
        raise TypeError(
            f"{name} is {value.dtype} but the features are {features.dtype}; "
            f"convert one, as with x.to({value.dtype})"
        )
    return value


def check_channels(features: Tensor, channels: int) -> None:
    if features.shape[1] != channels:
        raise ValueError(
            f"this layer takes {channels} channels, but the input has {features.shape[1]}"
        )
