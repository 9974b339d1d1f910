"""Tensors made from numbers.

The usual forms round a Python number to float32 on its way to float64.
"""

import math
from typing import Any

from ..graph import DOUBLE, FLOAT, INT64, Value, arange, cast, constant, op
from .registry import corrects, ordered, promoted, type_or, typed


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


@corrects("hann_window")
def _hann_window(size: Any, dtype: int = -1, **placement: Any) -> Value:
    """That of one value is 1, where the usual one is 0."""
    count = typed(size, INT64)
    sines = op.Sin(cast(arange(count), DOUBLE) * constant(math.pi, DOUBLE) / cast(count, DOUBLE))
    return cast(sines * sines + cast(op.Equal(count, 1), DOUBLE), type_or(dtype, FLOAT))


@corrects("linspace")
def _linspace(start: Any, end: Any, steps: Any, dtype: int = -1, **placement: Any) -> Value:
    """As in torch, the second half counts back from the end, which is then exact."""
    kind, count = type_or(dtype, FLOAT), typed(steps, INT64)
    start, end = (cast(typed(each, kind), DOUBLE) for each in (start, end))
    step, index = (end - start) / cast(op.Max(count - 1, 1), DOUBLE), arange(count)
    rising, falling = (
        start + step * cast(index, DOUBLE),
        end - step * cast(count - 1 - index, DOUBLE),
    )
    return cast(op.Where(index < op.Max(op.Div(count, 2), 1), rising, falling), kind)
