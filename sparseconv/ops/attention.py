"""Attention within groups of rows.

The shapes of its batches depend on the data, so a compiled graph holds it as one operator, whose
derivative computes it again. Otherwise autograd follows torch's own operations.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import checks
from ..backends.attention import Layout, attend, layout_of
from ..cache import Cache
from ..torch_private import is_ordinary_call, with_autograd
from .registry import autocast, differentiable
from .rows import take_rows


def attention(qkv: Tensor, groups: Tensor, heads: int, cache: Cache | None) -> Tensor:
    """[N, C], from [N, 3 * C] and each row's group, below N. `cache` is that of `groups`."""
    qkv = autocast(qkv)
    if cache is None or not is_ordinary_call(qkv, groups):
        return grouped_attention(qkv, groups, heads)
    with torch.inference_mode(False):  # The layout may later serve training.
        layout = cache.get("layout", layout_of, groups)
    return _attended(qkv, layout, heads, take_rows)


def _attended(qkv: Tensor, layout: Layout, heads: int, take: Callable[..., Tensor]) -> Tensor:
    checks.same_rows("qkv", checks.tensor("qkv", qkv, "N", "3 * C"), "groups", layout.slots)
    return take(attend(take(qkv, layout.rows), layout.buckets, heads), layout.slots)


def _select(rows: Tensor, index: Tensor) -> Tensor:
    return rows.index_select(0, index)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    qkv, groups, ctx.heads = inputs
    ctx.save_for_backward(qkv, groups)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return grouped_attention_gradient(*ctx.saved_tensors, ctx.heads, grad), None, None


@differentiable(lambda qkv, *_: qkv.new_empty(qkv.shape[0], qkv.shape[1] // 3), _save, _backward)
def grouped_attention(qkv: Tensor, groups: Tensor, heads: int) -> Tensor:
    return _attended(qkv, layout_of(groups), heads, _select)


def _no_second_derivative(ctx: Any, grad: Tensor) -> NoReturn:
    raise NotImplementedError("attention has no second derivative")


@differentiable(lambda qkv, *_: qkv.new_empty(qkv.shape), lambda *_: None, _no_second_derivative)
def grouped_attention_gradient(qkv: Tensor, groups: Tensor, heads: int, grad: Tensor) -> Tensor:
    with with_autograd():
        leaf = qkv.detach().requires_grad_()
        output = _attended(leaf, layout_of(groups), heads, _select)
        return torch.autograd.grad(output, leaf, grad)[0].contiguous()
