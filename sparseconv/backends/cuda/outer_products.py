"""A convolution's weight gradient: each tap's sum of outer products, on tensor cores."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...cache import TableCache
from .. import reference
from . import channelwise, device, schedules, tiles
from .operands import features_and_table, plain, require
from .programs import Kernel, blocks, gather_group, multiply_add, put, span

_PROGRAMS = 4  # for each processor
_ENTRIES_PER_PIECE = 2048  # of the table. Fewer would not repay a sum's trip to memory.
_SUM_BLOCK = 2048


def weight_gradient(
    features: Tensor,
    grad: Tensor,
    table: Tensor,
    groups: int,
    layout: list[int] | None = None,
    wide: bool = False,
    cache: TableCache | None = None,
) -> Tensor:
    features, table = features_and_table(features, table)
    (taps, rows), (input_rows, channels) = table.shape, features.shape
    grad = plain("grad", grad, features, features.dtype, rows, None)
    width = grad.shape[1]
    divides = min(groups, width, channels) > 0 and width % groups == channels % groups == 0
    require(divides, "groups does not divide the channels")
    outputs, inputs = width // groups, channels // groups
    empty = functools.partial(features.new_empty, dtype=torch.float32 if wide else None)
    result = reference.laid_out(empty, (groups, outputs, inputs, taps), layout)
    if outputs == inputs == 1:
        return result.copy_(channelwise.depthwise_gradient(features, grad, table))

    gpu, arithmetic = device.describe(features.get_device()), tiles.arithmetic(features.dtype)
    tile, options, is_tf32 = tiles.choose(gpu, "gradient", arithmetic, outputs, inputs)
    programs = groups * blocks(outputs, tile.outputs) * blocks(inputs, tile.inputs)
    pieces = min(_PROGRAMS * gpu.processors // programs, taps * rows // _ENTRIES_PER_PIECE) or 1
    pairs, elements = schedules.pairs(table, input_rows, cache), groups * outputs * inputs
    require(elements < 2**31 - _SUM_BLOCK, "one tap of the weight has too many entries")
    partial = features.new_empty(pieces + taps, elements, dtype=torch.float32)
    _outer_products.run(
        programs * (pieces + taps),
        *(features, grad, partial, *pairs),
        *(input_rows, rows, taps, pieces),
        *(groups, outputs, inputs, tile.rows, tile.outputs, tile.inputs, is_tf32),
        options=options,
    )
    height = 16 if pieces > 4 * taps else 1  # how many of a tap's sums are read at once
    _sum_slots.run(
        taps * blocks(elements, _SUM_BLOCK // height),
        *(partial, pairs.bounds, result),
        *(*result.stride(), elements, outputs, inputs, rows, taps, pieces),
        *(height, _SUM_BLOCK // height),
    )
    return result


@triton.jit
def _first_pair(bounds: tl.tensor, tap: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Where a tap's pairs begin in the list. Without `bounds`, the list is the whole table."""
    return tl.cast(tap, tl.int64) * rows if bounds is None else tl.load(bounds + tap)


@Kernel
def _outer_products(
    features: tl.tensor,
    grad: tl.tensor,
    partial: tl.tensor,  # [pieces + taps, groups, outputs, inputs]
    sources: tl.tensor,  # This and the next two are `schedules.Pairs`.
    targets: tl.tensor,
    bounds: tl.tensor,
    input_rows: tl.int32,
    rows: tl.int32,
    taps: tl.int32,
    pieces: tl.int32,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """The list of pairs is cut into equal pieces, however unequal the taps are.

    What a piece has of a tap is summed in slot `piece + tap`. Both numbers only rise along the
    list, so no slot is wanted twice, and the host knows their count without knowing the pairs'.
    """
    ACROSS: tl.constexpr = (INPUTS + CHANNELS - 1) // CHANNELS
    DOWN: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    rest = tl.program_id(0)
    channel, rest = rest % ACROSS * CHANNELS + tl.arange(0, CHANNELS), rest // ACROSS
    column, rest = rest % DOWN * COLUMNS + tl.arange(0, COLUMNS), rest // DOWN
    group, slot = rest % GROUPS, (rest // GROUPS).to(tl.int64)

    size, tap = _first_pair(bounds, taps, rows) // pieces + 1, -1
    for block in range(tl.cdiv(taps, 32)):
        some = span(block, 32)
        first_slot = _first_pair(bounds, tl.minimum(some, taps), rows) // size + some
        tap += tl.sum(((some < taps) & (first_slot <= slot)).to(tl.int32), 0)
    start = tl.maximum((slot - tap) * size, _first_pair(bounds, tap, rows))
    end = tl.minimum((slot - tap + 1) * size, _first_pair(bounds, tap + 1, rows))
    count = (end - start).to(tl.int32)

    total = tl.zeros((COLUMNS, CHANNELS), tl.float32)
    for first in range(0, count, PAIRS):
        pair = first + tl.arange(0, PAIRS)
        source = tl.load(sources + start + pair, pair < count, -1)
        if targets is None:
            target = tl.where(source >= 0, (start % rows).to(tl.int32) + pair, -1)
        else:
            target = tl.load(targets + start + pair, pair < count, -1)
        values = gather_group(features, source, input_rows, group, channel, GROUPS, INPUTS)
        grads = gather_group(grad, target, rows, group, column, GROUPS, OUTPUTS)
        total = multiply_add(tl.trans(grads), values, total, TF32)
    matrix = partial + (slot * GROUPS + group) * OUTPUTS * INPUTS
    put(matrix, column, channel, OUTPUTS, INPUTS, total)


@Kernel
def _sum_slots(
    partial: tl.tensor,
    bounds: tl.tensor,
    result: tl.tensor,
    group_step: tl.int64,  # These four are the strides of `result`.
    output_step: tl.int64,
    input_step: tl.int64,
    tap_step: tl.int64,
    elements: tl.int32,  # of one tap
    outputs: tl.int32,
    inputs: tl.int32,
    rows: tl.int32,
    taps: tl.int32,
    pieces: tl.int32,
    SLOTS: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """Adds each tap's slots, in a fixed order."""
    tap = tl.program_id(0) % taps
    element = tl.program_id(0) // taps * ELEMENTS + tl.arange(0, ELEMENTS)
    size = _first_pair(bounds, taps, rows) // pieces + 1
    first = _first_pair(bounds, tap, rows) // size + tap
    end = _first_pair(bounds, tap + 1, rows) // size + tap + 1
    total = tl.zeros((SLOTS, ELEMENTS), tl.float32)
    for block in range(tl.cdiv(end - first, SLOTS).to(tl.int32)):
        slot = first + span(block, SLOTS)[:, None]
        inside = (slot < end) & (element < elements)[None, :]
        total += tl.load(partial + slot * elements + element[None, :], inside, 0.0)
    line = element // inputs
    at = line // outputs * group_step + line % outputs * output_step + element % inputs * input_step
    total_of_tap = tl.sum(total, 0).to(result.dtype.element_ty)
    tl.store(result + tap * tap_step + at, total_of_tap, element < elements)
