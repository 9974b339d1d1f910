"""Tensors made from numbers, and numbers taken from tensors.

The usual forms round a Python number to float32 on its way to float64.
"""

import operator
from typing import Any

from ..graph import DOUBLE, FLOAT, INT64, Value, arange, cast, flat, op
from .elementwise import floor_divide
from .registry import CORRECTIONS, corrects, ordered, promoted, type_or, typed


@corrects("scalar_tensor")
def _scalar_tensor(value: Any, dtype: int = -1, **placement: Any) -> Value:
    return typed(value, type_or(dtype, FLOAT))


@corrects("full")
def _full(size: list[Any], value: Any, dtype: int = -1, **placement: Any) -> Value:
    return op.Expand(typed(value, type_or(dtype, promoted(value)[0].dtype)), size)


@corrects("new_full")
def _new_full(like: Value, size: list[Any], value: Any, dtype: int = -1, **placement: Any) -> Value:
    return _full(size, value, type_or(dtype, like.dtype))


@corrects("full_like fill.Scalar fill.Tensor")
def _full_like(like: Value, value: Any, dtype: int = -1, **placement: Any) -> Value:
    return _full(op.Shape(like), value, type_or(dtype, like.dtype))


@corrects("copy")
def _copy(target: Value, source: Value, non_blocking: bool = False) -> Value:
    """The usual one does not broadcast."""
    return _full_like(target, source)


@corrects("where.self")
def _where(condition: Value, one: Value, other: Value) -> Value:
    one, other = promoted(one, other)
    return cast(op.Where(condition, ordered(one), ordered(other)), one.dtype)


@corrects("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(values: Value, mask: Value, value: Any) -> Value:
    filling = ordered(typed(value, values.dtype))
    return cast(op.Where(mask, filling, ordered(values)), values.dtype)


@corrects("arange")
def _arange_from_zero(end: Any, **options: Any) -> Value:
    return _arange(0, end, **options)


@corrects("arange.start arange.start_step")
def _arange(start: Any, end: Any, step: Any = 1, dtype: int = -1, **placement: Any) -> Value:
    """ONNX Runtime's `Range` adds step after step, so the errors of floats add up."""
    natural = promoted(start, end, step)[0].dtype
    if natural.is_integer():
        return cast(op.Range(*(typed(n, INT64) for n in (start, end, step))), type_or(dtype, INT64))
    if (kind := type_or(dtype, FLOAT)).is_integer():
        raise NotImplementedError("an arange of integers needs integers for its bounds and step")
    start, end, step = (typed(each, DOUBLE) for each in (start, end, step))
    return cast(start + cast(arange(cast(op.Ceil((end - start) / step))), DOUBLE) * step, kind)


@corrects("_local_scalar_dense")
def _item(value: Value) -> Value:
    if value.dtype == DOUBLE:
        raise NotImplementedError("a graph would hold the item of a float64 tensor as float32")
    return cast(op.Gather(flat(value), 0), INT64 if value.dtype.is_integer() else value.dtype)


def _floor_divide_sizes(size: Any, other: Any) -> Value:
    """Python's `//`. The usual one rounds a negative quotient up."""
    return floor_divide(*promoted(size, other))


CORRECTIONS[operator.floordiv] = _floor_divide_sizes
