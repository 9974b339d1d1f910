"""Reductions over the rows that share an index. A sum sorts them, and so needs no atomics."""

import torch
import triton.language as tl
from torch import Tensor

from . import tiles
from .operands import plain, plain_features
from .programs import block_for, blocks, gather, kernel, put, run, span

_ELEMENTS = 1024  # of a program's block
_SHORT, _LONG = 8, 1024  # rows per index: up to which they go one by one, and of a piece
_LEAST = -(2**63)


def sum_rows(features: Tensor, index: Tensor, count: int) -> Tensor:
    features = plain_features(features)
    index = plain("index", index, features, torch.int64, len(features))
    return share_out(features, index, None, count)


def share_out(features: Tensor, index: Tensor, shares: Tensor | None, count: int) -> Tensor:
    """[count, C]: adds row `i % len(features)`, times `shares[i]`, to row `index[i]`."""
    channels, usual = features.shape[1], len(index) // max(count, 1)
    width = block_for(channels, 4, 32)
    indices, step = (_ELEMENTS // width, 1) if usual <= _SHORT else (1, _ELEMENTS // width)
    programs = blocks(count, indices) * blocks(channels, width)
    pieces = min(tiles.PROGRAMS // max(programs, 1), usual // _LONG) or 1
    partial = features.new_empty(pieces, count, channels, dtype=torch.float32)
    order, bounds = segments(index, count)
    sizes = len(features), count, channels, pieces, indices, step, width
    run(_sum_segments, programs * pieces, features, shares, order, bounds, partial, *sizes)
    return (partial[0] if pieces == 1 else partial.sum(0)).to(features.dtype)


def segments(index: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The rows in order of index, and where each index up to `count` begins among them."""
    ordered, order = index.sort(stable=True)
    wanted = torch.arange(count + 1, dtype=index.dtype, device=index.device)
    return order, torch.searchsorted(ordered, wanted)


def argmax_rows(features: Tensor, index: Tensor, count: int) -> Tensor:
    features = plain_features(features)
    rows, channels = features.shape
    index = plain("index", index, features, torch.int64, rows)
    keys, width = index.new_full((count, channels), _LEAST), block_for(channels, 4, 32)
    programs = blocks(rows, _ELEMENTS // width) * blocks(channels, width)
    run(_highest, programs, features, index, keys, rows, count, channels, _ELEMENTS // width, width)
    return (~keys & 0xFFFFFFFF).masked_fill_(keys == _LEAST, -1)


@kernel
def _sum_segments(
    features: tl.tensor,
    shares: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    partial: tl.tensor,  # [pieces, count, channels]
    rows: tl.int32,
    count: tl.int32,
    channels: tl.int32,
    pieces: tl.int32,
    INDICES: tl.constexpr,
    STEP: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program takes `STEP` rows at a time of each of `INDICES` indices. One of the two is 1."""
    across, rest = tl.cdiv(channels, CHANNELS), tl.program_id(0)
    channel, rest = span(rest % across, CHANNELS), rest // across
    piece, block = rest % pieces, rest // pieces
    lane = tl.arange(0, INDICES * STEP)
    index = block.to(tl.int64) * INDICES + lane // STEP
    begin = tl.load(bounds + index, index < count, 0)
    end = tl.load(bounds + index + 1, index < count, 0)
    total = tl.zeros((INDICES * STEP, CHANNELS), tl.float32)
    for step in range(piece, tl.cdiv(tl.max(end - begin, 0), STEP).to(tl.int32), pieces):
        place = begin + tl.cast(step, tl.int64) * STEP + lane % STEP
        entry = tl.load(order + place, place < end, -1)
        row = entry if shares is None else tl.where(place < end, entry % rows, -1)
        values = gather(features, row, channel, rows, channels).to(tl.float32)
        if shares is not None:
            values *= tl.load(shares + entry, place < end, 0.0)[:, None]
        total += values
    if STEP > 1:
        total = tl.sum(total, 0)[None, :]
    sums = partial + piece.to(tl.int64) * count * channels
    put(sums, span(block, INDICES), channel, count, channels, total)


@kernel
def _highest(
    features: tl.tensor,
    index: tl.tensor,
    keys: tl.tensor,
    rows: tl.int32,
    count: tl.int32,
    channels: tl.int32,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A key is an integer that sorts as the value does, and then the complement of the row."""
    across = tl.cdiv(channels, CHANNELS)
    row, channel = span(tl.program_id(0) // across, ROWS), span(tl.program_id(0) % across, CHANNELS)
    values = gather(features, row, channel, rows, channels).to(tl.float32)
    bits = values.to(tl.int32, bitcast=True)
    rank = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # Both zeros rank alike.
    rank = tl.where(values != values, 0x7FFFFFFF, rank)
    key = (rank.to(tl.int64) << 32) | (row ^ 0xFFFFFFFF)[:, None]
    target = tl.load(index + row, row < rows, -1)[:, None]
    inside = (target >= 0) & (target < count) & (channel < channels)[None, :]
    tl.atomic_max(keys + target * channels + channel[None, :], key, inside, sem="relaxed")
