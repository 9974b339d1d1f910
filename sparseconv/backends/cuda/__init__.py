"""The primitives on an NVIDIA GPU: CUDA C++ for coordinates, and Triton for features.

Nothing here waits for the device but `sites`, where a result's size depends on the data.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...cache import Cache, TableCache
from .. import reference
from ..reference import FixedNorm

try:
    from . import channelwise, convolution, driver, local, rows
    from .sites import distinct, hash_grid, neighbours, parents, quantize, reach, reverse
except ModuleNotFoundError as error:
    raise ImportError(
        f"sparseconv's GPU kernels need Triton and cuda-bindings, and {error.name} is missing. "
        "PyTorch's CUDA build for Linux brings both: install that, or run "
        f"`pip install triton 'cuda-bindings=={(torch.version.cuda or '13').split('.')[0]}.*'`"
    ) from error

__all__ = ["distinct", "hash_grid", "neighbours", "parents", "quantize", "reach", "reverse"]


def _unless_double(primitive: Callable[..., Any]) -> Callable[..., Any]:
    """The kernels sum in float32, so float64 takes the reference."""
    exact = getattr(reference, primitive.__name__)

    @functools.wraps(primitive)
    def call(features: Tensor, *arguments: Any) -> Any:
        return (exact if features.dtype == torch.float64 else primitive)(features, *arguments)

    return call


def fused_multiply(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    mirrored: bool,
    residual: Tensor | None,
    slope: float | None,
    norm: FixedNorm | None = None,
    cache: TableCache | None = None,
    weight_cache: Cache | None = None,
) -> Tensor:
    if features.dtype == torch.float64:
        operands = features, weight, bias, table, mirrored, residual, slope, norm
        return reference.fused_multiply(*operands)
    if weight_cache is not None:  # A copy for each stream, as with a schedule.
        stream = driver.current_stream(weight.device)
        weight = weight_cache.get(stream, _inputs_innermost, weight)
    output = convolution.gather_multiply(features, weight, bias, table, mirrored, cache, norm)
    return reference.finished(output, residual, slope)


def weight_gradient(
    features: Tensor,
    grad: Tensor,
    table: Tensor,
    groups: int,
    layout: list[int] | None = None,
    cache: TableCache | None = None,
) -> Tensor:
    if features.dtype == torch.float64:
        return reference.weight_gradient(features, grad, table, groups, layout)
    result = convolution.weight_gradient(features, grad, table, groups, cache)
    return (
        reference.laid_out(result.new_empty, result.shape, layout).copy_(result)
        if layout
        else result
    )


def _inputs_innermost(weight: Tensor) -> Tensor:
    """The same values, laid out so that `gather_multiply` need not copy them."""
    return (
        weight.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format).permute(0, 2, 3, 1)
    )


# torch's own kernels.
join = reference.join
batch_norm = reference.batch_norm
normalize = reference.normalize
batch_norm_gradient = reference.batch_norm_gradient

gather_multiply = _unless_double(convolution.gather_multiply)
local_multiply = _unless_double(local.local_multiply)
local_gradient = _unless_double(local.local_gradient)
gather_max = _unless_double(channelwise.gather_max)
gather_won = _unless_double(channelwise.gather_won)
blend = _unless_double(channelwise.blend)
sum_rows = _unless_double(rows.sum_rows)
mean_rows = functools.partial(reference.mean_rows, add=sum_rows)
argmax_rows = _unless_double(rows.argmax_rows)
