"""Operators over rows that share an index. Summing them and copying to them are adjoint."""

from typing import Any

import torch
from torch import Tensor

from .. import backends
from .registry import differentiable, operator


@operator(lambda features, _, count: features.new_empty(count, features.shape[1], dtype=torch.long))
def argmax_rows(features: Tensor, index: Tensor, count: int) -> Tensor:
    return backends.for_device(features.device).argmax_rows(features, index, count)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.rows = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1])


def _sum_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return take_rows(grad, ctx.saved_tensors[0]), None, None


def _take_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return sum_some_rows(grad, ctx.saved_tensors[0].long(), ctx.rows), None


@differentiable(lambda rows, _, count: rows.new_empty(count, rows.shape[1]), _save, _sum_backward)
def sum_rows(features: Tensor, index: Tensor, count: int) -> Tensor:
    return backends.for_device(features.device).sum_rows(features, index, count)


@differentiable(lambda rows, at: rows.new_empty(at.shape[0], rows.shape[1]), _save, _take_backward)
def take_rows(features: Tensor, index: Tensor) -> Tensor:
    """`features[index]`, with a derivative that needs no floating-point atomics."""
    return features.index_select(0, index)


@differentiable(lambda rows, at: rows.new_empty(at.shape[0], rows.shape[1]), _save, _take_backward)
def take_rows_or_zero(features: Tensor, index: Tensor) -> Tensor:
    """As `take_rows`, with a row of zeros for an index of -1."""
    return torch.nn.functional.pad(features, (0, 0, 1, 0)).index_select(0, index + 1)


@differentiable(
    lambda rows, _, count: rows.new_empty(count, rows.shape[1]),
    _save,
    lambda ctx, grad: (take_rows_or_zero(grad, ctx.saved_tensors[0]), None, None),
)
def sum_some_rows(features: Tensor, index: Tensor, count: int) -> Tensor:
    """As `sum_rows`, leaving out the rows whose index is -1."""
    return backends.for_device(features.device).sum_rows(features, index, count)


@differentiable(
    lambda first, second: first.new_empty(first.shape[0], first.shape[1] + second.shape[1]),
    lambda ctx, inputs, output: setattr(ctx, "width", inputs[0].shape[1]),
    lambda ctx, grad: (grad[:, : ctx.width], grad[:, ctx.width :]),
)
def join(first: Tensor, second: Tensor) -> Tensor:
    """`torch.cat` of two matrices' channels, in the backend's own memory."""
    return backends.for_device(first.device).join(first, second)
