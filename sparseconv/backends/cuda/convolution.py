"""Convolution as an implicit matrix product on tensor cores: rows are gathered as they are used."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...cache import Cache, TableCache
from ...checks import MAX_ROWS
from ...handover import Handover
from .. import reference
from ..precision import EXACT, ONLY_ON_CPUS, precision_for
from ..reference import FixedNorm
from . import channelwise, device, norm, schedules, tiles
from .operands import features_and_table, floats, require
from .programs import (
    Kernel,
    Options,
    blocks,
    gather_group,
    is_last,
    multiply_add,
    per_channel,
    shared,
    span,
)

_PROGRAMS = 2  # for each processor. With fewer, a layer splits its sums to make more.
_STEPS_PER_SPLIT = 8  # were every tap active. Fewer would not repay a sum's trip to memory.
_MAX_SPLITS = 8
_NO_VECTORS: Sequence[Tensor | None] = (None,) * 5  # for the bias and a norm
_NO_SCRATCH: Sequence[Tensor | None] = None, None


class _Plan(NamedTuple):
    """How to launch a layer with one shape of tile."""

    height: int  # of a tile
    area: int
    across: int  # programs for each tile of rows
    wanted: int  # programs, to fill the GPU
    most_splits: int
    constants: tuple[Any, ...]
    options: Options


class _Layer:
    """All about a layer's launches that does not depend on its sites. A fused layer keeps it."""

    def __init__(self, weight: Tensor, features: Tensor, arithmetic: str) -> None:
        shape, self._device = weight.shape, features.get_device()
        fits = weight.get_device() == self._device and weight.is_floating_point()
        require(fits and 0 not in shape, "weight has the wrong type, shape or device")
        # In a half type, tensor cores read a transpose as quickly: that is the input gradient's.
        is_half = arithmetic == "half" and weight.dtype == features.dtype
        transposed = is_half and _layout(shape, weight.stride()) == "transposed"
        self._filters = weight if transposed else ready_weight(weight, features)
        self._plans = _plans(device.describe(self._device), arithmetic, shape, transposed)
        groups, outputs, inputs, taps = shape
        self._width = groups * outputs
        self._channels, self._taps, self._dtype = groups * inputs, taps, features.dtype

    def multiply(
        self,
        features: Tensor,
        bias: Tensor | None,
        table: Tensor,
        mirrored: bool,
        residual: Tensor | None,
        slope: float | None,
        fixed: FixedNorm | None,
        cache: TableCache | None,
        result_type: torch.dtype,
    ) -> Tensor:
        (input_rows, channels), (taps, rows), width = features.shape, table.shape, self._width
        if not (
            (channels == self._channels and features.dtype is self._dtype)
            and (taps == self._taps and table.dtype is torch.int32)
            and features.get_device() == table.get_device() == self._device
            and input_rows <= MAX_ROWS >= rows
        ):
            features_and_table(features, table)  # It names the fault, if that is in one of them.
            raise ValueError("weight has the wrong shape for these features and this table")
        vectors, eps = _NO_VECTORS, 0.0
        if fixed is not None:
            vectors, eps = floats("a vector", features, (width,), bias, *fixed[:4]), fixed.eps
        elif bias is not None:
            vectors = floats("bias", features, (width,), bias, *_NO_VECTORS[1:])
        if residual is not None:
            (residual,) = floats("residual", features, (rows, width), residual)

        for_many, for_few = self._plans
        is_many = blocks(rows, for_many.height) * for_many.across >= for_many.wanted
        height, area, across, wanted, most_splits, constants, options = (
            for_many if is_many else for_few
        )
        programs = blocks(rows, height) * across
        splits = min(wanted // (programs or 1), most_splits) or 1
        scratch = _NO_SCRATCH
        if splits > 1:
            scratch = device.scratch(features, programs * splits * area, programs)
        output = features.new_empty(rows, width, dtype=result_type)
        tiled = schedules.tiles(table.contiguous(), input_rows, height, cache)
        # fmt: off
        _multiply.run(
            programs * splits,
            features.contiguous(), self._filters, *vectors, residual, output, *scratch, *tiled,
            eps, 1.0 if slope is None else slope, input_rows, rows, int(mirrored), splits,
            *constants, options=options,
        )
        # fmt: on
        return output


def ready_weight(weight: Tensor, features: Tensor) -> Tensor:
    """One copy casts it and puts the inputs side by side, as tensor cores want them."""
    _, outputs, inputs, taps = shape = weight.shape
    if outputs == inputs == 1:
        return reference.rounded(weight, features.dtype)
    if weight.dtype == features.dtype and _layout(shape, weight.stride()) == "by tap":
        return weight
    steps = taps * outputs * inputs, inputs, 1, outputs * inputs
    return features.new_empty_strided(shape, steps).copy_(weight)


def gather_multiply(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    mirrored: bool,
    cache: TableCache | None = None,
) -> Tensor:
    return fused_multiply(features, weight, bias, table, mirrored, None, None, None, cache)


def fused_multiply(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    table: Tensor,
    mirrored: bool,
    residual: Tensor | None,
    slope: float | None,
    fixed: FixedNorm | None = None,
    cache: TableCache | None = None,
    weight_cache: Cache | None = None,
    precision: str = EXACT,
    handover: Handover | None = None,
) -> Tensor:
    dtype = features.dtype
    if precision != EXACT:
        require(precision != "int8", ONLY_ON_CPUS)
        if precision_for(precision, weight.shape, dtype) != EXACT:
            features = features.bfloat16()
    kind, (_, outputs, inputs, _) = tiles.arithmetic(features.dtype), weight.shape
    if kind == "double":
        operands = features, weight, bias, table, mirrored, residual, slope, fixed
        return reference.fused_multiply(*operands)
    if outputs == inputs == 1:
        output = channelwise.depthwise_multiply(features, weight, bias, table, mirrored)
        output = output if fixed is None else norm.normalize(output, *fixed, None, False)
        return reference.finished(output, residual, slope)
    layer = device.kept(weight_cache, kind, features, _Layer, weight, features, kind)
    return layer.multiply(features, bias, table, mirrored, residual, slope, fixed, cache, dtype)


@functools.cache
def _layout(shape: torch.Size, strides: tuple[int, ...]) -> str | None:
    """Whether a weight lies as [groups, taps, outputs, inputs], or with the last two swapped."""
    _, outputs, inputs, taps = shape
    for name, inner in ("by tap", (inputs, 1)), ("transposed", (1, outputs)):
        wanted = taps * outputs * inputs, *inner, outputs * inputs
        if all(size == 1 or a == b for size, a, b in zip(shape, strides, wanted, strict=True)):
            return name
    return None


@functools.cache
def _plans(
    gpu: device.Gpu, arithmetic: str, shape: torch.Size, transposed: bool
) -> tuple[_Plan, _Plan]:
    """For a layer with enough rows to fill the GPU, and for one with fewer."""
    groups, outputs, inputs, taps = shape

    def plan(kernel: str) -> _Plan:
        tile, options, is_tf32 = tiles.choose(gpu, kernel, arithmetic, outputs, inputs)
        columns = 1 << tile.outputs.bit_length() - 1
        sizes = tile.rows, columns, tile.outputs - columns, tile.inputs
        return _Plan(
            height=tile.rows,
            area=tile.rows * tile.outputs,
            across=groups * blocks(outputs, tile.outputs),
            wanted=_PROGRAMS * gpu.processors,
            most_splits=min(taps * blocks(inputs, tile.inputs) // _STEPS_PER_SPLIT, _MAX_SPLITS),
            constants=(*shape, transposed, *sizes, is_tf32),
            options=options,
        )

    return plan("multiply"), plan("multiply few")


@Kernel
def _multiply(
    features: tl.tensor,
    filters: tl.tensor,  # [groups, taps, outputs, inputs], with the last two swapped if TRANSPOSED
    bias: tl.tensor,
    mean: tl.tensor,  # This and the next three, with `eps`, are a `FixedNorm`.
    variance: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    partial: tl.tensor,  # [programs, ROWS, COLUMNS + TAIL], if the sums are split
    counters: tl.tensor,
    order: tl.tensor,  # This and the next three are `schedules.Tiles`.
    sources: tl.tensor,
    tile_taps: tl.tensor,
    counts: tl.tensor,
    eps: tl.float32,
    slope: tl.float32,
    input_rows: tl.int32,
    rows: tl.int32,
    mirrored: tl.int32,
    splits: tl.int32,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAIL: tl.constexpr,
    DEPTH: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """A program owns a tile's rows by a block of outputs, or one split of their sum.

    Triton's sizes are powers of two, so a block is `COLUMNS` and then a `TAIL`: 96 is 64 and 32.
    A step is one of the tile's taps by `DEPTH` inputs. One loop over both keeps loads in flight.
    """
    WIDTH: tl.constexpr = COLUMNS + TAIL
    ACROSS: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    STEPS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH  # for each tap
    # Programs that gather the same rows are adjacent, and so find them in the cache.
    split, block = tl.program_id(0) % splits, tl.program_id(0) // splits
    start, group = block % ACROSS * WIDTH, block // ACROSS % GROUPS
    tile = (block // ACROSS // GROUPS).to(tl.int64)
    place, column = span(tile, ROWS), start + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if TAIL:
        tail_column = start + COLUMNS + tl.arange(0, TAIL)
        tail = tl.zeros((ROWS, TAIL), tl.float32)

    steps = TAPS * STEPS if order is None else tl.load(counts + tile) * STEPS
    share = tl.cdiv(steps, splits)
    for step in range(split * share, tl.minimum(steps, (split + 1) * share)):
        slot, channel = tl.cast(step // STEPS, tl.int64), step % STEPS * DEPTH + tl.arange(0, DEPTH)
        if order is None:
            source, tap = tl.load(sources + slot * rows + place, place < rows, -1), slot
        else:
            slot += tile * TAPS
            source, tap = tl.load(sources + span(slot, ROWS)), tl.load(tile_taps + slot)
        tap = tl.where(mirrored != 0, TAPS - 1 - tap, tap)
        matrix = filters + (group.to(tl.int64) * TAPS + tap) * OUTPUTS * INPUTS
        values = gather_group(features, source, input_rows, group, channel, GROUPS, INPUTS)
        weights = _weights(matrix, channel, column, OUTPUTS, INPUTS, TRANSPOSED)
        total = multiply_add(values, weights, total, TF32)
        if TAIL:
            tail_weights = _weights(matrix, channel, tail_column, OUTPUTS, INPUTS, TRANSPOSED)
            tail = multiply_add(values, tail_weights, tail, TF32)

    is_row = place < rows
    if partial is not None:
        parts = partial + span(block * splits, ROWS)[:, None] * WIDTH - start
        tl.store(parts + split * ROWS * WIDTH + column[None, :], total)
        if TAIL:
            tl.store(parts + split * ROWS * WIDTH + tail_column[None, :], tail)
        finishes = is_last(counters + block, splits)
        is_row, count = is_row & finishes, tl.where(finishes, splits, 0)
        total = _added(parts + column[None, :], count, ROWS * WIDTH)
        if TAIL:
            tail = _added(parts + tail_column[None, :], count, ROWS * WIDTH)

    row = place if order is None else tl.load(order + place, is_row, 0)
    # fmt: off
    _finish(total, row, is_row, group, column, bias, mean, variance, norm_weight, norm_bias,
            residual, output, eps, slope, GROUPS, OUTPUTS)
    if TAIL:
        _finish(tail, row, is_row, group, tail_column, bias, mean, variance, norm_weight, norm_bias,
                residual, output, eps, slope, GROUPS, OUTPUTS)
    # fmt: on


@triton.jit
def _weights(
    matrix: tl.tensor,
    channel: tl.tensor,
    column: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """[channels, columns] of one tap's filter, with zero outside it."""
    if TRANSPOSED:
        at = matrix + channel.to(tl.int64)[:, None] * OUTPUTS + column[None, :]
    else:
        at = matrix + column.to(tl.int64)[None, :] * INPUTS + channel[:, None]
    return tl.load(at, (channel < INPUTS)[:, None] & (column < OUTPUTS)[None, :], 0.0)


@triton.jit
def _added(first: tl.tensor, count: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """The sum of `count` blocks, in order."""
    total = tl.zeros(first.shape, tl.float32)
    for part in range(count):
        total += shared(first + part * STEP, part < count)
    return total


@triton.jit
def _finish(
    total: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    group: tl.tensor,
    column: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    eps: tl.tensor,
    slope: tl.tensor,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """The epilogue: stores a block of sums, after whatever is given of the steps that follow."""
    own, is_own = group * OUTPUTS + column, column < OUTPUTS
    if bias is not None:
        total += per_channel(bias, own, is_own).to(output.dtype.element_ty).to(tl.float32)
    if mean is not None:
        deviation = tl.sqrt_rn(per_channel(variance, own, is_own) + eps)
        scale = per_channel(norm_weight, own, is_own) / deviation
        shift = per_channel(norm_bias, own, is_own) - per_channel(mean, own, is_own) * scale
        total = total * scale + shift
    at, inside = row[:, None] * (GROUPS * OUTPUTS) + own[None, :], is_row[:, None] & is_own[None, :]
    if residual is not None:
        total += tl.load(residual + at, inside, 0.0).to(tl.float32)
    total = tl.where(total < 0, tl.where(slope == 0, 0.0, total * slope), total)
    tl.store(output + at, total.to(output.dtype.element_ty), inside)
