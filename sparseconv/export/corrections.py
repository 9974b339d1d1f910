"""Definitions for those of torch's own operators that its exporter gets wrong.

Each of these is common in models that work on coordinates.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import ir
from onnxscript.function_libs.torch_lib.ops import core as usual

from ..torch_private import UNIQUE
from .graph import FLOAT, INT64, Value, cast, constant, op


def _typed(value: Any, dtype: ir.DataType) -> Value:
    typed = cast(value, dtype) if isinstance(value, ir.Value) else constant(value, dtype)
    typed.dtype = dtype
    return typed


def _scalar_tensor(value: Any, dtype: int = FLOAT, **placement: Any) -> Value:
    """The usual one rounds a number to float32 on its way to float64."""
    return _typed(value, FLOAT if dtype == -1 else ir.DataType(dtype))


def _divide(values: Value, other: Any, rounding_mode: str | None = None) -> Value:
    """The usual one divides integers as float32, which holds only 24 bits."""
    if rounding_mode == "floor":
        return _floor_divide(values, other)
    if rounding_mode == "trunc" and values.dtype.is_integer():
        return op.Div(values, _typed(other, values.dtype))
    return usual.aten_div_mode(values, _typed(other, values.dtype), rounding_mode)


def _floor_divide(values: Value, other: Any) -> Value:
    """The usual one floors a rounded quotient, so a point on a cell's edge can change its cell."""
    other = _typed(other, values.dtype)
    if values.dtype.is_integer():
        return usual.aten_floor_divide(values, other)
    rest = _fmod(values, other)
    whole = op.Round(op.Div(values - rest, other)) - cast(_opposed(rest, other), values.dtype)
    return op.Where(op.Equal(other, 0), op.Div(values, other), whole)


def _remainder(values: Value, other: Any) -> Value:
    """The usual one has the same fault."""
    other = _typed(other, values.dtype)
    if values.dtype.is_integer():
        return op.Mod(values, other)
    rest = _fmod(values, other)
    return op.Where(_opposed(rest, other), rest + other, rest)


def _fmod(values: Value, other: Any) -> Value:
    """What division toward zero leaves. ONNX Runtime's rounds integers to 53 bits."""
    other = _typed(other, values.dtype)
    if values.dtype.is_integer():
        return op.Sub(values, op.Div(values, other) * other)
    return op.Mod(values, other, fmod=1)


def _opposed(one: Value, other: Value) -> Value:
    return op.Less(op.Sign(one) * op.Sign(other), op.CastLike(0, other))


def _scatter_reduce(
    values: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    """The usual one takes the last value for the mean."""
    if reduce != "mean":
        return usual.aten_scatter_reduce(values, dim, index, source, reduce, include_self)
    sums = usual.aten_scatter_reduce(values, dim, index, source, "sum", include_self)
    own = op.Expand(constant(int(include_self)), op.Shape(values))
    ones = op.Expand(constant(1), op.Shape(index))
    counts = op.Max(op.ScatterElements(own, index, ones, axis=dim, reduction="add"), 1)
    rounding = "floor" if values.dtype.is_integer() else None
    return _divide(_typed(sums, values.dtype), counts, rounding)


def _sum(
    values: Value, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: int = -1
) -> Value:
    """ONNX Runtime's `ReduceSum` rounds integers to 53 bits, and its `CumSum` does not."""
    rank = len(values.shape)
    if values.dtype != INT64 or dtype not in (-1, None, INT64) or rank == 0:
        return usual.aten_sum_dim_IntList(values, dim or None, keepdim, dtype)
    axes = list(dim or range(rank))
    for axis in axes:
        running = op.CumSum(op.Pad(values, [1, 0], None, [axis]), axis)
        values = op.Gather(running, [-1], axis=axis)
    return values if keepdim else op.Squeeze(values, axes)


def _product(
    values: Value, dim: int | None = None, keepdim: bool = False, dtype: int = -1
) -> Value:
    """`ReduceProd` rounds them too, so integers are multiplied one slice at a time."""
    kind = values.dtype if dtype in (-1, None) else ir.DataType(dtype)
    axes = list(range(len(values.shape))) if dim is None else [dim]
    sizes, values = [values.shape[axis] for axis in axes], cast(values, kind)
    if not (kind.is_integer() and axes and all(size != 0 for size in sizes)):
        return op.ReduceProd(values, axes or None, keepdims=keepdim)
    if not all(isinstance(size, int) for size in sizes):
        raise NotImplementedError("a product of integers over all rows would not be exact")
    for axis, size in zip(axes, sizes, strict=True):
        values = functools.reduce(op.Mul, [op.Gather(values, [i], axis=axis) for i in range(size)])
    return values if keepdim else op.Squeeze(values, axes)


def _extreme(reduce: Callable[..., Value]) -> Callable[..., Value]:
    """The usual `amax` and `amin` cannot do without `dim`."""

    def definition(values: Value, dim: Sequence[int] = (), keepdim: bool = False) -> Value:
        return reduce(values, list(dim) or None, keepdims=keepdim)

    return definition


def _widened(unique: Callable[..., Any]) -> Callable[..., Any]:
    """ONNX Runtime's `Unique` takes int64, but not int32."""

    def definition(values: Value, *arguments: Any, **options: Any) -> tuple[Value, ...]:
        wide = _typed(values, INT64) if values.dtype.is_integer() else values
        distinct, *rest = unique(wide, *arguments, **options)
        return cast(distinct, values.dtype), *rest

    return definition


_aten = torch.ops.aten
CORRECTIONS: dict[Any, Callable[..., Any]] = {
    _aten.scalar_tensor.default: _scalar_tensor,
    _aten.div.Scalar_mode: _divide,
    _aten.div.Tensor_mode: _divide,
    _aten.floor_divide.default: _floor_divide,
    _aten.remainder.Scalar: _remainder,
    _aten.remainder.Tensor: _remainder,
    _aten.fmod.Scalar: _fmod,
    _aten.fmod.Tensor: _fmod,
    _aten.amax.default: _extreme(op.ReduceMax),
    _aten.amin.default: _extreme(op.ReduceMin),
    _aten.prod.default: _product,
    _aten.prod.dim_int: _product,
    _aten.scatter_reduce.two: _scatter_reduce,
    _aten.sum.default: _sum,
    _aten.sum.dim_IntList: _sum,
    _aten.unique_dim.default: _widened(usual.aten_unique_dim),
    UNIQUE: _widened(usual.aten__unique2),
}
