"""An order to work in, for rows that arrive shuffled. Results keep the rows' own order.

A tile of shuffled rows shares no neighbours, so each pair would cost a trip to memory.
"""

import torch
from torch import Tensor

from .memo import memo, recall, remembered

_CACHED_BYTES = 1 << 20  # A matrix up to this size is near at hand in any order.
_SAMPLE = 256
_NEAR = 16  # cells, between one row's site and the next's


def note_sites(table: Tensor, sites: Tensor) -> None:
    """Records the sites that a new table's columns stand for."""
    memo(table)["sites"] = sites


def in_working_order(table: Tensor, weight: Tensor) -> tuple[Tensor, Tensor | bool]:
    """The table and False, or the table with its columns in a better order and that order."""
    groups, outputs, inputs, _ = weight.shape
    if table.shape[1] * groups * inputs * 4 > _CACHED_BYTES and outputs * inputs > 1:
        sites = recall(table, "sites")
        if sites is not None and remembered(sites, _order) is not None:
            return remembered(table, _reordered)
    return table.contiguous(), False


def _reordered(table: Tensor) -> tuple[Tensor, Tensor]:
    order = remembered(memo(table)["sites"], _order)
    return table.gather(1, order.expand_as(table)), order.int()


def _order(sites: Tensor) -> Tensor | None:
    """Along a Z-order curve through blocks of cells, or None if the rows already keep together."""
    step = len(sites) // _SAMPLE + 1
    jumps = (sites[:-1:step].long() - sites[1::step]).abs()
    if ((jumps[:, 1:].amax(1) <= _NEAR) & (jumps[:, 0] == 0)).float().mean() > 0.5:
        return None
    dimensions = sites.shape[1] - 1
    bits = min(12, 48 // dimensions)  # Blocks that are further apart may interleave, harmlessly.
    values = torch.arange(1 << bits)
    spread = sum((values >> bit & 1) << bit * dimensions for bit in range(bits))
    key = sites[:, 0].long() << 48
    for axis in range(dimensions):
        key |= (spread << axis).index_select(0, sites[:, 1 + axis] >> 1 & (1 << bits) - 1)  # type: ignore[union-attr]
    return key.argsort(stable=True)
