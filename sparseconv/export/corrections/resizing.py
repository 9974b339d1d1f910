"""`interpolate`, one axis at a time, by the rules of torch's CPU kernels.

`Resize` derives the new size and the step between cells in its own way. That gives other values
unless the step is exactly the old size over the new one.
"""

from collections.abc import Callable
from typing import Any

from ..graph import (
    DOUBLE,
    FLOAT,
    INT64,
    Value,
    any_true,
    arange,
    as_column,
    cast,
    constant,
    length,
    op,
    refuse_if,
)
from .registry import corrects, typed

Sizes = list[Any] | None
Factors = list[float] | None


def _new_sizes(values: Value, sizes: Sizes, factors: Factors) -> list[Value]:
    if factors is None:
        return [typed(size, INT64) for size in sizes or []]
    olds = (cast(length(values, axis), DOUBLE) for axis in range(2, len(values.shape)))
    return [cast(old * constant(n, DOUBLE)) for old, n in zip(olds, factors, strict=True)]


def _step(old: Value, new: Value, factors: Factors, axis: int, kind: Any) -> Value:
    """The distance between two new cells, in old ones."""
    return constant(1 / factors[axis - 2], kind) if factors else cast(old, kind) / cast(new, kind)


@corrects("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def _nearest(values: Value, sizes: Sizes, factors: Factors) -> Value:
    """One of torch's two kernels ignores the factor where the size stays or doubles.

    It takes small images, and tensors of over three channels that are stored channels last.
    """
    news, channels = _new_sizes(values, sizes, factors), length(values, 1)
    for axis, new in enumerate(news, start=2):
        old = length(values, axis)
        index = cast(cast(arange(new), FLOAT) * _step(old, new, factors, axis, FLOAT))
        index = op.Min(index, old - 1)
        if factors and len(news) > 1 and factors[axis - 2] % 1:
            is_whole = op.Or(op.Equal(new, old), op.Equal(new, old * 2))
            other = op.Where(is_whole, op.Div(arange(new) * old, new), index)
            if len(news) == 2:
                index = op.Where(news[0] + news[1] <= 128, other, index)
            is_open = op.And(channels > 3, any_true(index - other))
            message = "torch's result for this scale_factor depends on memory layout; give a size"
            index = refuse_if(is_open, message, index)
        values = op.Gather(values, index, axis=axis)
    return values


def _filter(offsets: Value, is_cubic: bool, slope: float, kind: Any) -> Value:
    """The weights of cells at these offsets: a triangle, or Keys' cubic with this slope at 1."""
    x = op.Abs(offsets)
    zero, one, two, three, a = (constant(n, kind) for n in (0, 1, 2, 3, slope))
    if not is_cubic:
        return op.Max(one - x, zero)
    near = ((a + two) * x - (a + three)) * x * x + one
    return op.Where(x < one, near, op.Where(x < two, a * (x - one) * (x - two) * (x - two), zero))


def _plain_taps(
    old: Value, new: Value, step: Value, aligned: bool, is_cubic: bool, kind: Any
) -> tuple[Value, Value]:
    """The old cells that each new one mixes, and their weights. Both are [new, taps]."""
    half = constant(0 if aligned else 0.5, kind)
    centres = (cast(as_column(arange(new)), kind) + half) * step - half
    index = cast(op.Floor(centres)) + constant([-1, 0, 1, 2] if is_cubic else [0, 1])
    weights = _filter(cast(index, kind) - centres, is_cubic, -0.75, kind)
    return op.Clip(index, 0, old - 1), weights


def _antialiased_taps(
    old: Value, new: Value, step: Value, aligned: bool, is_cubic: bool, kind: Any
) -> tuple[Value, Value]:
    """The filter widens with the step, and the part of it that lies inside is normalised."""
    half, width = constant(0.5, kind), op.Max(step, constant(1, kind))
    reach = width * constant(1 + is_cubic, kind)
    centres = (cast(as_column(arange(new)), kind) + half) * step
    last = op.Min(cast(centres + reach + half), old) - 1
    index = op.Max(cast(centres - reach + half), 0) + arange(cast(op.Ceil(reach)) * 2 + 1)
    weights = _filter((cast(index, kind) - centres + half) / width, is_cubic, -0.5, kind)
    weights = weights * cast(index <= last, kind)
    return op.Min(index, last), weights / op.ReduceSum(weights, [1])


def _interpolation(taps: Callable[..., Any], is_cubic: bool) -> Callable[..., Value]:
    def definition(values: Value, sizes: Sizes, aligned: bool, factors: Factors) -> Value:
        kind, rank, news = values.dtype, len(values.shape), _new_sizes(values, sizes, factors)
        if not kind.is_floating_point():
            raise NotImplementedError("only nearest interpolation has a form for integers")
        if taps is _plain_taps and kind == FLOAT and not any(n % 1 for n in factors or []):
            return op.Resize(  # It is right here, and one node.
                values,
                sizes=[length(values, 0), length(values, 1), *news],
                mode="cubic" if is_cubic else "linear",
                coordinate_transformation_mode="align_corners" if aligned else "half_pixel",
            )
        for axis, new in enumerate(news, start=2):
            old = length(values, axis)
            if aligned:
                step = cast((old - 1) * cast(new > 1), kind) / cast(op.Max(new - 1, 1), kind)
            else:
                step = _step(old, new, factors, axis, kind)
            if not (is_cubic and taps is _plain_taps):  # The others skip an axis that stays.
                step = op.Where(op.Equal(new, old), constant(1, kind), step)
            index, weights = taps(old, new, step, aligned, is_cubic, kind)
            weights = op.Reshape(weights, [0, 0] + [1] * (rank - 1 - axis))
            products = op.Gather(values, index, axis=axis) * weights
            values = op.ReduceSum(products, [axis + 1], keepdims=0)
        return values

    return definition


for _name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d"):
    corrects(f"upsample_{_name}.vec")(_interpolation(_plain_taps, "cubic" in _name))
for _name in ("bilinear2d", "bicubic2d"):
    corrects(f"_upsample_{_name}_aa.vec")(_interpolation(_antialiased_taps, "cubic" in _name))
