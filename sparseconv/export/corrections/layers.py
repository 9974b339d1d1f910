"""Dense layers: convolution, padding, pooling, norms and attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from onnxscript.function_libs.torch_lib.ops import core as usual
from onnxscript.function_libs.torch_lib.ops import nn as usual_nn

from ..graph import BOOL, DOUBLE, FLOAT, Value, arange, as_column, cast, constant, length, op
from .indexing import wrapped
from .reductions import moments
from .registry import corrects, typed


@corrects("conv1d conv2d conv3d")
def _convolution(
    values: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Value:
    """The usual `conv3d` cannot do without a bias."""
    return usual.aten_convolution(values, weight, bias, stride, padding, dilation, groups=groups)


def _added_to(multiply: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    """The usual ones round `alpha` and `beta` to float32. A `beta` of zero ignores even NaN."""

    def definition(
        values: Value, one: Value, other: Value, beta: float = 1, alpha: float = 1
    ) -> Value:
        product = multiply(one, other)
        product = product if alpha == 1 else product * typed(alpha, values.dtype)
        return product + values * typed(beta, values.dtype) if beta else product

    return definition


corrects("addmm addmv baddbmm")(_added_to(op.MatMul))
corrects("addbmm")(_added_to(lambda a, b: op.ReduceSum(op.MatMul(a, b), [0], keepdims=0)))
corrects("addr")(_added_to(lambda a, b: as_column(a) * b))


@corrects("pad")
def _pad(values: Value, pad: list[Any], mode: str = "constant", value: Any = None) -> Value:
    """Our opset has no circular padding."""
    if mode != "circular":
        return usual_nn.aten_pad(values, pad, mode, value)
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), start=1):
        values = wrapped(values, -axis, -before, length(values, -axis) + before + after)
    return values


def _without_padding_windows(pool: Callable[..., Any], axes: int, ceil_mode_at: int) -> Any:
    """With `ceil_mode`, torch and ONNX Runtime drop a last window that starts in the padding.

    The shape inference of our opset counts it, so a slice states the true size.
    """

    def definition(values: Value, *window: Any) -> Any:
        found = pool(values, *window)
        if len(window) <= ceil_mode_at or not window[ceil_mode_at]:
            return found
        stride, padding = constant(window[1] or window[0]), constant(window[2])
        ends = op.Div(op.Shape(values, start=-axes) + padding + stride - 1, stride)
        bounds = [0] * axes, ends, list(range(-axes, 0))
        if isinstance(found, tuple):
            return tuple(op.Slice(each, *bounds) for each in found)
        return op.Slice(found, *bounds)

    return definition


def _max_pool(pool: Callable[..., Any]) -> Callable[..., Any]:
    """ONNX Runtime's skips NaN, and gives the lowest finite number for a window of -inf."""

    def definition(values: Value, *window: Any) -> Any:
        kind, lowest = values.dtype, typed(-math.inf, values.dtype)
        marks = typed(cast(values > lowest, FLOAT) + cast(op.IsNaN(values), FLOAT) * 2.0, FLOAT)
        marks.shape = values.shape
        found, marked = pool(values, *window), pool(marks, *window)
        has_indices = isinstance(found, tuple)
        maxima, mark = (found[0], marked[0]) if has_indices else (found, marked)
        maxima = op.Where(mark > 1.0, typed(math.nan, kind), op.Where(mark < 1.0, lowest, maxima))
        return (maxima, op.Where(mark > 1.0, marked[1], found[1])) if has_indices else maxima

    return definition


def _average_pool(pool: Callable[..., Value]) -> Callable[..., Value]:
    def definition(values: Value, *window: Any) -> Value:
        if len(window) == 6 and window[5] is not None:
            raise NotImplementedError("average pooling has no form with a divisor_override")
        return pool(values, *window)

    return definition


for _axes in (1, 2, 3):
    for _name, _corrected, _ceil_mode_at in [
        (f"max_pool{_axes}d", _max_pool, 4),
        (f"max_pool{_axes}d_with_indices", _max_pool, 4),
        (f"avg_pool{_axes}d", _average_pool, 3),
    ]:
        _usual = getattr(usual_nn, f"aten_{_name}")
        corrects(_name)(_corrected(_without_padding_windows(_usual, _axes, _ceil_mode_at)))


def _standardized(values: Value, axes: list[int], eps: float, like: Value) -> Value:
    variance, mean = moments(values, axes)
    result = (cast(values, DOUBLE) - mean) / op.Sqrt(variance + constant(eps, DOUBLE))
    return op.Reshape(cast(result, like.dtype), op.Shape(like), allowzero=1)


def _affine(values: Value, weight: Value | None, bias: Value | None, rank: int) -> Value:
    shape = [-1] + [1] * (rank - 2)
    values = values if weight is None else values * op.Reshape(weight, shape)
    return values if bias is None else values + op.Reshape(bias, shape)


@corrects("group_norm")
def group_norm(
    values: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    """The usual one fails on an empty batch."""
    rank, split = len(values.shape), [groups, values.shape[1] // groups]
    shape = op.Concat(op.Shape(values, end=1), constant(split), op.Shape(values, start=2), axis=0)
    grouped = op.Reshape(values, shape, allowzero=1)
    normal = _standardized(grouped, list(range(2, rank + 1)), eps, values)
    return _affine(normal, weight, bias, rank)


@corrects("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(
    values: Value, weight: Value, bias: Value, training: bool, momentum: float, eps: float
) -> tuple[Value, Value, Value]:
    """Only a derivative needs the other two results."""
    rank = len(values.shape)
    normal = _standardized(values, [0, *range(2, rank)], eps, values)
    unused = (op.Expand(typed(0, values.dtype), [length(values, 1)]) for _ in range(2))
    return _affine(normal, weight, bias, rank), next(unused), next(unused)


@corrects("_native_batch_norm_legit_functional")
def _batch_norm_in_training(*arguments: Any) -> Value:
    """The usual one normalises by the running statistics instead."""
    raise NotImplementedError("a batch norm in training mode would update its statistics")


@corrects("scaled_dot_product_attention")
def _attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """A query that may attend to nothing gives zeros, where the usual one attends to everything."""
    if dropout_p:
        raise NotImplementedError("attention has no form with dropout; give dropout_p=0 in eval()")
    kind, rank = query.dtype, len(key.shape)
    if enable_gqa:
        heads = [head * key.shape[-3] // query.shape[-3] for head in range(query.shape[-3])]
        key, value = (op.Gather(each, heads, axis=-3) for each in (key, value))
    factor = op.Reciprocal(op.Sqrt(cast(length(query, -1), kind))) if scale is None else scale
    turned = op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores, lowest = op.MatMul(query * typed(factor, kind), turned), typed(-math.inf, kind)
    if is_causal:
        mask = typed(as_column(arange(length(query, -2))) >= arange(length(key, -2)), BOOL)
    if mask is None:
        return op.MatMul(op.Softmax(scores), value)
    bias = op.Where(mask, typed(0, kind), lowest) if mask.dtype == BOOL else mask
    is_shut = op.Equal(op.ReduceMax(bias, [-1]), lowest)
    return op.MatMul(op.Where(is_shut, typed(0, kind), op.Softmax(scores + bias)), value)
