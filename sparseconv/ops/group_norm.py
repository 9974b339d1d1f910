"""Group normalisation: on the CPU's kernel in an eager call, and otherwise by other operators."""

from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends import cpu_groups
from ..backends.cpu_groups import GroupNorm as GroupNorm
from ..cache import Cache
from ..torch_private import has_saved_tensor_hooks
from .registry import is_eager, needs_derivative, profiled
from .rows import mean_rows, take_rows


def group_norm(features: Tensor, norm: GroupNorm, cache: Cache | None) -> Tensor:
    """Normalises [N, C] features. `cache` is that of the samples."""
    samples, batch_size, groups, weight, bias, eps = norm
    if not (
        is_eager(features, samples, weight, bias)
        and backends.uses_cpu_backend(features.device)
        and features.dtype in cpu_groups.NORM_TYPES
        and features.shape[1]
        # A checkpoint must save the same tensors in both passes, and a tracer may watch only one.
        and not has_saved_tensor_hooks()
    ):
        return _by_operators(features, norm, cache)
    if needs_derivative(features, weight, bias):
        features = cpu_groups.private_copy(features)
    tensors = samples.contiguous(), weight.contiguous(), bias.contiguous()
    return _NativeGroupNorm.apply(features, *tensors, (batch_size, groups, eps))


def _by_operators(features: Tensor, norm: GroupNorm, cache: Cache | None) -> Tensor:
    samples, batch_size, groups, weight, bias, eps = norm
    width = len(weight) // groups

    def group_means(values: Tensor) -> Tensor:  # [N, C] to [B, C]
        means = mean_rows(values, samples, batch_size, cache).unflatten(1, (groups, width))
        return means.mean(2).repeat_interleave(width, 1)

    centred = features.to(weight.dtype)
    centred = centred - take_rows(group_means(centred), samples, cache=cache)
    scale = weight * (group_means(centred.square()) + eps).rsqrt()
    return torch.addcmul(bias, centred, take_rows(scale, samples, cache=cache)).to(features.dtype)


_native_group_norm = profiled(cpu_groups.group_norm)


class _NativeGroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        samples: Tensor,
        weight: Tensor,
        bias: Tensor,
        settings: tuple[int, int, float],
    ) -> Tensor:
        batch_size, groups, eps = ctx.settings = settings
        norm = GroupNorm(samples, batch_size, groups, weight, bias, eps)
        output, statistics = _native_group_norm(features, norm)
        ctx.save_for_backward(features, samples, weight, bias, statistics)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, samples, weight, bias, statistics = ctx.saved_tensors
        batch_size, groups, eps = ctx.settings
        norm = GroupNorm(samples, batch_size, groups, weight, bias, eps)
        if is_eager(grad) and not torch.is_grad_enabled():
            grads = cpu_groups.group_norm_gradients(features, norm, statistics, grad)
        else:  # A second derivative or a transform must see each operator.
            grads = _gradients_by_operators(features, norm, grad)
        return grads[0], None, grads[1], grads[2], None


def _gradients_by_operators(features: Tensor, norm: GroupNorm, grad: Tensor) -> Any:
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view of each keeps the derivatives apart, even if one operand was made from another.
        operands = [
            each.view_as(each) if each.requires_grad else each.detach().requires_grad_()
            for each in (features, norm.weight, norm.bias)
        ]
        own = norm._replace(weight=operands[1], bias=operands[2])
        output = _by_operators(operands[0], own, None)
    return torch.autograd.grad(output, operands, grad, create_graph=keeps_graph)
