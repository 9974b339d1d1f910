"""Weights and rows as the CPU's multiply instructions read them: see csrc/cpu/words.h.

An *arithmetic* is the name of the rows' type or, for float32 rows that are rounded, "as" and a
precision.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..cache import Cache
from . import reference
from .native import STORED, call, empty, module, wide
from .precision import EXACT, precision_for, whole_weight

_WHOLE_ROW = 128  # the most channels of which one tile can hold whole rows, at no loss


class Filters(NamedTuple):
    """A layer's weight, ready for one arithmetic."""

    arithmetic: str
    weight: Tensor
    packed: Tensor | bool = False  # If False, the kernel packs it.
    scales: Tensor | bool = False  # These two are a `WholeWeight`'s.
    gains: Tensor | bool = False


@functools.cache
def instruction(arithmetic: str, simd: str) -> str:
    """What multiplies in it, or "" if this instruction set has no way to round that gains time."""
    return call(module.instruction, arithmetic, simd)


@functools.cache
def _row_words(groups: int, channels: int, arithmetic: str, simd: str) -> int:
    return call(module.row_words, groups, channels, arithmetic, simd)


def filters_for(
    weight: Tensor, features: Tensor, stored: torch.dtype, precision: str, packs: bool, simd: str
) -> Filters:
    """For `features`, which the kernel gets as `stored`. If `packs`, it is for many calls."""
    precision = precision_for(precision, weight.shape, features.dtype)
    is_rounded = precision != EXACT and instruction(f"as {precision}", simd)
    arithmetic = f"as {precision}" if is_rounded else STORED[stored]
    if arithmetic == "as int8":
        steps, scales, gains = whole_weight(weight)
        packed = _packed(steps, arithmetic, simd)
        return Filters(arithmetic, weight, packed, scales, False if gains is None else gains)
    # Packing rounds to bfloat16 itself.
    is_ready = stored == torch.bfloat16 and weight.dtype == torch.float32
    weight = weight if is_ready else wide(reference.rounded(weight, features))
    return Filters(arithmetic, weight, packs and _packed(weight, arithmetic, simd))


def words_of(rows: Tensor, filters: Filters, cache: Cache | None, simd: str) -> Tensor:
    """Contiguous rows as these filters' arithmetic reads them. `cache` is that of the rows."""
    if filters.arithmetic in ("float32", "float64"):
        return rows
    groups, _, inputs, _ = filters.weight.shape
    if filters.arithmetic == "bfloat16" and rows.numel() and rows.data_ptr() % 4 == 0:
        are_pairs = 2 * _row_words(groups, inputs, "bfloat16", simd) == rows.shape[-1]
        if are_pairs and rows.storage_offset() % 2 == 0:
            return rows.view(-1).view(torch.float32).view(len(rows), -1)
    if cache is None or filters.gains is not False:
        return _encoded(rows, filters, simd)
    return cache.get((filters.arithmetic, simd), _encoded, rows, filters, simd)


def words_to_come(
    output: Tensor, filters: Filters, cache: Cache | None, simd: str
) -> Tensor | bool:
    """Room in the output's cache for its words, if the kernel is to write those too."""
    if cache is None or not filters.arithmetic.startswith("as ") or output.shape[1] > _WHOLE_ROW:
        return False
    width = _row_words(1, output.shape[1], filters.arithmetic, simd)
    return cache.get((filters.arithmetic, simd), empty, output, len(output), width)


def _encoded(rows: Tensor, filters: Filters, simd: str) -> Tensor:
    groups, _, inputs, _ = filters.weight.shape
    words = empty(filters.weight, len(rows), _row_words(groups, inputs, filters.arithmetic, simd))
    call(module.encode, rows, groups, filters.gains, words, filters.arithmetic, simd)
    return words


def _packed(weight: Tensor, arithmetic: str, simd: str) -> Tensor:
    packed = empty(weight, call(module.packed_size, weight, arithmetic, simd))
    call(module.pack, weight, packed, arithmetic, simd)
    return packed
