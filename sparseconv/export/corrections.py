"""Definitions for those of torch's own operators that its exporter gets wrong.

Each of these is common in models that work on coordinates.
"""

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
    other = _typed(other, values.dtype)
    if rounding_mode is None or not values.dtype.is_integer():
        return usual.aten_div_mode(values, other, rounding_mode)
    return (usual.aten_floor_divide if rounding_mode == "floor" else op.Div)(values, other)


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
    _aten.scatter_reduce.two: _scatter_reduce,
    _aten.sum.default: _sum,
    _aten.sum.dim_IntList: _sum,
    _aten.unique_dim.default: _widened(usual.aten_unique_dim),
    UNIQUE: _widened(usual.aten__unique2),
}
