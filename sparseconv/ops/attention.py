"""Attention within groups of rows.

The shapes of its batches depend on the data, so a compiled graph holds it as one operator, whose
derivative computes it again. The CPU has a kernel for float32. On any other rows, autograd follows
torch's own operations.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import backends, checks
from ..backends import cpu_groups
from ..backends.attention import Layout, attend, layout_of
from ..cache import Cache
from ..torch_private import is_ordinary_call, with_autograd
from .registry import autocast, differentiable, is_eager, needs_derivative, profiled
from .rows import take_rows


def attention(qkv: Tensor, groups: Tensor, heads: int, cache: Cache | None) -> Tensor:
    """[N, C], from [N, 3 * C] and each row's group, below N. `cache` is that of `groups`."""
    qkv = autocast(qkv)
    if cache is None or not is_ordinary_call(qkv, groups):
        return grouped_attention(qkv, groups, heads)
    if _has_kernel(qkv) and is_eager():
        if needs_derivative(qkv):
            return _NativeAttention.apply(cpu_groups.private_copy(qkv), groups, heads)
        return _native_attention(qkv, groups, heads)[0]
    with torch.inference_mode(False):  # The layout may later serve training.
        layout = cache.get("layout", layout_of, groups)
    return _attended(qkv, layout, heads, take_rows)


def _has_kernel(qkv: Tensor) -> bool:
    return qkv.dtype in cpu_groups.ATTENTION_TYPES and backends.uses_cpu_backend(qkv.device)


_native_attention = profiled(cpu_groups.attention)


class _NativeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, groups: Tensor, heads: int) -> Tensor:
        output, softmax = _native_attention(qkv, groups, heads)
        ctx.heads = heads
        ctx.save_for_backward(qkv, groups, output, softmax)
        return cpu_groups.private_copy(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        qkv, groups, output, softmax = ctx.saved_tensors
        if torch.is_grad_enabled() or not is_eager(grad):
            return grouped_attention_gradient(qkv, groups, ctx.heads, grad), None, None
        operands = qkv, groups, ctx.heads, output, softmax, grad
        return cpu_groups.attention_gradient(*operands), None, None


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
    if _has_kernel(qkv):
        return cpu_groups.attention(checks.tensor("qkv", qkv, "N", "3 * C"), groups, heads)[0]
    return _attended(qkv, layout_of(groups), heads, _select)


def _no_second_derivative(ctx: Any, grad: Tensor) -> NoReturn:
    raise NotImplementedError("attention has no second derivative")


@differentiable(lambda qkv, *_: qkv.new_empty(qkv.shape), lambda *_: None, _no_second_derivative)
def grouped_attention_gradient(qkv: Tensor, groups: Tensor, heads: int, grad: Tensor) -> Tensor:
    if _has_kernel(qkv):
        kept = cpu_groups.attention(checks.tensor("qkv", qkv, "N", "3 * C"), groups, heads)
        return cpu_groups.attention_gradient(qkv, groups, heads, *kept, grad)
    with with_autograd():
        leaf = qkv.detach().requires_grad_()
        output = _attended(leaf, layout_of(groups), heads, _select)
        return torch.autograd.grad(output, leaf, grad)[0].contiguous()
