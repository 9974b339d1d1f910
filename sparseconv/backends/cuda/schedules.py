"""A neighbour table, rearranged for the matrix kernels. No size here depends on the data.

A schedule is built on its first use and kept in the table's cache, so that the layers and passes
that share a rulebook share its schedules.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...cache import Cache
from . import driver
from .programs import blocks, kernel, run, span

_KEY_ROWS, _PAIR_ROWS = 128, 1024


class Tiles(NamedTuple):
    """Output rows in tiles of similar taps. A tile has a slot for each tap that it uses."""

    order: Tensor  # [rows]
    sources: Tensor  # [tiles, slots, height]: the input rows
    taps: Tensor  # [tiles, slots]
    counts: Tensor  # [tiles]: the slots in use


class Pairs(NamedTuple):
    """The active entries of a table, by tap and then by output row."""

    sources: Tensor
    targets: Tensor
    bounds: Tensor  # int64 [taps + 1]: where each tap's pairs begin, and their total


def tiles(table: Tensor, height: int, cache: Cache | None = None) -> Tiles:
    cache, stream = cache or Cache(), _stream(table)
    order = cache.get(("order", stream), _make_order, table)
    return cache.get(("tiles", height, stream), _make_tiles, table, order, height)


def pairs(table: Tensor, cache: Cache | None = None) -> Pairs:
    return (cache or Cache()).get(("pairs", _stream(table)), _make_pairs, table)


def _stream(table: Tensor) -> int:
    """Part of each key: kernels trust a schedule, so none reads one that another stream writes."""
    return driver.current_stream(table.device)


def _make_order(table: Tensor) -> Tensor:
    taps, rows = table.shape
    if taps == 1:
        return torch.arange(rows, device=table.device)
    keys = table.new_empty(rows)
    run(_gray_keys, blocks(rows, _KEY_ROWS), table, keys, rows, taps, _KEY_ROWS)
    return keys.argsort(stable=True)


def _make_tiles(table: Tensor, order: Tensor, height: int) -> Tiles:
    taps, rows = table.shape
    count = blocks(rows, height)
    shapes = (count, taps, height), (count, taps), (count,)
    result = Tiles(order, *(table.new_empty(shape) for shape in shapes))
    run(_fill_tiles, count, table, *result, rows, taps, height)
    return result


def _make_pairs(table: Tensor) -> Pairs:
    taps, rows = table.shape
    counts = table.new_empty(taps * blocks(rows, _PAIR_ROWS), dtype=torch.int64)
    run(_count_pairs, len(counts), table, counts, rows, _PAIR_ROWS)
    result = Pairs(torch.empty_like(table), torch.empty_like(table), counts.new_zeros(taps + 1))
    run(_list_pairs, len(counts), table, counts.cumsum(0), *result, rows, _PAIR_ROWS)
    return result


@kernel
def _gray_keys(
    table: tl.tensor, keys: tl.tensor, rows: tl.int32, taps: tl.int32, ROWS: tl.constexpr
) -> None:
    """The rank of each row's mask of taps in Gray order, where neighbours differ in one tap.

    Past 32 taps, a bit stands for a run of them.
    """
    row, bit, run_length = span(tl.program_id(0), ROWS), tl.arange(0, 32), tl.cdiv(taps, 32)
    active = tl.zeros((32, ROWS), tl.uint32)
    for step in range(run_length):
        tap = (bit * run_length + step).to(tl.int64)[:, None]
        source = tl.load(
            table + tap * rows + row[None, :], (tap < taps) & (row < rows)[None, :], -1
        )
        active |= (source >= 0).to(tl.uint32)
    key = tl.sum(active << bit.to(tl.uint32)[:, None], 0)
    for level in tl.static_range(5):
        key ^= key >> (1 << level)
    tl.store(keys + row, key.to(tl.int32, bitcast=True), row < rows)


@kernel
def _fill_tiles(
    table: tl.tensor,
    order: tl.tensor,
    sources: tl.tensor,
    tile_taps: tl.tensor,
    counts: tl.tensor,
    rows: tl.int32,
    taps: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    place = span(tile, ROWS)
    row = tl.load(order + place, place < rows, 0)
    count = 0
    for block in range(tl.cdiv(taps, 32)):
        tap = span(block, 32)
        inside = (tap < taps)[:, None] & (place < rows)[None, :]
        source = tl.load(table + tap[:, None] * rows + row[None, :], inside, -1)
        used = tl.max(source, 1) >= 0
        slot = tile * taps + count + tl.cumsum(used.to(tl.int32), 0) - 1
        tl.store(
            sources + slot[:, None] * ROWS + tl.arange(0, ROWS)[None, :], source, used[:, None]
        )
        tl.store(tile_taps + slot, tap.to(tl.int32), used)
        count += tl.sum(used.to(tl.int32), 0)
    tl.store(counts + tile, count)


@kernel
def _count_pairs(table: tl.tensor, counts: tl.tensor, rows: tl.int32, ROWS: tl.constexpr) -> None:
    program, per_tap = tl.program_id(0).to(tl.int64), tl.cdiv(rows.to(tl.int64), ROWS)
    row = span(program % per_tap, ROWS)
    source = tl.load(table + program // per_tap * rows + row, row < rows, -1)
    tl.store(counts + program, tl.sum((source >= 0).to(tl.int64), 0))


@kernel
def _list_pairs(
    table: tl.tensor,
    ends: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    bounds: tl.tensor,
    rows: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    program, per_tap = tl.program_id(0).to(tl.int64), tl.cdiv(rows.to(tl.int64), ROWS)
    tap, row = program // per_tap, span(program % per_tap, ROWS)
    source = tl.load(table + tap * rows + row, row < rows, -1)
    active, end = (source >= 0).to(tl.int32), tl.load(ends + program)
    pair = end - tl.sum(active, 0) + tl.cumsum(active, 0) - 1
    tl.store(sources + pair, source, source >= 0)
    tl.store(targets + pair, row.to(tl.int32), source >= 0)
    tl.store(bounds + tap + 1, end, program % per_tap == per_tap - 1)
