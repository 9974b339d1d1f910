"""The primitives on the kernels of csrc/cpu: allocate the results, then hand over the buffers."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .. import checks
from . import reference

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


def hash_grid(coords: Tensor) -> tuple[Tensor, int]:
    grid = coords.new_empty(3 * len(coords) + 1, dtype=torch.int64)
    return grid, _call(_native.hash_grid, coords.contiguous(), grid)


def distinct(coords: Tensor) -> tuple[Tensor, Tensor]:
    first, inverse = (coords.new_empty(len(coords), dtype=torch.int64) for _ in range(2))
    count = _call(_native.distinct, coords.contiguous(), first, inverse)
    return first[:count].clone(), inverse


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
        working = count * (4 * coords.shape[1] + 44)  # This list, and `distinct` over it.
        checks.fits_in_memory(f"linking {count:,} pairs of sites", working, _SMALLER)
        return to_dlpack(sites.resize_(count, coords.shape[1]))

    _call(_native.reach, coords.contiguous(), stride, offsets, transposed, shape or [], allocate)
    return sites.index_select(0, distinct(sites)[0])


def parents(coords: Tensor, stride: list[int], shape: list[int] | None) -> Tensor:
    sites = reference.list_parents(coords, stride, shape)
    return sites.index_select(0, distinct(sites)[0])


def reverse(table: Tensor, rows: int) -> Tensor:
    result = _new_table(table, len(table), rows)
    _call(_native.reverse, table.contiguous(), result)
    return result


def quantize(points: Tensor, origin: list[float], size: list[float]) -> tuple[Tensor, int]:
    coords = points.new_zeros(len(points), 1 + len(size), dtype=torch.int32)
    return coords, _call(_native.quantize, _rows(points), origin, size, coords)


def gather_multiply(
    features: Tensor, weight: Tensor, bias: Tensor | None, table: Tensor, mirrored: bool
) -> Tensor:
    rows = _rows(features)
    output = rows.new_empty(table.shape[1], weight.shape[0] * weight.shape[1])
    weight, bias = weight.to(rows.dtype), None if bias is None else _rows(bias)
    _call(_native.gather_multiply, rows, weight, bias, table.contiguous(), mirrored, output, SIMD)
    return output.to(features.dtype)


def weight_gradient(features: Tensor, grad: Tensor, table: Tensor, groups: int) -> Tensor:
    rows = _rows(features)
    result = rows.new_empty(groups, grad.shape[1] // groups, rows.shape[1] // groups, len(table))
    _call(_native.weight_gradient, rows, _rows(grad), table.contiguous(), result, SIMD)
    return result.to(features.dtype)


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
    output = rows.new_empty(table.shape[1], weight.shape[1])
    positions = input_positions.contiguous(), output_positions.contiguous()
    rules = table.contiguous(), mirrored, *positions, by_input
    _call(_native.local_multiply, rows, weight.to(rows.dtype), *rules, output, SIMD)
    return output.to(features.dtype)


def local_gradient(
    features: Tensor, grad: Tensor, table: Tensor, positions: Tensor, count: int
) -> Tensor:
    rows = _rows(features)
    result = rows.new_empty(count, grad.shape[1], rows.shape[1], len(table))
    rules = table.contiguous(), positions.contiguous()
    _call(_native.local_gradient, rows, _rows(grad), *rules, result, SIMD)
    return result.to(features.dtype)


def gather_max(features: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    rows, size = _rows(features), (table.shape[1], features.shape[1])
    output, winners = rows.new_empty(size), table.new_empty(size)
    _call(_native.gather_max, rows, table.contiguous(), output, winners, SIMD)
    return output.to(features.dtype), winners


def gather_won(features: Tensor, winners: Tensor, table: Tensor) -> Tensor:
    rows = _rows(features)
    output = rows.new_empty(table.shape[1], rows.shape[1])
    _call(_native.gather_won, rows, winners.contiguous(), table.contiguous(), output, SIMD)
    return output.to(features.dtype)


def blend(features: Tensor, shares: Tensor, table: Tensor, adjoint: bool, count: int) -> Tensor:
    rows = _rows(features)
    output = rows.new_empty(count, rows.shape[1])
    shares = shares.to(rows.dtype).contiguous()
    _call(_native.blend, rows, table.contiguous(), shares, adjoint, output, SIMD)
    return output.to(features.dtype)


def sum_rows(features: Tensor, index: Tensor, count: int) -> Tensor:
    rows = _rows(features)
    sums = rows.new_empty(count, rows.shape[1])
    _call(_native.sum_rows, rows, index.contiguous(), sums)
    return sums.to(features.dtype)


def argmax_rows(features: Tensor, index: Tensor, count: int) -> Tensor:
    winners = index.new_empty(count, features.shape[1])
    _call(_native.argmax_rows, _rows(features), index.contiguous(), winners)
    return winners


_SMALLER = "use a smaller kernel or fewer sites"


def _new_table(like: Tensor, taps: int, rows: int) -> Tensor:
    checks.fits_in_memory(f"a rulebook of {taps} taps by {rows} sites", 4 * taps * rows, _SMALLER)
    return like.new_empty(taps, rows)


def _rows(values: Tensor) -> Tensor:
    """Contiguous, and float32 in place of a half type."""
    return (values if values.dtype == torch.float64 else values.float()).contiguous()


def _call(kernel: Any, *arguments: Any) -> Any:
    buffers = [
        to_dlpack(item.resolve_neg()) if isinstance(item, Tensor) else item for item in arguments
    ]
    return kernel(*buffers, torch.get_num_threads())
