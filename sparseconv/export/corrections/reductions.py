"""Reductions, which the usual forms get wrong on NaN, on no values, or on very many.

ONNX Runtime adds floats one by one, which over two million rows is off by 1% in float32. So sums
are taken in float64.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from onnxscript import ir

from ..graph import (
    BOOL,
    DOUBLE,
    INT32,
    INT64,
    Value,
    cast,
    constant,
    flat,
    keeping_nan,
    length,
    op,
    refuse_if,
)
from .registry import corrects, is_zero, ordered, promoted, type_or, typed

Axes = Sequence[int] | int | None


def _axes(values: Value, dim: Axes) -> list[int]:
    """Those that `dim` names. If it names none, that is all of them."""
    rank = len(values.shape)
    named = [dim] if isinstance(dim, int) else dim or range(rank)
    return [axis % rank for axis in named] if rank else []


def _count(values: Value, axes: list[int]) -> Value:
    return functools.reduce(op.Mul, [length(values, axis) for axis in axes], constant(1))


def _dropped(values: Value, axes: list[int], keepdim: bool) -> Value:
    return op.Identity(values) if keepdim or not axes else op.Squeeze(values, axes)


def _total(values: Value, axes: list[int]) -> Value:
    """The sum in float64, with its axes kept."""
    return op.ReduceSum(cast(values, DOUBLE), axes or None)


def _summed_type(values: Value, dtype: int | None) -> ir.DataType:
    return type_or(dtype, values.dtype if values.dtype.is_floating_point() else INT64)


@corrects("sum")
def _sum_all(values: Value, dtype: int = -1) -> Value:
    return _sum(values, dtype=dtype)


@corrects("sum.dim_IntList")
def _sum(values: Value, dim: Axes = None, keepdim: bool = False, dtype: int = -1) -> Value:
    """ONNX Runtime's `ReduceSum` rounds integers to 53 bits, and its `CumSum` does not."""
    axes, kind = _axes(values, dim), _summed_type(values, dtype)
    values = cast(values, kind)
    if kind.is_floating_point():
        return cast(_dropped(_total(values, axes), axes, keepdim), kind)
    values = cast(values)
    for axis in axes:
        running = op.CumSum(op.Pad(values, [1, 0], None, [axis]), axis)
        values = op.Gather(running, [-1], axis=axis)
    return cast(_dropped(values, axes, keepdim), kind)


@corrects("cumsum")
def _cumulative_sum(values: Value, dim: int, dtype: int = -1) -> Value:
    kind = _summed_type(values, dtype)
    wide = cast(cast(values, kind), DOUBLE if kind.is_floating_point() else INT64)
    return cast(op.CumSum(wide, dim) if len(values.shape) else wide, kind)


@corrects("prod prod.dim_int")
def _product(values: Value, dim: Axes = None, keepdim: bool = False, dtype: int = -1) -> Value:
    """`ReduceProd` rounds integers too, so they are multiplied one slice at a time."""
    axes, kind = _axes(values, dim), _summed_type(values, dtype)
    sizes, values = [values.shape[axis] for axis in axes], cast(values, kind)
    if not (kind.is_integer() and axes and all(size != 0 for size in sizes)):
        return op.ReduceProd(values, axes or None, keepdims=keepdim)
    if not all(isinstance(size, int) for size in sizes):
        raise NotImplementedError("a product of integers over all rows would not be exact")
    for axis, size in zip(axes, sizes, strict=True):
        values = functools.reduce(op.Mul, [op.Gather(values, [i], axis=axis) for i in range(size)])
    return _dropped(values, axes, keepdim)


@corrects("mean mean.dim")
def _mean(values: Value, dim: Axes = None, keepdim: bool = False, dtype: int = -1) -> Value:
    axes = _axes(values, dim)
    mean = _total(values, axes) / cast(_count(values, axes), DOUBLE)
    return cast(_dropped(mean, axes, keepdim), type_or(dtype, values.dtype))


@corrects("mse_loss")
def _squared_error(values: Value, target: Value, reduction: int = 1) -> Value:
    squares = typed((values - target) * (values - target), values.dtype)
    squares.shape = max(values.shape, target.shape, key=len)  # Only its rank is used.
    return (op.Identity, _mean, _sum)[reduction](squares)


def moments(values: Value, axes: list[int], correction: float = 0) -> tuple[Value, Value]:
    """The variance and the mean in float64, with their axes kept."""
    count = typed(_count(values, axes), DOUBLE)
    mean = _total(values, axes) / count
    centred = cast(values, DOUBLE) - mean
    return _total(centred * centred, axes) / op.Relu(count - float(correction)), mean


