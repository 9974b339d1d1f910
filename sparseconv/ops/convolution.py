"""The two matrix operators. Each one's derivatives are made of the two, to any order."""

import math
from typing import Any

from torch import Tensor

from .. import backends
from ..rulebook import Rulebook
from .norm import Recipe
from .registry import differentiable, is_unobserved, operator


def gather_multiply(
    features: Tensor, weight: Tensor, bias: Tensor | None, rulebook: Rulebook
) -> Tensor:
    """[N, groups * inputs] and [groups, outputs, inputs, taps] give [M, groups * outputs]."""
    return _gather_multiply(features, weight, bias, *rulebook)


def _input_gradient(grad: Tensor, weight: Tensor, rulebook: Rulebook) -> Tensor:
    return gather_multiply(grad, weight.transpose(1, 2), None, rulebook.reversed())


def _multiply_shape(features: Tensor, weight: Tensor, _: Any, table: Tensor, *__: Any) -> Tensor:
    return features.new_empty(table.shape[1], weight.shape[0] * weight.shape[1])


def _multiply_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, weight, _, table, reverse, ctx.mirrored = inputs
    # Pooling has a fixed weight, and so need not keep its input.
    recipe = Recipe.of(features) if weight.requires_grad else None
    ctx.recipe = recipe and recipe[5:]
    kept = recipe[:5] if recipe else [features if weight.requires_grad else None]
    ctx.save_for_backward(weight, table, reverse, *kept)


def _layout(weight: Tensor) -> list[int] | None:
    """The weight's own order of axes. Autograd would copy a gradient that had another."""
    if not is_unobserved((weight,)) or weight.is_contiguous() or 1 in weight.shape[1:3]:
        return None
    steps = [
        step if size > 1 else math.inf
        for step, size in zip(weight.stride(), weight.shape, strict=True)
    ]
    layout = sorted(range(4), key=lambda axis: -steps[axis])
    return None if layout[-1] == 0 else layout


def _multiply_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, table, reverse, *kept = ctx.saved_tensors
    rulebook, needs = Rulebook(table, reverse, ctx.mirrored), ctx.needs_input_grad
    grad, grad_weight = grad.contiguous(), None
    if needs[1]:
        features = Recipe(*kept, *ctx.recipe).follow() if ctx.recipe else kept[0]
        grad_weight = _weight_gradient(
            features, grad, weight.shape[0], table, reverse, _layout(weight)
        )
        del features  # Before the next matrix is allocated.
        grad_weight = grad_weight.flip(3) if ctx.mirrored else grad_weight
    grad_features = _input_gradient(grad, weight, rulebook) if needs[0] else None
    return grad_features, grad_weight, grad.sum(0) if needs[2] else None, None, None, None


@differentiable(_multiply_shape, _multiply_save, _multiply_backward)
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


@operator(_multiply_shape)
def fused_multiply(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    table: Tensor,
    mirrored: bool,
    residual: Tensor | None,
    slope: float | None,
) -> Tensor:
    """For inference, with a frozen weight: there is no derivative."""
    backend = backends.for_device(features.device)
    return backend.fused_multiply(features, weight, bias, table, mirrored, residual, slope)


def _outer_shape(
    features: Tensor, grad: Tensor, groups: int, table: Tensor, _: Any, layout: Any = None
) -> Tensor:
    outputs, inputs = grad.shape[1] // groups, features.shape[1] // groups
    shape = groups, outputs, inputs, table.shape[0]
    return backends.reference.laid_out(features.new_empty, shape, layout)


def _outer_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, grad, _, table, reverse, _ = inputs
    ctx.save_for_backward(features, grad, table, reverse)


def _outer_backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    features, grad, table, reverse = ctx.saved_tensors
    rulebook, needs = Rulebook(table, reverse), ctx.needs_input_grad
    grad_features = _input_gradient(grad, weight, rulebook) if needs[0] else None
    grad_grad = gather_multiply(features, weight, None, rulebook) if needs[1] else None
    return grad_features, grad_grad, None, None, None, None


@differentiable(_outer_shape, _outer_save, _outer_backward)
def _weight_gradient(
    features: Tensor,
    grad: Tensor,
    groups: int,
    table: Tensor,
    reverse: Tensor | None,  # for the derivative
    layout: list[int] | None = None,
) -> Tensor:
    return backends.for_device(features.device).weight_gradient(
        features, grad, table, groups, layout
    )
