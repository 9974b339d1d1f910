"""The two matrix operators. Each one's derivatives are made of the two, to any order."""

from typing import Any

from torch import Tensor

from .. import backends
from ..rulebook import Rulebook
from .registry import differentiable, operator


def gather_multiply(
    features: Tensor, weight: Tensor, bias: Tensor | None, rulebook: Rulebook
) -> Tensor:
    """[N, groups * inputs] and [groups, outputs, inputs, taps] give [M, groups * outputs]."""
    return _multiply(features, weight, bias, *rulebook)


def weight_gradient(features: Tensor, grad: Tensor, groups: int, rulebook: Rulebook) -> Tensor:
    """[N, groups * inputs] and [M, groups * outputs] give [groups, outputs, inputs, taps]."""
    result = _outer(features, grad, groups, rulebook.table, rulebook.reverse)
    return result.flip(3) if rulebook.mirrored else result


def _input_gradient(grad: Tensor, weight: Tensor, rulebook: Rulebook) -> Tensor:
    return gather_multiply(grad, weight.transpose(1, 2), None, rulebook.reversed())


@operator(
    lambda features, weight, bias, table, *_: features.new_empty(
        table.shape[1], weight.shape[0] * weight.shape[1]
    )
)
def _gather_multiply(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    reverse: Tensor | None,  # for the derivative
    mirrored: bool,
) -> Tensor:
    backend = backends.for_device(features.device)
    return backend.gather_multiply(features, weight, bias, table, mirrored)


def _save_multiply(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, weight, _, table, reverse, ctx.mirrored = inputs
    ctx.save_for_backward(features, weight, table, reverse)


def _multiply_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    features, weight, table, reverse = ctx.saved_tensors
    rulebook, needs = Rulebook(table, reverse, ctx.mirrored), ctx.needs_input_grad
    grad = grad.contiguous()
    return (
        _input_gradient(grad, weight, rulebook) if needs[0] else None,
        weight_gradient(features, grad, weight.shape[0], rulebook) if needs[1] else None,
        grad.sum(0) if needs[2] else None,
        *[None] * 3,
    )


@operator(
    lambda features, grad, groups, table, _: features.new_empty(
        groups, grad.shape[1] // groups, features.shape[1] // groups, table.shape[0]
    )
)
def _weight_gradient(
    features: Tensor,
    grad: Tensor,
    groups: int,
    table: Tensor,
    reverse: Tensor | None,  # for the derivative
) -> Tensor:
    return backends.for_device(features.device).weight_gradient(features, grad, table, groups)


def _save_outer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, grad, _, table, reverse = inputs
    ctx.save_for_backward(features, grad, table, reverse)


def _outer_backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    features, grad, table, reverse = ctx.saved_tensors
    rulebook, needs = Rulebook(table, reverse), ctx.needs_input_grad
    return (
        _input_gradient(grad, weight, rulebook) if needs[0] else None,
        gather_multiply(features, weight, None, rulebook) if needs[1] else None,
        *[None] * 3,
    )


_multiply = differentiable(_gather_multiply, _save_multiply, _multiply_backward)
_outer = differentiable(_weight_gradient, _save_outer, _outer_backward)
