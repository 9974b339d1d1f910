"""Normalisation over the active sites."""

import torch
from torch import Tensor

from .. import checks, ops
from ..tensor import SparseTensor, check_sparse
from .convolution import check_channels


def batch_norm(
    x: SparseTensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> SparseTensor:
    """As torch's, over all active sites. Fewer than two leave the running statistics alone."""
    check_sparse("the input", x)
    return x.with_features(
        normalize_rows(x.features, running_mean, running_var, weight, bias, training, momentum, eps)
    )


def normalize_rows(
    features: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """`batch_norm` on an [N, C] matrix."""
    checks.floating("features", features)
    named = {"running_mean": running_mean, "running_var": running_var, "weight": weight}
    for name, value in {**named, "bias": bias}.items():
        if value is not None:
            check_channels(features, checks.tensor(name, value, "C").shape[0])
            checks.same_device(name, value, "the input", features)
    wide = torch.promote_types(features.dtype, torch.float32)
    ones = features.new_ones(features.shape[1], dtype=wide)
    weight = ones if weight is None else weight.to(wide)
    bias = ones * 0 if bias is None else bias.to(wide)

    if not training:
        if running_mean is None or running_var is None:
            raise ValueError("running_mean and running_var are needed unless training=True")
        scale = weight * (running_var.to(wide) + eps).rsqrt()
        shift = bias - running_mean.to(wide) * scale
        return torch.addcmul(shift, features, scale).to(features.dtype)

    output, mean, variance = ops.batch_norm(features, weight, bias, eps)
    rows = ones * features.shape[0]  # A tensor, so that nothing branches on the count.
    unbiased = variance * rows / (rows - 1).clamp(min=1)
    for running, current in ((running_mean, mean), (running_var, unbiased)):
        if running is not None:
            updated = torch.lerp(running.to(wide), current, momentum)
            running.copy_(updated.where(rows > 1, running))
    return output
