"""Python's arithmetic on sizes and on items of tensors.

torch's exporter declares a Python float as float32. So each carries its float64 value with it,
which `typed` uses.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir

from ..graph import DOUBLE, FLOAT, INT64, Value, cast, flat, op
from .elementwise import floor_divide, remainder
from .registry import CORRECTIONS, IN_FLOAT64, corrects, promoted, typed


def _as_float(exact: Value) -> Value:
    rounded = cast(exact, FLOAT)
    rounded.meta[IN_FLOAT64] = exact
    return rounded


@corrects("_local_scalar_dense")
def _item(value: Value) -> Value:
    if value.dtype == DOUBLE:
        raise NotImplementedError("a graph would hold the item of a float64 tensor as float32")
    return cast(op.Gather(flat(value), 0), INT64 if value.dtype.is_integer() else value.dtype)


def _on_numbers(compute: Callable[..., Value], keeps_type: bool = True) -> Callable[..., Value]:
    def definition(*numbers: Any) -> Value:
        is_float = promoted(*numbers)[0].dtype.is_floating_point()
        operands = [typed(each, DOUBLE if is_float else INT64) for each in numbers]
        for operand in operands:
            operand.shape = ir.Shape([])
        result = compute(*operands)
        return _as_float(result) if is_float and keeps_type else result

    return definition


def _rounding(to_whole: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda number: cast(to_whole(typed(number, DOUBLE)))


_ARITHMETIC: dict[Any, Callable[..., Value]] = {
    operator.abs: op.Abs,
    operator.add: op.Add,
    operator.floordiv: floor_divide,
    operator.mod: remainder,
    operator.mul: op.Mul,
    operator.neg: op.Neg,
    operator.pow: op.Pow,
    operator.sub: op.Sub,
    torch.sym_max: op.Max,
    torch.sym_min: op.Min,
}
_COMPARISONS: dict[Any, Callable[..., Value]] = {
    operator.eq: op.Equal,
    operator.ge: op.GreaterOrEqual,
    operator.gt: op.Greater,
    operator.le: op.LessOrEqual,
    operator.lt: op.Less,
    operator.ne: lambda one, other: op.Not(op.Equal(one, other)),
}
CORRECTIONS.update({name: _on_numbers(each) for name, each in _ARITHMETIC.items()})
CORRECTIONS.update({name: _on_numbers(each, False) for name, each in _COMPARISONS.items()})
CORRECTIONS.update(
    {
        operator.truediv: lambda one, other: _as_float(typed(one, DOUBLE) / typed(other, DOUBLE)),
        torch.sym_float: lambda number: _as_float(typed(number, DOUBLE)),
        math.ceil: _rounding(op.Ceil),
        math.floor: _rounding(op.Floor),
        math.trunc: _rounding(op.Identity),
    }
)