def _variance(finish: Callable[[Value], Value], with_mean: bool) -> Callable[..., Any]:
    def definition(
        values: Value, dim: Axes = None, correction: float | None = None, keepdim: bool = False
    ) -> Any:
        axes = _axes(values, dim)
        variance, mean = moments(values, axes, 1 if correction is None else correction)
        both = [cast(_dropped(n, axes, keepdim), values.dtype) for n in (finish(variance), mean)]
        return both if with_mean else both[0]

    return definition


corrects("var.correction")(_variance(op.Identity, False))
corrects("std.correction")(_variance(op.Sqrt, False))
corrects("var_mean.correction")(_variance(op.Identity, True))
corrects("std_mean.correction")(_variance(op.Sqrt, True))


@corrects("linalg_vector_norm")
def _norm(
    values: Value, order: float = 2, dim: Axes = None, keepdim: bool = False, dtype: int = -1
) -> Value:
    axes, kind = _axes(values, dim), type_or(dtype, values.dtype)
    sizes = op.Abs(cast(values, kind))
    if math.isinf(order):
        norm = keeping_nan(op.ReduceMax if order > 0 else op.ReduceMin, sizes, axes or None)
    elif order == 0:
        norm = _total(cast(sizes, BOOL), axes)
    else:
        total = _total(op.Pow(sizes, constant(order, kind)), axes)
        norm = op.Sqrt(total) if order == 2 else op.Pow(total, constant(1 / order, DOUBLE))
    return cast(_dropped(norm, axes, keepdim), kind)


@corrects("logsumexp")
def logsumexp(values: Value, dim: Axes, keepdim: bool = False) -> Value:
    axes = _axes(values, dim)
    result = op.ReduceLogSumExp(cast(values, DOUBLE), axes or None)
    return cast(_dropped(result, axes, keepdim), promoted(values, 1.0)[0].dtype)


@corrects("any any.dim any.dims")
def _any(values: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return _has_any(values, cast(values, BOOL), dim, keepdim)


@corrects("all all.dim all.dims")
def _all(values: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return op.Not(_has_any(values, is_zero(values), dim, keepdim))


def _has_any(values: Value, mask: Value, dim: Axes, keepdim: bool) -> Value:
    if values.dtype == ir.DataType.UINT8:
        raise NotImplementedError("any and all need a mask of bool, and not of uint8")
    axes = [] if dim == [] else _axes(values, dim)
    found = op.ReduceMax(cast(mask, INT32), axes, noop_with_empty_axes=1) > constant(0, INT32)
    return _dropped(found, axes, keepdim)


def _unless_empty(values: Value, axes: list[int]) -> Value:
    """The values, in a graph that fails as torch does if the axes hold none."""
    if all(isinstance(values.shape[axis], int) for axis in axes):
        return ordered(values)
    is_empty = op.Equal(_count(values, axes), 0)
    shape = refuse_if(is_empty, "a maximum or a minimum is taken of no values", op.Shape(values))
    return op.Reshape(ordered(values), shape, allowzero=1)


def _extreme(reduce: Callable[..., Value]) -> Callable[..., Value]:
    def definition(values: Value, dim: Axes = None, keepdim: bool = False) -> Value:
        axes = _axes(values, dim)
        if values.dtype.is_floating_point():
            extreme = keeping_nan(reduce, _unless_empty(values, axes), axes or None)
        else:
            extreme = cast(reduce(_unless_empty(values, axes), axes or None), values.dtype)
        return _dropped(extreme, axes, keepdim)

    return definition


def _position(find: Callable[..., Value]) -> Callable[..., Value]:
    """That of the first NaN, if there is one."""

    def definition(values: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        axes = _axes(values, dim)
        searched, axis = _unless_empty(values, axes), axes[0] if len(axes) == 1 else None
        if axis is None:
            searched, axis = flat(searched), 0
        position = find(searched, axis=axis)
        if values.dtype.is_floating_point():
            is_nan = cast(op.IsNaN(searched), INT32)
            has_nan = cast(op.ReduceMax(is_nan, [axis]), BOOL)
            position = op.Where(has_nan, op.ArgMax(is_nan, axis=axis), position)
        if len(axes) != 1:
            position = op.Reshape(position, constant([1] * len(axes)))
        return _dropped(position, axes, keepdim)

    return definition


_amax = corrects("amax max")(_extreme(op.ReduceMax))
_amin = corrects("amin min")(_extreme(op.ReduceMin))
_argmax = corrects("argmax")(_position(op.ArgMax))
_argmin = corrects("argmin")(_position(op.ArgMin))


@corrects("max.dim")
def _max(values: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return _amax(values, dim, keepdim), _argmax(values, dim, keepdim)


@corrects("min.dim")
def _min(values: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return _amin(values, dim, keepdim), _argmin(values, dim, keepdim)
