"""The table of corrections, and the handling of types that they share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from onnxscript import ir

from ..graph import BOOL, FLOAT, INT32, INT64, Value, cast, constant, op

Definition = TypeVar("Definition", bound=Callable[..., Any])

CORRECTIONS: dict[Any, Callable[..., Any]] = {}
IN_FLOAT64 = (
    "in float64"  # the key of a Python float's exact value, in the `meta` of its rounded one
)


def corrects(names: str) -> Callable[[Definition], Definition]:
    """Makes a function the definition of these ATen overloads, such as "sum sum.dim_IntList"."""

    def register(definition: Definition) -> Definition:
        for name in names.split():
            packet, _, overload = name.partition(".")
            CORRECTIONS[getattr(getattr(torch.ops.aten, packet), overload or "default")] = (
                definition
            )
        return definition

    return register


def typed(value: Any, dtype: ir.DataType) -> Value:
    """A tensor or a Python number as that type, which numbers combined with it will take too."""
    if isinstance(value, ir.Value):
        result = cast(value.meta.get(IN_FLOAT64, value), dtype)
    else:
        result = constant(value, dtype)
    result.dtype = dtype
    return result


def type_or(dtype: int | None, default: ir.DataType) -> ir.DataType:
    """The type that a `dtype` argument names, if it names one."""
    return default if dtype in (-1, None) else ir.DataType(dtype)


def promoted(*operands: Any) -> list[Value]:
    """Tensors and numbers in their common type, by torch's rule.

    A float outranks an integer, and that a boolean. Among those of one kind, a tensor with axes
    outranks one with none, and that a Python number. Then the widest wins.
    """

    def rank(operand: Any) -> tuple[int, int, int, ir.DataType]:
        if isinstance(operand, ir.Value):
            tensor: Value = operand
            dtype, standing = tensor.dtype, 1 + (len(tensor.shape) > 0)
        else:
            dtype, standing = {bool: BOOL, int: INT64, float: FLOAT}[type(operand)], 0
        return dtype.is_floating_point() + (dtype != BOOL), standing, dtype.bitwidth, dtype

    dtype = max(map(rank, operands))[-1]
    return [typed(each, dtype) for each in operands]


def ordered(values: Value) -> Value:
    """Booleans as integers, since ONNX neither compares nor selects them."""
    return typed(values, INT32) if values.dtype == BOOL else values


def is_zero(values: Value) -> Value:
    return op.Not(cast(values, BOOL))
