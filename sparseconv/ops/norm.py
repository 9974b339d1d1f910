"""Batch normalisation for any number of rows. torch's kernels refuse fewer than two."""

from typing import Any

import torch
from torch import Tensor

from .registry import differentiable, operator


def _per_channel(like: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return like.new_empty(like.shape), weight.new_empty(weight.shape), torch.empty_like(weight)


@operator(_per_channel)
def _batch_norm_gradient(
    features: Tensor, weight: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the features, the weight and the bias."""
    if len(features) < 2:
        zeros = features.new_zeros(features.shape)
        return zeros, torch.zeros_like(weight), grad.sum(0).to(weight.dtype)
    weight = weight.contiguous()  # torch's kernel ignores its strides.
    statistics = mean, (variance + eps).rsqrt()
    return torch.ops.aten.native_batch_norm_backward(
        grad.contiguous(), features.contiguous(), weight, None, None, *statistics, True, eps, _ALL
    )


_ALL = [True] * 3


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    features, weight, _, ctx.eps = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(features, weight, *output[1:])


def _backward(ctx: Any, grad: Tensor, _mean: Tensor, _variance: Tensor) -> tuple[Any, ...]:
    features, weight, mean, variance = ctx.saved_tensors
    if not torch.is_grad_enabled():
        return *_batch_norm_gradient(features, weight, grad, mean, variance, ctx.eps), None

    # A second derivative may follow, so the same again in steps that autograd can see.
    rows = torch.sym_max(features.shape[0], 1)
    wide, grad = features.to(weight.dtype), grad.to(weight.dtype)
    centred = wide - wide.sum(0) / rows
    scale = (centred.square().sum(0) / rows + ctx.eps).rsqrt()
    normal = centred * scale
    grad_weight, grad_bias = (grad * normal).sum(0), grad.sum(0)
    grad_features = (grad - (grad_bias + normal * grad_weight) / rows) * (scale * weight)
    return grad_features.to(features.dtype), grad_weight, grad_bias, None


@differentiable(_per_channel, _save, _backward)
def batch_norm(
    features: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised features, and their mean and biased variance, which carry no gradient."""
    rows = len(features)
    mean, variance = torch.zeros_like(weight), torch.zeros_like(weight)
    if rows < 2:
        return bias.to(features.dtype).repeat(rows, 1), features.sum(0).to(mean.dtype), variance
    output, _, _ = torch.native_batch_norm(
        features.contiguous(), weight, bias, mean, variance, True, 1.0, eps
    )
    return output, mean, variance * ((rows - 1) / rows)
