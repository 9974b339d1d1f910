"""Pooling over windows and over whole samples, and the ways back."""

import math

import torch
from torch import Tensor

from .. import checks, ops
from ..checks import Array, PerAxis, widened
from ..metadata import caches_of
from ..rulebook import Rulebook
from ..tensor import SparseTensor, check_sparse
from ..window import Window, make_window
from .windowed import Target, regular_rules, transposed_rules

OVERLAP_GRADS = ("sum", "mean")


def sum_pool(
    x: SparseTensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    *,
    sites: str = "reach",
    target: Target = None,
) -> SparseTensor:
    """The sum of each window. `stride` defaults to the kernel size; the rest is as in `conv`."""
    window = _window(x, kernel_size, stride, padding, dilation)
    output, rulebook = regular_rules(x, window, sites, target)
    return SparseTensor(window_sums(x.features, rulebook), output)


def avg_pool(
    x: SparseTensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    *,
    sites: str = "reach",
    count_inactive: bool = True,
    overlap_grad: str = "sum",
    target: Target = None,
) -> SparseTensor:
    """The mean of each window.

    Args:
        count_inactive: divide by the window's volume, as torch does, and not by its active sites.
        overlap_grad: "sum" for the true gradient, or "mean" to divide each input's by the number
            of computed windows that cover it, as Kaldi does.
    """
    checks.one_of("overlap_grad", overlap_grad, OVERLAP_GRADS)
    window = _window(x, kernel_size, stride, padding, 1)
    output, rulebook = regular_rules(x, window, sites, target)
    features = widened(x.features)  # A sum may overflow float16 where the mean does not.
    if overlap_grad == "mean":
        features = ops.scale_gradient(features, 1 / active_taps(rulebook.reversed(), features))
    sizes = math.prod(window.kernel_size) if count_inactive else active_taps(rulebook, features)
    return SparseTensor((window_sums(features, rulebook) / sizes).to(x.dtype), output)


def max_pool(
    x: SparseTensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    *,
    sites: str = "reach",
    target: Target = None,
) -> SparseTensor:
    """The maximum of each window's active sites, or zero. A tie goes to the lowest tap."""
    window = _window(x, kernel_size, stride, padding, dilation)
    output, rulebook = regular_rules(x, window, sites, target)
    maxima, _ = ops.gather_max(x.features, rulebook.table, rulebook.reversed().table)
    return SparseTensor(maxima, output)


def unpool(
    x: SparseTensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    *,
    target: Target = None,
) -> SparseTensor:
    """The adjoint of `sum_pool`: each site of a window gets its row, summed where they overlap."""
    window = _window(x, kernel_size, stride, padding, dilation)
    output, rulebook = transposed_rules(x, window, 0, target)
    return SparseTensor(window_sums(x.features, rulebook), output)


def global_sum_pool(x: SparseTensor) -> Tensor:
    """[batch_size, C]: each sample's sum."""
    samples = _pooled_samples(x)
    return ops.sum_rows(x.features, samples, x.batch_size, cache=caches_of(x.metadata).samples)


def global_avg_pool(x: SparseTensor) -> Tensor:
    """[batch_size, C]: each sample's mean over its active sites, or zero."""
    samples = _pooled_samples(x)
    return ops.mean_rows(x.features, samples, x.batch_size, caches_of(x.metadata).samples)


def global_max_pool(x: SparseTensor) -> Tensor:
    """[batch_size, C]: each sample's maximum over its active sites, or zero."""
    samples = _pooled_samples(x)
    return ops.max_rows(x.features, samples, x.batch_size)


def broadcast_add(x: SparseTensor, values: Array) -> SparseTensor:
    """Adds each sample's row of [batch_size, C] `values` to its sites."""
    rows = _broadcast(x, values)
    return x.with_features(x.features + rows)


def broadcast_multiply(x: SparseTensor, values: Array) -> SparseTensor:
    """Multiplies each sample's sites by its row of [batch_size, C] `values`."""
    rows = _broadcast(x, values)
    return x.with_features(x.features * rows)


def window_sums(features: Tensor, rulebook: Rulebook) -> Tensor:
    """A depthwise convolution with a weight of ones."""
    ones = features.new_ones(()).expand(features.shape[1], 1, 1, rulebook.table.shape[0])
    return ops.gather_multiply(features, ones, None, rulebook)


def _window(
    x: SparseTensor,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
) -> Window:
    check_sparse("the input", x)
    checks.floating("features", x.features)
    checks.integer("the number of channels", x.features.shape[1])
    stride = kernel_size if stride is None else stride
    return make_window(x.metadata.dimensions, kernel_size, stride, padding, dilation)


def active_taps(rulebook: Rulebook, like: Tensor) -> Tensor:
    """[output rows, 1], and at least one."""
    return (rulebook.table >= 0).sum(0, dtype=like.dtype).clamp(min=1)[:, None]


def _samples(x: SparseTensor) -> Tensor:
    check_sparse("the input", x)
    checks.floating("features", x.features)
    return x.coords[:, 0].long()


def _pooled_samples(x: SparseTensor) -> Tensor:
    samples = _samples(x)
    if not torch.compiler.is_compiling():
        needed = 24 * x.batch_size * (x.features.shape[1] + 1)  # with the sums or the winners
        remedy = "number the samples from zero, in the first column of coords"
        checks.fits_in_memory(f"pooling {x.batch_size:,} samples", needed, remedy, x.device)
    return samples


def _broadcast(x: SparseTensor, values: Array) -> Tensor:
    samples, values = _samples(x), checks.tensor("values", values, "batch_size", "C")
    checks.same_device("values", values, "the input", x.features)
    rows, columns = values.shape
    if checks.differ(rows, x.batch_size) or (columns != 1 and columns != x.features.shape[1]):
        raise ValueError(
            f"values must be [{x.batch_size}, {x.features.shape[1]}], a row per sample, "
            f"but has shape {list(values.shape)}"
        )
    return ops.take_rows(values, samples, cache=caches_of(x.metadata).samples)
