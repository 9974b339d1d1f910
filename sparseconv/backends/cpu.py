"""The primitives on the kernels of csrc/cpu: allocate the results, then hand over the buffers."""

import functools
import os
from typing import Any

import torch
from torch import Tensor

from .. import checks
from ..cache import Cache, TableCache
from ..handover import Handover, unwritten
from . import cpu_words, reference
from .cpu_sites import ancestors as ancestors
from .cpu_sites import distinct as distinct
from .cpu_sites import extent as extent
from .cpu_sites import hash_grid as hash_grid
from .cpu_sites import neighbours as neighbours
from .cpu_sites import parents as parents
from .cpu_sites import quantize as quantize
from .cpu_sites import reach as reach
from .cpu_sites import reverse as reverse
from .locality import in_working_order
from .native import call, module, stored_rows, wide_rows
from .native import empty as empty
from .precision import EXACT
from .reference import FixedNorm, Running

SIMD_LEVELS: list[str] = module.simd_levels
SIMD = os.environ.get("SPARSECONV_SIMD") or SIMD_LEVELS[-1]
OPENMP: bool = module.openmp
checks.one_of("on this processor, SPARSECONV_SIMD", SIMD, SIMD_LEVELS)

_NO_NORM = False, False, False, False, 0.0

moments, pool_moments = reference.moments, reference.pool_moments
norm_sums, norm_input_gradient = reference.norm_sums, reference.norm_input_gradient


def ready_weight(weight: Tensor, features: Tensor) -> Tensor:
    """For bfloat16 the weight itself, which the kernel rounds as it packs."""
    return weight if features.dtype == torch.bfloat16 else reference.rounded(weight, features.dtype)


def narrow_instruction(precision: str) -> str:
    """The name of the instruction that rounding to this precision would use, or "" if none."""
    return cpu_words.instruction(f"as {precision}", SIMD)


def join(first: Tensor, second: Tensor, handover: Handover | None = None) -> Tensor:
    shape = len(first), first.shape[1] + second.shape[1]
    if handover is not None and handover.is_exclusive:
        filters = cpu_words.wanted_by(handover, shape[1], SIMD)
        if filters is not None:
            handover.words = cpu_words.encoded(
                first.contiguous(), filters, SIMD, second.contiguous()
            )
            return unwritten(first, *shape)
    output = empty(first, *shape)
    return torch.cat([first, second], 1, out=output)


def gather_multiply(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    mirrored: bool,
    cache: TableCache | None = None,
) -> Tensor:
    return fused_multiply(features, weight, bias, table, mirrored, None, None, None, cache)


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
    precision: str = EXACT,
    handover: Handover | None = None,
) -> Tensor:
    groups, outputs, inputs, _ = weight.shape
    is_depthwise = outputs == inputs == 1
    has_epilogue = norm is not None or residual is not None or slope is not None
    if is_depthwise and has_epilogue:  # Its kernel takes only a bias.
        output = gather_multiply(features, weight, bias, table, mirrored)
        output = output if norm is None else normalize(output, *norm, None, False)
        return reference.finished(output, residual, slope)

    # Words stand for float32 features.
    are_words = features.dtype == torch.int32 and precision != EXACT
    rows = features if are_words else _matrix_rows(features, is_depthwise)
    given, stored = (torch.float32,) * 2 if are_words else (features.dtype, rows.dtype)
    kept = None if is_depthwise else weight_cache
    filters = cpu_words.filters_for(weight, given, stored, precision, kept, SIMD)
    words = rows if are_words else cpu_words.words_of(rows, filters, SIMD)
    shape = table.shape[1], groups * outputs
    next_words, next_gains = cpu_words.hand_over(handover, filters, *shape, SIMD)
    is_written = handover is None or not handover.is_instead_of_numbers()
    output = empty(rows, *shape, dtype=stored) if is_written else unwritten(weight, *shape)
    results = is_written and output, next_words, next_gains

    shift = False if bias is None else wide_rows(reference.rounded(bias, given))
    norm = norm and norm.summed_as(output)
    statistics = _NO_NORM if norm is None else (*map(Tensor.contiguous, norm[:4]), norm.eps)
    epilogue = shift, *statistics, _optional(residual, stored), 1 if slope is None else slope
    factors = words, filters.weight, filters.packed, filters.scales
    rules = *in_working_order(table, weight, cache, filters.arithmetic == "as int8"), mirrored
    call(module.gather_multiply, *factors, *epilogue, *rules, *results, filters.arithmetic, SIMD)
    return output if stored == given else output.to(given)


