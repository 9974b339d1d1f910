"""Convolution as an implicit matrix product on tensor cores: rows are gathered as they are used."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...cache import TableCache
from .. import reference
from ..reference import FixedNorm
from . import channelwise, schedules, tiles
from .operands import checked, features_and_table, plain, require
from .programs import blocks, kernel, put, run, span, vector_for

_STEPS_PER_SPLIT = 32  # were every tap active. Fewer would not repay a sum's trip to memory.
_MAX_SPLITS = 8
_ENTRIES_PER_PIECE = 2048  # of the table, likewise
_SUM_BLOCK = 2048


def gather_multiply(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    mirrored: bool,
    cache: TableCache | None = None,
    norm: FixedNorm | None = None,
) -> Tensor:
    features, table = features_and_table(features, table)
    (taps, rows), dtype = table.shape, features.dtype
    weight = checked("weight", weight, features, dtype, None, None, None, taps)
    groups, outputs, inputs, _ = weight.shape
    require(weight.numel() > 0 and features.shape[1] == groups * inputs, "weight does not fit")
    if bias is not None:
        bias = plain("bias", bias, features, dtype, groups * outputs)
    if outputs == inputs == 1:
        output = channelwise.depthwise_multiply(features, weight, bias, table, mirrored)
        return output if norm is None else reference.normalize(output, *norm, None, False)
    vectors: list[Tensor | None] = [None] * 4
    if norm is not None:
        vectors = [plain("norm", v, features, torch.float32, groups * outputs) for v in norm[:4]]

    arithmetic, vector = tiles.arithmetic(dtype), vector_for(outputs, inputs)
    tile = tiles.choose("multiply", arithmetic, outputs, inputs)
    programs = blocks(rows, tile.rows) * groups * blocks(outputs, tile.outputs)
    steps = taps * blocks(inputs, tile.inputs)
    splits = min(tiles.PROGRAMS // max(programs, 1), steps // _STEPS_PER_SPLIT, _MAX_SPLITS) or 1
    if splits == 1:
        output = features.new_empty(rows, groups * outputs)
    else:
        output = features.new_empty(splits, rows, groups * outputs, dtype=torch.float32)
    filters = weight.permute(0, 3, 1, 2).contiguous()  # Tensor cores want the inputs adjacent.
    run(
        _multiply,
        programs * splits,
        features,
        *(filters, bias, *vectors, 0.0 if norm is None else norm.eps),
        *(output, *schedules.tiles(table, tile.rows, cache)),
        *(len(features), rows, taps, int(mirrored), groups, outputs // vector, inputs // vector),
        *(splits, vector, tile.rows, tile.outputs, tile.inputs, arithmetic == "tf32"),
        **tiles.options(tile, arithmetic),
    )
    return output if splits == 1 else output.sum(0).to(dtype)


def weight_gradient(
    features: Tensor, grad: Tensor, table: Tensor, groups: int, cache: TableCache | None = None
) -> Tensor:
    features, table = features_and_table(features, table)
    taps, rows = table.shape
    grad = plain("grad", grad, features, features.dtype, rows, None)
    widths = grad.shape[1], features.shape[1]
    divides = min(groups, *widths) > 0 and widths[0] % groups == widths[1] % groups == 0
    require(divides, "groups does not divide the channels")
    outputs, inputs = widths[0] // groups, widths[1] // groups
    if outputs == inputs == 1:
        return channelwise.depthwise_gradient(features, grad, table)

    arithmetic, vector = tiles.arithmetic(features.dtype), vector_for(outputs, inputs)
    tile = tiles.choose("gradient", arithmetic, outputs, inputs)
    programs = groups * blocks(outputs, tile.outputs) * blocks(inputs, tile.inputs)
    pieces = min(tiles.PROGRAMS // programs, table.numel() // _ENTRIES_PER_PIECE) or 1
    pairs, elements = schedules.pairs(table, cache), groups * outputs * inputs
    partial = features.new_empty(pieces + taps, elements, dtype=torch.float32)
    run(
        _outer_products,
        programs * len(partial),
        *(features, grad, partial, *pairs),
        *(len(features), rows, taps, groups, outputs // vector, inputs // vector, pieces),
        *(vector, tile.rows, tile.outputs, tile.inputs, arithmetic == "tf32"),
        **tiles.options(tile, arithmetic),
    )
    result = features.new_empty(groups, outputs, inputs, taps)
    height = 16 if pieces > 4 * taps else 1  # how many of a tap's sums are read at once
    arguments = partial, pairs.bounds, result, elements, taps, pieces, height, _SUM_BLOCK // height
    run(_sum_slots, taps * blocks(elements, _SUM_BLOCK // height), *arguments)
    return result


@triton.jit
def _group_rows(
    matrix: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
) -> tl.tensor:
    """`matrix[row, group][:, channel]` of [rows, groups, channels], with zero outside it."""
    inside = ((row >= 0) & (row < rows))[:, None] & (channel < channels)[None, :]
    start = (row.to(tl.int64) * groups + group) * channels
    return tl.load(matrix + start[:, None] + channel[None, :], inside, 0.0)


@kernel
def _multiply(
    features: tl.tensor,
    filters: tl.tensor,  # [groups, taps, outputs, inputs]
    bias: tl.tensor,
    mean: tl.tensor,  # This and the next four are a `FixedNorm`, if there is one.
    variance: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: tl.float32,
    output: tl.tensor,  # [splits, rows, groups, outputs]
    order: tl.tensor,
    sources: tl.tensor,
    tile_taps: tl.tensor,
    counts: tl.tensor,
    input_rows: tl.int32,
    rows: tl.int32,
    taps: tl.int32,
    mirrored: tl.int32,
    groups: tl.int32,
    output_vectors: tl.int32,
    input_vectors: tl.int32,
    splits: tl.int32,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """A program owns a tile's rows by a block of outputs, or one split of their sum.

    A step is one of the tile's taps by a block of inputs. One loop over both keeps loads in flight.
    """
    outputs, inputs = output_vectors * VECTOR, input_vectors * VECTOR
    output_blocks, input_blocks = tl.cdiv(outputs, OUTPUTS), tl.cdiv(inputs, INPUTS)
    # Programs that gather the same rows are adjacent, and so find them in the cache.
    rest = tl.program_id(0)
    column, rest = rest % output_blocks * OUTPUTS + tl.arange(0, OUTPUTS), rest // output_blocks
    group, rest = rest % groups, rest // groups
    split, tile = rest % splits, (rest // splits).to(tl.int64)

    steps = tl.load(counts + tile) * input_blocks
    share = tl.cdiv(steps, splits)
    total = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for step in range(split * share, tl.minimum(steps, (split + 1) * share)):
        slot = tile * taps + step // input_blocks
        channel = step % input_blocks * INPUTS + tl.arange(0, INPUTS)
        source, tap = tl.load(sources + span(slot, ROWS)), tl.load(tile_taps + slot)
        tap = tl.where(mirrored != 0, taps - 1 - tap, tap)
        values = _group_rows(features, source, input_rows, group, groups, channel, inputs)
        start = ((group.to(tl.int64) * taps + tap) * outputs + column) * inputs
        inside = (channel < inputs)[:, None] & (column < outputs)[None, :]
        weights = tl.load(filters + start[None, :] + channel[:, None], inside, 0.0)
        total = tl.dot(values, weights, total, "tf32" if TF32 else "ieee")

    if bias is not None:
        shift = tl.load(bias + group * outputs + column, (column < outputs) & (split == 0), 0.0)
        total += shift.to(tl.float32)[None, :]
    if mean is not None:  # Every split is scaled, and the first alone is shifted.
        own, is_output = group * outputs + column, column < outputs
        deviation = tl.sqrt(tl.load(variance + own, is_output, 1.0) + eps)
        scale = tl.load(norm_weight + own, is_output, 0.0) / deviation
        centre = tl.load(mean + own, is_output & (split == 0), 0.0)
        level = tl.load(norm_bias + own, is_output & (split == 0), 0.0)
        total = total * scale[None, :] + (level - centre * scale)[None, :]
    place = span(tile, ROWS)
    row = split.to(tl.int64) * rows + tl.load(order + place, place < rows, 0)
    at = output + ((row * groups + group) * outputs)[:, None] + column[None, :]
    inside = (place < rows)[:, None] & (column < outputs)[None, :]
    tl.store(at, total.to(output.dtype.element_ty), inside)


@triton.jit
def _piece_size(bounds: tl.tensor, taps: tl.tensor, pieces: tl.tensor) -> tl.tensor:
    return tl.load(bounds + taps) // pieces + 1


@kernel
def _outer_products(
    features: tl.tensor,
    grad: tl.tensor,
    partial: tl.tensor,  # [pieces + taps, groups, outputs, inputs]
    sources: tl.tensor,
    targets: tl.tensor,
    bounds: tl.tensor,
    input_rows: tl.int32,
    rows: tl.int32,
    taps: tl.int32,
    groups: tl.int32,
    output_vectors: tl.int32,
    input_vectors: tl.int32,
    pieces: tl.int32,
    VECTOR: tl.constexpr,
    PAIRS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """The list of pairs is cut into equal pieces, however unequal the taps are.

    What a piece has of a tap is summed in slot `piece + tap`. Both numbers only rise along the
    list, so no slot is wanted twice, and the host knows their count without knowing the pairs'.
    """
    outputs, inputs = output_vectors * VECTOR, input_vectors * VECTOR
    output_blocks, input_blocks = tl.cdiv(outputs, OUTPUTS), tl.cdiv(inputs, INPUTS)
    rest = tl.program_id(0)
    channel, rest = rest % input_blocks * INPUTS + tl.arange(0, INPUTS), rest // input_blocks
    column, rest = rest % output_blocks * OUTPUTS + tl.arange(0, OUTPUTS), rest // output_blocks
    group, slot = rest % groups, (rest // groups).to(tl.int64)

    size, tap = _piece_size(bounds, taps, pieces), -1
    for block in range(tl.cdiv(taps, 32)):
        some = span(block, 32)
        first_slot = tl.load(bounds + some, some < taps, 0) // size + some
        tap += tl.sum(((some < taps) & (first_slot <= slot)).to(tl.int32), 0)
    start = tl.maximum((slot - tap) * size, tl.load(bounds + tap))
    count = (tl.minimum((slot - tap + 1) * size, tl.load(bounds + tap + 1)) - start).to(tl.int32)

    total = tl.zeros((OUTPUTS, INPUTS), tl.float32)
    for first in range(0, count, PAIRS):
        pair = first + tl.arange(0, PAIRS)
        source = tl.load(sources + start + pair, pair < count, -1)
        target = tl.load(targets + start + pair, pair < count, -1)
        values = _group_rows(features, source, input_rows, group, groups, channel, inputs)
        grads = _group_rows(grad, target, rows, group, groups, column, outputs)
        total = tl.dot(tl.trans(grads), values, total, "tf32" if TF32 else "ieee")
    matrix = partial + (slot * groups + group) * outputs * inputs
    put(matrix, column, channel, outputs, inputs, total)


@kernel
def _sum_slots(
    partial: tl.tensor,
    bounds: tl.tensor,
    result: tl.tensor,  # [elements, taps]
    elements: tl.int64,
    taps: tl.int32,
    pieces: tl.int32,
    SLOTS: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """Adds each tap's slots, in a fixed order."""
    tap, element = tl.program_id(0) % taps, span(tl.program_id(0) // taps, ELEMENTS)
    size = _piece_size(bounds, taps, pieces)
    first, end = tl.load(bounds + tap) // size + tap, tl.load(bounds + tap + 1) // size + tap + 1
    total = tl.zeros((SLOTS, ELEMENTS), tl.float32)
    for block in range(tl.cdiv(end - first, SLOTS).to(tl.int32)):
        slot = first + span(block, SLOTS)[:, None]
        inside = (slot < end) & (element < elements)[None, :]
        total += tl.load(partial + slot * elements + element[None, :], inside, 0.0)
    total_of_tap = tl.sum(total, 0).to(result.dtype.element_ty)
    tl.store(result + element * taps + tap, total_of_tap, element < elements)
