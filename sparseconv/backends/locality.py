"""An order to work in, for rows that arrive shuffled. Results keep the rows' own order.

A tile of shuffled rows shares no neighbours, so each pair would cost a trip to memory.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..cache import TableCache
from .cpu_weights import has_narrow_groups

_CACHED_BYTES = 1 << 20  # A matrix up to this size is near at hand in any order.
_CACHED_INT8 = 8 << 20  # Its layers are so quick that finding an order pays only past this.
_SAMPLE = 256
_NEAR = 16  # cells, between one row's site and the next's


def in_working_order(
    table: Tensor, shape: Sequence[int], cache: TableCache | None, in_int8: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The table and None, or the table with its columns in a better order and that order.

    `shape` is that of the filters.
    """
    groups, _, inputs, _ = shape
    count = table.shape[1] * groups * inputs
    is_large = count > _CACHED_INT8 if in_int8 else count * 4 > _CACHED_BYTES
    if is_large and cache is not None and cache.sites is not None and not has_narrow_groups(shape):
        order = (cache.sites_cache or cache).get("order", _order, cache.sites)
        if order is not None:
            return cache.get("reordered", _reordered, table, order)
    return table.contiguous(), None


def _reordered(table: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    return table.gather(1, order.expand_as(table)), order.int()


def _order(sites: Tensor) -> Tensor | None:
    """Along a Z-order curve through blocks of cells, or None if the rows already keep together."""
    step = len(sites) // _SAMPLE + 1
    jumps = (sites[:-1:step].long() - sites[1::step]).abs()
    if ((jumps[:, 1:].amax(1) <= _NEAR) & (jumps[:, 0] == 0)).float().mean() > 0.5:
        return None
    dimensions = sites.shape[1] - 1
    bits = min(12, 48 // dimensions)  # Blocks that are further apart may interleave, harmlessly.
    values = torch.arange(1 << bits, device=sites.device)
    spread = sum((values >> bit & 1) << bit * dimensions for bit in range(bits))
    key = sites[:, 0].long() << 48
    for axis in range(dimensions):
        key |= (spread << axis).index_select(0, sites[:, 1 + axis] >> 1 & (1 << bits) - 1)  # type: ignore[union-attr]
    return key.argsort(stable=True)
