"""The primitives on the kernels of csrc/cpu: allocate the results, then hand over the buffers."""

import functools
import math
import os
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from .. import checks
from ..cache import Cache, TableCache
from . import reference
from .locality import in_working_order
from .reference import FixedNorm, Running

try:
    from . import _native
except ImportError as error:
    raise ImportError(
        "sparseconv's native module is missing or does not load. Install the package with "
        "`pip install .` and import it from outside the checkout, or build in place with "
        "`pip install -e .`"
    ) from error

SIMD_LEVELS: list[str] = _native.simd_levels
SIMD = os.environ.get("SPARSECONV_SIMD") or SIMD_LEVELS[-1]
OPENMP: bool = _native.openmp
checks.one_of("on this processor, SPARSECONV_SIMD", SIMD, SIMD_LEVELS)

_WIDE = torch.float32, torch.float64
_NO_NORM = False, False, False, False, 0.0
DEVICE = torch.device("cpu")
_POOLED = *_WIDE, torch.int32, torch.int64


ready_weight = reference.ready_weight
moments, pool_moments = reference.moments, reference.pool_moments
norm_sums, norm_input_gradient = reference.norm_sums, reference.norm_input_gradient


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`. A large tensor gets memory that is reused, and so cannot be resized."""
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize
    if size < _native.large_bytes or dtype not in _POOLED:
        return torch.empty(*shape, dtype=dtype, device=DEVICE)
    checks.fits_in_memory(f"a result of shape {list(shape)}", size, "use fewer sites or channels")
    return from_dlpack(_native.allocate(shape, dtype.is_floating_point, dtype.itemsize))


def join(first: Tensor, second: Tensor) -> Tensor:
    output = empty(first, len(first), first.shape[1] + second.shape[1])
    return torch.cat([first, second], 1, out=output)


def hash_grid(coords: Tensor) -> tuple[Tensor, int]:
    grid = empty(coords, 3 * len(coords) + 1, dtype=torch.int64)
    return grid, _call(_native.hash_grid, coords.contiguous(), grid)


def extent(coords: Tensor) -> Tensor:
    """Column by column, which torch does several times sooner than all at once."""
    return torch.stack([end for column in coords.T for end in column.aminmax()]).view(-1, 2).T


def distinct(coords: Tensor) -> tuple[Tensor, Tensor]:
    first, inverse = (empty(coords, len(coords), dtype=torch.int64) for _ in range(2))
    count = _call(_native.distinct, coords.contiguous(), first, inverse)
    return first[:count] if 2 * count > len(first) else first[:count].clone(), inverse


def neighbours(
    coords: Tensor, grid: Tensor, queries: Tensor, stride: list[int], offsets: list[int]
) -> Tensor:
    table = _new_table(coords, len(offsets) // len(stride), len(queries))
    coords, queries = coords.contiguous(), queries.contiguous()
    _call(_native.neighbours, coords, grid, queries, stride, offsets, table)
    return table


def reach(
    coords: Tensor, stride: list[int], offsets: list[int], transposed: bool, shape: list[int] | None
) -> Tensor:
    sites = coords.new_empty(0)

    def allocate(count: int) -> Any:
        checks.links(count, len(stride), coords.device)
        return to_dlpack(sites.resize_(count, coords.shape[1]))

    _call(_native.reach, coords.contiguous(), stride, offsets, transposed, shape or [], allocate)
    return sites.index_select(0, distinct(sites)[0])


def parents(coords: Tensor, stride: list[int], shape: list[int] | None) -> Tensor:
    checks.integers("stride", stride, coords.shape[1] - 1)
    sites = reference.list_parents(coords, stride, shape)
    return sites.index_select(0, distinct(sites)[0])


def ancestors(coords: Tensor, stride: list[int], shapes: list[list[int] | None]) -> list[Tensor]:
    return reference.ancestors(coords, stride, shapes, parents)


def reverse(table: Tensor, rows: int) -> Tensor:
    result = _new_table(table, len(table), rows)
    _call(_native.reverse, table.contiguous(), result)
    return result


def quantize(points: Tensor, origin: list[float], size: list[float]) -> tuple[Tensor, int]:
    coords = empty(points, len(points), 1 + len(size), dtype=torch.int32)
    return coords, _call(_native.quantize, _rows(points), origin, size, coords)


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
) -> Tensor:
    groups, outputs, inputs, _ = weight.shape
    is_depthwise = outputs == inputs == 1
    has_epilogue = norm is not None or residual is not None or slope is not None
    if is_depthwise and has_epilogue:  # Its kernel takes only a bias.
        output = gather_multiply(features, weight, bias, table, mirrored)
        output = output if norm is None else normalize(output, *norm, None, False)
        return reference.finished(output, residual, slope)

    if weight_cache is None or is_depthwise:
        filters, packed = _wide(reference.rounded(weight, features)), False
    else:
        filters, packed = weight_cache.get(SIMD, _pack, weight, features)
    bias = None if bias is None else reference.rounded(bias, features)
    norm = norm and norm.summed_as(features)
    rows = _rows(features)
    output = empty(rows, table.shape[1], groups * outputs)
    statistics = _NO_NORM if norm is None else (*map(Tensor.contiguous, norm[:4]), norm.eps)
    epilogue = _optional(bias), *statistics, _optional(residual), 1 if slope is None else slope
    rules = *in_working_order(table, weight, cache), mirrored
    _call(_native.gather_multiply, rows, filters, packed, *epilogue, *rules, output, SIMD)
    return output if rows.dtype == features.dtype else output.to(features.dtype)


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
    rows = _rows(features)
    shape = groups, grad.shape[1] // groups, rows.shape[1] // groups, len(table)
    result = reference.laid_out(functools.partial(empty, rows), shape, layout)
    rules = in_working_order(table, result, cache)
    _call(_native.weight_gradient, rows, _rows(grad), *rules, result, SIMD)
    return result if wide else result.to(features.dtype)


def batch_norm(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    residual: Tensor | None,
    relu: bool,
    running: Running | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if features.dtype != weight.dtype:  # torch's kernel reads half types without a copy.
        return reference.batch_norm(features, weight, bias, eps, residual, relu, running)
    features = features.contiguous()
    mean, variance = empty(weight, len(weight)), empty(weight, len(weight))
    _call(_native.moments, features, mean, variance, SIMD)
    output = normalize(features, mean, variance, weight, bias, eps, residual, relu)
    reference.track(running, mean, variance, len(features))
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
    if features.dtype != norm.weight.dtype:
        return reference.normalize(features, *norm, residual, relu)
    output, operands = empty(features, *features.shape), (features, *norm[:4])
    _call(_native.normalize, *map(_rows, operands), eps, relu, _optional(residual), output, SIMD)
    return output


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
    if features.dtype != weight.dtype:
        return reference.batch_norm_gradient(*operands, eps, output, grad, relu, masked)
    shapes = features.shape, weight.shape, weight.shape, features.shape if masked else (0,)
    grad_features, grad_weight, grad_bias, before_relu = (
        empty(features, *shape) for shape in shapes
    )
    given = *map(_rows, operands), eps, relu, _optional(output), _rows(grad)
    results = grad_features, masked and before_relu, grad_weight, grad_bias
    _call(_native.normalize_gradient, *given, *results, SIMD)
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
    rows = _rows(features)
    output = empty(rows, table.shape[1], weight.shape[1])
    positions = input_positions.contiguous(), output_positions.contiguous()
    rules = table.contiguous(), mirrored, *positions, by_input
    _call(_native.local_multiply, rows, weight.to(rows.dtype), *rules, output, SIMD)
    return output.to(features.dtype)


def local_gradient(
    features: Tensor, grad: Tensor, table: Tensor, positions: Tensor, count: int
) -> Tensor:
    rows = _rows(features)
    result = empty(rows, count, grad.shape[1], rows.shape[1], len(table))
    rules = table.contiguous(), positions.contiguous()
    _call(_native.local_gradient, rows, _rows(grad), *rules, result, SIMD)
    return result.to(features.dtype)


def gather_max(features: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    rows, size = _rows(features), (table.shape[1], features.shape[1])
    output, winners = empty(rows, *size), empty(table, *size)
    _call(_native.gather_max, rows, table.contiguous(), output, winners, SIMD)
    return output.to(features.dtype), winners


def gather_won(features: Tensor, winners: Tensor, table: Tensor) -> Tensor:
    rows = _rows(features)
    output = empty(rows, table.shape[1], rows.shape[1])
    _call(_native.gather_won, rows, winners.contiguous(), table.contiguous(), output, SIMD)
    return output.to(features.dtype)


def blend(features: Tensor, shares: Tensor, table: Tensor, adjoint: bool, count: int) -> Tensor:
    rows = _rows(features)
    output = empty(rows, count, rows.shape[1])
    shares = shares.to(rows.dtype).contiguous()
    _call(_native.blend, rows, table.contiguous(), shares, adjoint, output, SIMD)
    return output.to(features.dtype)


def sum_rows(features: Tensor, index: Tensor, count: int, cache: Cache | None = None) -> Tensor:
    rows = _rows(features)
    sums = empty(rows, count, rows.shape[1])
    _call(_native.sum_rows, rows, index.contiguous(), sums, False)
    return sums.to(features.dtype)


def mean_rows(
    features: Tensor, index: Tensor, count: int, cache: Cache | None = None
) -> tuple[Tensor, Tensor]:
    rows = _rows(features)
    means, sizes = empty(rows, count, rows.shape[1]), empty(rows, count, 1)
    _call(_native.sum_rows, rows, index.contiguous(), means, sizes)
    return means.to(features.dtype), sizes


def argmax_rows(features: Tensor, index: Tensor, count: int) -> Tensor:
    winners = empty(index, count, features.shape[1])
    _call(_native.argmax_rows, _rows(features), index.contiguous(), winners)
    return winners


def _pack(weight: Tensor, features: Tensor) -> tuple[Any, Any]:
    """The weight in a type that the kernels take, and its values in the order that they read."""
    weight = _wide(reference.rounded(weight, features))
    packed = empty(weight, _call(_native.packed_size, weight, SIMD))
    _call(_native.pack, weight, packed, SIMD)
    return weight, packed


def _optional(values: Tensor | None) -> Tensor | bool:
    return False if values is None else _rows(values)


def _new_table(like: Tensor, taps: int, rows: int) -> Tensor:
    checks.table(taps, rows, like.device)
    return empty(like, taps, rows)


def _wide(values: Tensor) -> Tensor:
    """float32 in place of a half type."""
    return values if values.dtype in _WIDE else values.float()


def _rows(values: Tensor) -> Tensor:
    """`_wide`, and contiguous."""
    return _wide(values).contiguous()


def _call(kernel: Any, *arguments: Any) -> Any:
    buffers = [to_dlpack(item) if isinstance(item, Tensor) else item for item in arguments]
    return kernel(*buffers, torch.get_num_threads())