def weight_gradient(
    features: Tensor,
    grad: Tensor,
    table: Tensor,
    groups: int,
    layout: list[int] | None = None,
    wide: bool = False,
    cache: TableCache | None = None,
) -> Tensor:
    checks.integer("groups", groups)
    shape = groups, grad.shape[1] // groups, features.shape[1] // groups, table.shape[0]
    rows, grad = (_matrix_rows(each, shape[1] == shape[2] == 1) for each in (features, grad))
    sums = torch.float64 if rows.dtype == torch.float64 else torch.float32
    result = reference.laid_out(functools.partial(empty, rows, dtype=sums), shape, layout)
    rules = in_working_order(table, result, cache)
    call(module.weight_gradient, rows, grad, *rules, result, SIMD)
    return result if wide or sums == features.dtype else result.to(features.dtype)


def batch_norm(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    residual: Tensor | None,
    relu: bool,
    running: Running | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if not _has_norm_kernel(features, weight):
        return reference.batch_norm(features, weight, bias, eps, residual, relu, running)
    features, channels = stored_rows(features), weight.shape[0]
    mean, variance = empty(weight, channels), empty(weight, channels)
    if running is not None and _can_track(running, weight.dtype):
        call(module.moments, features, mean, variance, *running, SIMD)
        torch.autograd.graph.increment_version(running[:3])  # type: ignore[arg-type]
    else:
        call(module.moments, features, mean, variance, False, False, False, 0.0, SIMD)
        reference.track(running, mean, variance, len(features))
    output = _normalized(features, (mean, variance, weight, bias, eps), residual, relu)
    return output, mean, variance


def normalize(
    features: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    norm = FixedNorm(mean, variance, weight, bias, eps).summed_as(features)
    if not _has_norm_kernel(features, norm.weight):
        return reference.normalize(features, *norm, residual, relu)
    return _normalized(features, norm, residual, relu)


def batch_norm_gradient(
    features: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    output: Tensor | None,
    grad: Tensor,
    relu: bool,
    masked: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    operands = features, mean, variance, weight, bias
    if not _has_norm_kernel(features, weight):
        return reference.batch_norm_gradient(*operands, eps, output, grad, relu, masked)
    grad_features = empty(features, *features.shape)
    before_relu = empty(features, *(features.shape if masked else [0]))
    grad_weight, grad_bias = empty(weight, *weight.shape), empty(weight, *weight.shape)
    matrices = (_optional(each, features.dtype) for each in (output, grad))
    given = *map(stored_rows, operands), eps, relu, *matrices
    results = grad_features, masked and before_relu, grad_weight, grad_bias
    call(module.normalize_gradient, *given, *results, SIMD)
    return grad_features, grad_weight, grad_bias, before_relu


def local_multiply(
    features: Tensor,
    weight: Tensor,
    table: Tensor,
    mirrored: bool,
    input_positions: Tensor,
    output_positions: Tensor,
    by_input: bool,
) -> Tensor:
    rows = wide_rows(features)
    output = empty(rows, table.shape[1], weight.shape[1])
    positions = input_positions.contiguous(), output_positions.contiguous()
    rules = table.contiguous(), mirrored, *positions, by_input
    call(module.local_multiply, rows, weight.to(rows.dtype), *rules, output, SIMD)
    return output.to(features.dtype)


def local_gradient(
    features: Tensor, grad: Tensor, table: Tensor, positions: Tensor, count: int
) -> Tensor:
    rows = wide_rows(features)
    result = empty(rows, count, grad.shape[1], rows.shape[1], len(table))
    rules = table.contiguous(), positions.contiguous()
    call(module.local_gradient, rows, wide_rows(grad), *rules, result, SIMD)
    return result.to(features.dtype)


def gather_max(features: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    rows, size = wide_rows(features), (table.shape[1], features.shape[1])
    output, winners = empty(rows, *size), empty(table, *size)
    call(module.gather_max, rows, table.contiguous(), output, winners, SIMD)
    return output.to(features.dtype), winners


def gather_won(features: Tensor, winners: Tensor, table: Tensor) -> Tensor:
    rows = wide_rows(features)
    output = empty(rows, table.shape[1], rows.shape[1])
    call(module.gather_won, rows, winners.contiguous(), table.contiguous(), output, SIMD)
    return output.to(features.dtype)


def blend(features: Tensor, shares: Tensor, table: Tensor, adjoint: bool, count: int) -> Tensor:
    rows = wide_rows(features)
    output = empty(rows, count, rows.shape[1])
    shares = shares.to(rows.dtype).contiguous()
    call(module.blend, rows, table.contiguous(), shares, adjoint, output, SIMD)
    return output.to(features.dtype)


def sum_rows(features: Tensor, index: Tensor, count: int, cache: Cache | None = None) -> Tensor:
    rows = wide_rows(features)
    sums = empty(rows, count, rows.shape[1])
    call(module.sum_rows, rows, index.contiguous(), sums, False)
    return sums.to(features.dtype)


def mean_rows(
    features: Tensor, index: Tensor, count: int, cache: Cache | None = None
) -> tuple[Tensor, Tensor]:
    rows = wide_rows(features)
    means, sizes = empty(rows, count, rows.shape[1]), empty(rows, count, 1)
    call(module.sum_rows, rows, index.contiguous(), means, sizes)
    return means.to(features.dtype), sizes


def argmax_rows(features: Tensor, index: Tensor, count: int) -> Tensor:
    winners = empty(index, count, features.shape[1])
    call(module.argmax_rows, wide_rows(features), index.contiguous(), winners)
    return winners


def _optional(values: Tensor | None, dtype: torch.dtype) -> Tensor | bool:
    """An operand for rows of this type. False stands for none."""
    if values is None:
        return False
    return stored_rows(values.to(dtype)) if dtype == torch.bfloat16 else wide_rows(values)


def _matrix_rows(values: Tensor, is_depthwise: bool) -> Tensor:
    return wide_rows(values) if is_depthwise else stored_rows(values)


def _normalized(features: Tensor, norm: Any, residual: Tensor | None, relu: bool) -> Tensor:
    """`norm` has the fields of a `FixedNorm`, in the type of the features' sums."""
    output, vectors = empty(features, *features.shape), map(Tensor.contiguous, norm[:4])
    given = stored_rows(features), *vectors, norm[4], relu, _optional(residual, features.dtype)
    call(module.normalize, *given, output, SIMD)
    return output


def _can_track(running: Running, dtype: torch.dtype) -> bool:
    """Whether it is as a layer usually has it, so that the kernel can update it."""
    mean, variance, batches, momentum = running
    if mean is None or variance is None or batches is None or momentum is None:
        return False
    has_types = mean.dtype == variance.dtype == dtype and batches.dtype == torch.int64
    is_dense = mean.is_contiguous() and variance.is_contiguous() and batches.ndim == 0
    return has_types and is_dense and batches.is_cpu and mean is not variance


def _has_norm_kernel(features: Tensor, weight: Tensor) -> bool:
    """If not, torch's kernel reads float16 without a copy."""
    types = features.dtype, weight.dtype
    return types[0] == types[1] or types == (torch.bfloat16, torch.float32)


# TEMPORARY adapters, to be replaced by the real thing.
def settings():
    return None


def prepare_weight(filters, dtype, precision="float32", packs=False):
    import types
    from sparseconv.cache import Cache

    return types.SimpleNamespace(
        filters=filters, precision=precision, cache=Cache() if packs else None, input_format=None
    )


def prepare_convolution(weight, epilogue, output_format=None, keeps_floats=True):
    def kernel(features, rulebook, residual):
        from sparseconv.rulebook import Rulebook

        if rulebook is None:
            rulebook = Rulebook(torch.arange(len(features), dtype=torch.int32)[None], None)
        bias, norm, activation = epilogue
        slope = activation.slope if activation and "relu" in activation.name else None
        output = fused_multiply(
            features,
            weight.filters,
            bias,
            rulebook.table,
            rulebook.mirrored,
            residual,
            slope,
            norm,
            rulebook.cache,
            weight.cache,
            weight.precision,
        )
        return activation.apply(output) if activation and slope is None else output, None

    kernel.output_format = None
    return kernel


join_quantized = reference.join_quantized
