"""The CPU backend's primitives on coordinates and neighbour tables."""

import torch
from torch import Tensor

from .. import checks
from . import reference
from .native import call, empty, module, wide_rows


def hash_grid(coords: Tensor) -> tuple[Tensor, int]:
    grid = empty(coords, 3 * len(coords) + 1, dtype=torch.int64)
    return grid, call(module.hash_grid, coords.contiguous(), grid)


def extent(coords: Tensor) -> Tensor:
    """Column by column, which torch does several times sooner than all at once."""
    return torch.stack([end for column in coords.T for end in column.aminmax()]).view(-1, 2).T


def distinct(coords: Tensor) -> tuple[Tensor, Tensor]:
    first, inverse = (empty(coords, len(coords), dtype=torch.int64) for _ in range(2))
    count = call(module.distinct, coords.contiguous(), first, inverse)
    return first[:count] if 2 * count > len(first) else first[:count].clone(), inverse


def neighbours(
    coords: Tensor, grid: Tensor, queries: Tensor, stride: list[int], offsets: list[int]
) -> Tensor:
    table = _new_table(coords, len(offsets) // len(stride), len(queries))
    coords, queries = coords.contiguous(), queries.contiguous()
    call(module.neighbours, coords, grid, queries, stride, offsets, table)
    return table


def reach(
    coords: Tensor, stride: list[int], offsets: list[int], transposed: bool, shape: list[int] | None
) -> Tensor:
    sites = coords.new_empty(0)

    def allocate(count: int) -> Tensor:
        checks.links(count, len(stride), coords.device)
        return sites.resize_(count, coords.shape[1])

    call(module.reach, coords.contiguous(), stride, offsets, transposed, shape or [], allocate)
    return sites.index_select(0, distinct(sites)[0])


def parents(coords: Tensor, stride: list[int], shape: list[int] | None) -> Tensor:
    checks.integers("stride", stride, coords.shape[1] - 1)
    sites = reference.list_parents(coords, stride, shape)
    return sites.index_select(0, distinct(sites)[0])


def ancestors(coords: Tensor, stride: list[int], shapes: list[list[int] | None]) -> list[Tensor]:
    return reference.ancestors(coords, stride, shapes, parents)


def reverse(table: Tensor, rows: int) -> Tensor:
    result = _new_table(table, len(table), rows)
    call(module.reverse, table.contiguous(), result)
    return result


def quantize(points: Tensor, origin: list[float], size: list[float]) -> tuple[Tensor, int]:
    coords = empty(points, len(points), 1 + len(size), dtype=torch.int32)
    return coords, call(module.quantize, wide_rows(points), origin, size, coords)


def _new_table(like: Tensor, taps: int, rows: int) -> Tensor:
    checks.table(taps, rows, like.device)
    return empty(like, taps, rows)
