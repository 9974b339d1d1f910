"""Normalisation over the active sites."""

import torch
from torch import Tensor

from .. import checks, ops
from ..ops.registry import is_eager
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
    if training and not (running_mean is None and running_var is None):
        momentum = checks.number("momentum", momentum)
    return x.with_features(
        normalize_rows(x.features, running_mean, running_var, weight, bias, training, momentum, eps)
    )


def group_norm(
    x: SparseTensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> SparseTensor:
    """As torch's: each sample's groups of channels, each over that sample's active sites."""
    check_sparse("the input", x)
    checks.floating("features", x.features)
    weight, bias = _affine(x.features, weight, bias)
    if len(weight) % checks.integer("num_groups", num_groups):
        raise ValueError(f"num_groups={num_groups} must divide the {len(weight)} channels")
    eps = checks.number("eps", eps, 0)
    samples, width = x.coords[:, 0].long(), len(weight) // num_groups

    def group_means(values: Tensor) -> Tensor:  # [N, C] to [B, C]
        means = ops.mean_rows(values, samples, x.batch_size).unflatten(1, (num_groups, width))
        return means.mean(2).repeat_interleave(width, 1)

    centred = x.features.to(weight.dtype)
    centred = centred - ops.take_rows(group_means(centred), samples)
    scale = weight * (group_means(centred.square()) + eps).rsqrt()
    return x.with_features(torch.addcmul(bias, centred, ops.take_rows(scale, samples)).to(x.dtype))


def instance_norm(
    x: SparseTensor, *, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> SparseTensor:
    """As torch's: each sample's channels, each over that sample's active sites."""
    check_sparse("the input", x)
    return group_norm(x, x.features.shape[1], weight, bias, eps)


def normalize_rows(
    features: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
    residual: Tensor | None = None,
    relu: bool = False,
    private: bool = False,
) -> Tensor:
    """`batch_norm` on an [N, C] matrix, then perhaps a residual of its type added and a ReLU.

    Args:
        private: there is no residual, and only the library's own convolution will see the result.
    """
    checks.floating("features", features)
    _check_per_channel(features, running_mean=running_mean, running_var=running_var)
    weight, bias = _affine(features, weight, bias)
    wide = weight.dtype
    eps = checks.number("eps", eps, 0)

    if not training:
        if running_mean is None or running_var is None:
            raise ValueError("running_mean and running_var are needed unless training=True")
        statistics = running_mean.to(wide), running_var.to(wide)
        operands = [t for t in (features, weight, bias, residual, *statistics) if t is not None]
        has_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in operands)
        if is_eager(*operands) and not has_gradient:
            return ops.normalize(features, *statistics, weight, bias, eps, residual, relu)
        scale = weight * (statistics[1] + eps).rsqrt()
        output = torch.addcmul(bias - statistics[0] * scale, features, scale).to(features.dtype)
        output = output if residual is None else output + residual
        return output.relu() if relu else output

    output, mean, variance = ops.batch_norm(features, weight, bias, eps, residual, relu)
    if private and ops.Recipe.can_stand_in_for(output):
        ops.Recipe(features, weight, bias, mean, variance, eps, relu).attach(output)
    update_running(running_mean, running_var, mean, variance, row_count(features), momentum)
    return output


def row_count(features: Tensor) -> int | Tensor:
    """A tensor while a graph is traced, since that must not branch on it."""
    rows = features.shape[0]
    return rows if is_eager(features) else features.new_full((), rows, dtype=torch.int64)


def update_running(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    rows: int | Tensor,
    momentum: float | Tensor,
) -> None:
    """Moves both towards a batch's mean and biased variance, if it has more than one row."""
    if isinstance(rows, int) and rows < 2:
        return
    count = rows if isinstance(rows, int) else rows.to(variance.dtype).clamp(min=2)
    for running, current in (running_mean, mean), (running_var, variance * (count / (count - 1))):
        if running is None:
            continue
        if isinstance(rows, int) and running.dtype == current.dtype:
            running.lerp_(current, momentum)
        else:
            moved = running.to(current.dtype).lerp(current, momentum)
            running.copy_(moved if isinstance(rows, int) else moved.where(rows > 1, running))


def _affine(features: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Both in at least float32, with ones and zeros for what is not given."""
    _check_per_channel(features, weight=weight, bias=bias)
    channels, wide = features.shape[1], torch.promote_types(features.dtype, torch.float32)
    return (
        features.new_ones(channels, dtype=wide) if weight is None else weight.to(wide),
        features.new_zeros(channels, dtype=wide) if bias is None else bias.to(wide),
    )


def _check_per_channel(features: Tensor, **named: Tensor | None) -> None:
    for name, value in named.items():
        if value is not None:
            check_channels(features, checks.tensor(name, value, "C").shape[0])
            checks.same_device(name, value, "the input", features)
