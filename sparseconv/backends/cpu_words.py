"""Weights and rows as the CPU's multiply instructions read them: see csrc/cpu/words.h.

An *arithmetic* is the name of the rows' type or, for float32 rows that are rounded, "as" and a
precision.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..cache import Cache
from ..handover import Handover
from . import reference
from .native import STORED, call, empty, module, wide
from .precision import EXACT, precision_for, whole_weight

_WHOLE_ROW = 256  # the most channels of which one tile can hold whole rows, at no loss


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
    weight: Tensor,
    given: torch.dtype,
    stored: torch.dtype,
    precision: str,
    cache: Cache | None,
    simd: str,
) -> Filters:
    """For features of type `given`, which the kernel gets as `stored`. `cache` keeps them."""
    if cache is None:
        return _filters(weight, given, stored, precision, False, simd)
    return cache.get((simd, precision), _filters, weight, given, stored, precision, True, simd)


def words_of(rows: Tensor, filters: Filters, simd: str) -> Tensor:
    """Contiguous rows as these filters' arithmetic reads them."""
    if filters.arithmetic in ("float32", "float64"):
        return rows
    if filters.arithmetic == "bfloat16" and rows.numel():
        are_pairs = 2 * _width(filters, simd) == rows.shape[-1]
        if are_pairs and rows.data_ptr() % 4 == rows.storage_offset() % 2 == 0:
            return rows.view(-1).view(torch.int32).view(len(rows), -1)
    return encoded(rows, filters, simd)


def encoded(rows: Tensor, filters: Filters, simd: str, joined: Tensor | bool = False) -> Tensor:
    """The words of contiguous rows, with the channels of any `joined` ones after theirs."""
    words = empty(rows, len(rows), _width(filters, simd), dtype=torch.int32)
    groups = filters.weight.shape[0]
    call(module.encode, rows, joined, groups, filters.gains, words, filters.arithmetic, simd)
    return words


def wanted_by(handover: Handover, channels: int, simd: str) -> Filters | None:
    """Filters whose words all the readers can take, if they round float32 rows so wide."""
    first, *others = (
        filters_for(
            each.filters, torch.float32, torch.float32, each.precision, each.weight_cache, simd
        )
        for each in handover.readers
    )
    if first.arithmetic == "float32" or any(
        each.weight.shape[2] != channels for each in (first, *others)
    ):
        return None
    are_alike = (
        each.arithmetic == first.arithmetic and each.gains is first.gains for each in others
    )
    return first if all(are_alike) else None


def hand_over(
    handover: Handover | None, own: Filters, rows: int, channels: int, simd: str
) -> tuple[Tensor | bool, Tensor | bool]:
    """Room for the words of a layer's result and their gains, or False if it is to make none."""
    if handover is None or channels > _WHOLE_ROW:
        return False, False
    wanted = wanted_by(handover, channels, simd)
    if wanted is None or wanted.arithmetic != own.arithmetic:
        return False, False
    handover.words = empty(own.weight, rows, _width(wanted, simd), dtype=torch.int32)
    return handover.words, wanted.gains


def _filters(
    weight: Tensor, given: torch.dtype, stored: torch.dtype, precision: str, packs: bool, simd: str
) -> Filters:
    precision = precision_for(precision, weight.shape, given)
    is_rounded = precision != EXACT and instruction(f"as {precision}", simd)
    arithmetic = f"as {precision}" if is_rounded else STORED[stored]
    if arithmetic == "as int8":
        if whole := whole_weight(weight):
            steps, scales, gains = whole
            packed = _packed(steps, arithmetic, simd)
            return Filters(arithmetic, weight, packed, scales, False if gains is None else gains)
        arithmetic = "float32"
    # Packing rounds to bfloat16 itself.
    is_ready = stored == torch.bfloat16 and weight.dtype == torch.float32
    weight = weight if is_ready else wide(reference.rounded(weight, given))
    return Filters(arithmetic, weight, packs and _packed(weight, arithmetic, simd))


def _width(filters: Filters, simd: str) -> int:
    """The words in a row of these filters' input."""
    groups, _, inputs, _ = filters.weight.shape
    return _row_words(groups, inputs, filters.arithmetic, simd)


def _packed(weight: Tensor, arithmetic: str, simd: str) -> Tensor:
    packed = empty(weight, call(module.packed_size, weight, arithmetic, simd))
    call(module.pack, weight, packed, arithmetic, simd)
    return packed
