"""Batch normalisation, with the sum and the ReLU after it: two launches each way.

The first sums over the rows, and its last program finishes the sums. The second is row by row.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference
from ..reference import FixedNorm, Running
from . import device
from .operands import floats, plain, plain_features, require
from .programs import Kernel, Options, blocks, gather, is_last, per_channel, put, shared, span

_CHANNELS, _ROWS = 32, 128  # of a program's block
_PIECES = 256  # at most, into which a sum over the rows is cut
_OPTIONS = Options(warps=8)
_NOT_IN_KERNEL = None, None, None, 0.0


def batch_norm(
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    residual: Tensor | None,
    relu: bool,
    running: Running | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    features = _matrix(features)
    mean, variance = _new_vectors(features, 2)
    in_kernel = _as_arguments(running, features)
    _find_moments(features, None, mean, variance, in_kernel)
    if in_kernel is _NOT_IN_KERNEL:
        reference.track(running, mean, variance, len(features))
    return normalize(features, mean, variance, weight, bias, eps, residual, relu), mean, variance


def moments(features: Tensor) -> Tensor:
    features = _matrix(features)
    result = features.new_empty(3, features.shape[1], dtype=torch.float32)
    count, mean, variance = result
    _find_moments(features, count, mean, variance, _NOT_IN_KERNEL)
    return result


def pool_moments(parts: Tensor, running: Running | None) -> Tensor:
    parts = plain("parts", parts, parts, torch.float32, None, 3, None)
    result, channels = parts.new_empty(parts.shape[1:]), parts.shape[2]
    in_kernel, across = _as_arguments(running, result), blocks(channels, _CHANNELS)
    sizes = len(parts), channels, _PIECES, _CHANNELS
    _pool_parts.run(across, parts, *result, *in_kernel, *sizes, options=_OPTIONS)
    if in_kernel is _NOT_IN_KERNEL:
        reference.track(running, result[1], result[2], result[0, 0])
    return result


def normalize(
    features: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    features = _matrix(features)
    operands = _operands(features, FixedNorm(mean, variance, weight, bias, eps), residual)
    output = torch.empty_like(features)
    _for_each_block(_normalize, features, *operands, output, eps, relu=relu)
    return output


def batch_norm_gradient(
    features: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    output: Tensor | None,
    grad: Tensor,
    relu: bool,
    masked: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    features = _matrix(features)
    operands = _operands(features, FixedNorm(mean, variance, weight, bias, eps), output, grad)
    grad_weight, grad_bias = sums = _new_vectors(features, 2)
    _find_sums(features, operands, *sums, eps=eps, relu=relu)
    result = torch.empty_like(features)
    before_relu = torch.empty_like(features) if masked else features.new_empty(0)
    results = result, before_relu if masked else None
    _for_each_block(_input_gradient, features, *operands, *sums, None, *results, eps, relu=relu)
    return result, grad_weight, grad_bias, before_relu


def norm_sums(features: Tensor, norm: FixedNorm, grad: Tensor) -> Tensor:
    features = _matrix(features)
    sums = features.new_empty(2, features.shape[1], dtype=torch.float32)
    _find_sums(features, _operands(features, norm, None, grad), *sums, eps=norm.eps, relu=False)
    return sums


def norm_input_gradient(
    features: Tensor, norm: FixedNorm, grad: Tensor, sums: Tensor, count: Tensor
) -> Tensor:
    features = _matrix(features)
    operands, result = _operands(features, norm, None, grad), torch.empty_like(features)
    operands += floats("the sums", features, features.shape[1:], sums[0], sums[1], count)
    _for_each_block(_input_gradient, features, *operands, result, None, norm.eps, relu=False)
    return result


def _matrix(features: Tensor) -> Tensor:
    features = plain_features(features)
    require(features.shape[1] > 0, "features must be [N, C] with C above 0")
    return features


def _operands(features: Tensor, norm: FixedNorm, *matrices: Tensor | None) -> list[Any]:
    """The norm's four vectors and then the matrices, checked."""
    shape, name = features.shape, "an operand of the norm"
    return floats(name, features, (shape[1],), *norm[:4]) + floats(name, features, shape, *matrices)


def _new_vectors(features: Tensor, count: int) -> list[Tensor]:
    channels = features.shape[1]
    return [features.new_empty(channels, dtype=torch.float32) for _ in range(count)]


def _as_arguments(running: Running | None, like: Tensor) -> tuple[Any, ...]:
    """`running` for a kernel to update, or `_NOT_IN_KERNEL` if it is of a kind that torch must."""
    if running is None or running.momentum is None:
        return _NOT_IN_KERNEL
    mean, variance, batches, momentum = running
    if mean is None or variance is None or not (mean.is_contiguous() and variance.is_contiguous()):
        return _NOT_IN_KERNEL
    if batches is not None and (batches.ndim or batches.get_device() != like.get_device()):
        return _NOT_IN_KERNEL
    floats("a running statistic", like, (like.shape[1],), mean, variance)
    torch.autograd.graph.increment_version((mean, variance))
    return mean, variance, batches, momentum


def _find_moments(
    features: Tensor, count: Tensor | None, mean: Tensor, variance: Tensor, running: tuple[Any, ...]
) -> None:
    programs, scratch, sizes = _pieces(features, 3)
    results = count, mean, variance
    _moments.run(programs, features, *scratch, *results, *running, *sizes, options=_OPTIONS)


def _find_sums(
    features: Tensor, operands: list[Any], *sums: Tensor, eps: float, relu: bool
) -> None:
    programs, scratch, sizes = _pieces(features, 2)
    _sums.run(programs, features, *operands, *scratch, *sums, eps, *sizes, relu, options=_OPTIONS)


def _pieces(features: Tensor, sums: int) -> tuple[int, tuple[Tensor, Tensor], tuple[int, ...]]:
    """For a kernel that makes so many sums over the rows: its programs, scratch and sizes."""
    rows, channels = features.shape
    pieces, across = min(blocks(rows, _ROWS), _PIECES) or 1, blocks(channels, _CHANNELS)
    scratch = device.scratch(features, pieces * sums * channels, across)
    sizes = rows, pieces, channels, _PIECES, _ROWS, _CHANNELS
    return pieces * across, scratch, sizes


def _for_each_block(kernel: Kernel, features: Tensor, *arguments: Any, relu: bool) -> None:
    rows, channels = features.shape
    programs, sizes = blocks(rows, _ROWS) * blocks(channels, _CHANNELS), (_ROWS, _CHANNELS)
    kernel.run(programs, features, *arguments, rows, channels, *sizes, relu, options=_OPTIONS)


@triton.jit
def _own_block(WIDTH: tl.constexpr, CHANNELS: tl.constexpr) -> Any:
    """Which block of rows or piece a program has, and which block of channels."""
    ACROSS: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    return tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS


@Kernel
def _moments(
    features: tl.tensor,
    partial: tl.tensor,  # [pieces, 3, WIDTH]
    counters: tl.tensor,
    count: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    running_mean: tl.tensor,  # This and the next three are `Running`.
    running_variance: tl.tensor,
    batches: tl.tensor,
    momentum: tl.float32,
    rows: tl.int32,
    pieces: tl.int32,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Each lane keeps a mean and the squares about it, so a mean far from zero costs no digits."""
    piece, block = _own_block(WIDTH, CHANNELS)
    channel, counts = span(block, CHANNELS), tl.zeros((ROWS, 1), tl.float32)
    means, squares = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for step in range(piece, rows // ROWS + 1, pieces):
        row = span(step, ROWS)
        values = gather(features, row, channel, rows, WIDTH).to(tl.float32)
        counts += (row < rows)[:, None]
        change = tl.where((row < rows)[:, None], values - means, 0.0)
        means += change * (1 / tl.maximum(counts, 1))
        squares += change * (values - means)
    total = tl.sum(counts) + tl.zeros((CHANNELS,), tl.float32)
    centre = tl.sum(counts * means, 0) / tl.maximum(total, 1)
    offsets = tl.where(counts > 0, means - centre[None, :], 0.0)
    spread = tl.sum(squares + counts * offsets * offsets, 0) / tl.maximum(total, 1)
    own = partial + piece.to(tl.int64) * 3 * WIDTH + channel
    tl.store(own, total, channel < WIDTH)
    tl.store(own + WIDTH, centre, channel < WIDTH)
    tl.store(own + 2 * WIDTH, spread, channel < WIDTH)
    if is_last(counters + block, pieces):
        # fmt: off
        _pool(partial, count, mean, variance, running_mean, running_variance, batches, momentum,
              pieces, block, WIDTH, PIECES, CHANNELS)
        # fmt: on


@Kernel
def _pool_parts(
    parts: tl.tensor,
    count: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    batches: tl.tensor,
    momentum: tl.float32,
    pieces: tl.int32,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    # fmt: off
    _pool(parts, count, mean, variance, running_mean, running_variance, batches, momentum,
          pieces, tl.program_id(0), WIDTH, PIECES, CHANNELS)
    # fmt: on


@triton.jit
def _part(
    parts: tl.tensor,
    line: tl.tensor,
    lines: tl.tensor,
    channel: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Some lines of [lines, WIDTH] partial sums, with zero outside them."""
    inside = (line < lines)[:, None] & (channel < WIDTH)[None, :]
    return shared(parts + line[:, None] * WIDTH + channel[None, :], inside)


@triton.jit
def _pool(
    parts: tl.tensor,
    count: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    batches: tl.tensor,
    momentum: tl.tensor,
    pieces: tl.tensor,
    block: tl.tensor,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """`reference.pool_moments`, for one block of channels."""
    channel, nothing = span(block, CHANNELS), tl.zeros((CHANNELS,), tl.float32)
    total, centre, spread = nothing, nothing, nothing
    for step in range(tl.cdiv(pieces, PIECES)):
        line = span(step, PIECES) * 3
        counts = _part(parts, line, 3 * pieces, channel, WIDTH)
        total += tl.sum(counts, 0)
        centre += tl.sum(counts * _part(parts, line + 1, 3 * pieces, channel, WIDTH), 0)
    centre /= tl.maximum(total, 1)
    for step in range(tl.cdiv(pieces, PIECES)):
        line = span(step, PIECES) * 3
        offsets = _part(parts, line + 1, 3 * pieces, channel, WIDTH) - centre[None, :]
        about_centre = _part(parts, line + 2, 3 * pieces, channel, WIDTH) + offsets * offsets
        spread += tl.sum(_part(parts, line, 3 * pieces, channel, WIDTH) * about_centre, 0)

    if count is not None:
        tl.store(count + channel, total, channel < WIDTH)
    tl.store(mean + channel, centre, channel < WIDTH)
    tl.store(variance + channel, spread / tl.maximum(total, 1), channel < WIDTH)
    if running_mean is not None:
        is_tracked = (channel < WIDTH) & (total > 1)
        _move(running_mean + channel, centre, momentum, is_tracked)
        _move(running_variance + channel, spread / tl.maximum(total - 1, 1), momentum, is_tracked)
    if batches is not None:
        tl.atomic_add(batches, 1, (block == 0) & (tl.max(total, 0) > 1), sem="relaxed")


@triton.jit
def _move(running: tl.tensor, towards: tl.tensor, share: tl.tensor, inside: tl.tensor) -> None:
    before = tl.load(running, inside, 0.0).to(tl.float32)
    tl.debug_barrier()  # Several threads may hold a copy of one channel.
    after = (1 - share) * before + share * towards
    tl.store(running, after.to(running.dtype.element_ty), inside)


@triton.jit
def _normalized(
    features: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> Any:
    """A block's normal values, the same after the weight and the bias, and the slope of those.

    The backward pass gets the forward pass's very bits from this, and so needs no output kept.
    """
    is_channel = channel < WIDTH
    values = gather(features, row, channel, rows, WIDTH).to(tl.float32)
    scale = 1 / tl.sqrt_rn(per_channel(variance, channel, is_channel) + eps)
    normal = (values - per_channel(mean, channel, is_channel)) * scale
    factor = per_channel(weight, channel, is_channel)
    return normal, tl.fma(normal, factor, per_channel(bias, channel, is_channel)), factor * scale


@Kernel
def _normalize(
    features: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    eps: tl.float32,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    step, block = _own_block(WIDTH, CHANNELS)
    row, channel = span(step, ROWS), span(block, CHANNELS)
    result = _normalized(features, mean, variance, weight, bias, eps, row, channel, rows, WIDTH)[1]
    if residual is not None:
        result += gather(residual, row, channel, rows, WIDTH).to(tl.float32)
    put(output, row, channel, rows, WIDTH, tl.where(result < 0, 0.0, result) if RELU else result)


@triton.jit
def _before_relu(
    grad: tl.tensor,
    output: tl.tensor,
    result: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    RELU: tl.constexpr,
) -> tl.tensor:
    """The gradient, less what the ReLU stopped. After a sum, only `output` tells that."""
    grads = gather(grad, row, channel, rows, WIDTH).to(tl.float32)
    if output is not None:
        result = gather(output, row, channel, rows, WIDTH).to(tl.float32)
    return tl.where(result <= 0, 0.0, grads) if RELU else grads


@Kernel
def _sums(
    features: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    grad: tl.tensor,
    partial: tl.tensor,  # [pieces, 2, WIDTH]
    counters: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    eps: tl.float32,
    rows: tl.int32,
    pieces: tl.int32,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    piece, block = _own_block(WIDTH, CHANNELS)
    channel, nothing = span(block, CHANNELS), tl.zeros((ROWS, CHANNELS), tl.float32)
    products, totals = nothing, nothing
    for step in range(piece, rows // ROWS + 1, pieces):
        row = span(step, ROWS)
        found = _normalized(features, mean, variance, weight, bias, eps, row, channel, rows, WIDTH)
        grads = _before_relu(grad, output, found[1], row, channel, rows, WIDTH, RELU)
        products += tl.where((row < rows)[:, None], grads * found[0], 0.0)
        totals += grads
    own = partial + piece.to(tl.int64) * 2 * WIDTH + channel
    tl.store(own, tl.sum(products, 0), channel < WIDTH)
    tl.store(own + WIDTH, tl.sum(totals, 0), channel < WIDTH)
    if is_last(counters + block, pieces):
        line = span(0, PIECES) * 2
        of_weight = tl.sum(_part(partial, line, 2 * pieces, channel, WIDTH), 0)
        of_bias = tl.sum(_part(partial, line + 1, 2 * pieces, channel, WIDTH), 0)
        tl.store(grad_weight + channel, of_weight, channel < WIDTH)
        tl.store(grad_bias + channel, of_bias, channel < WIDTH)


@Kernel
def _input_gradient(
    features: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    grad: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    count: tl.tensor,  # of the whole batch, if these rows are only some of it
    grad_features: tl.tensor,
    grad_residual: tl.tensor,
    eps: tl.float32,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    step, block = _own_block(WIDTH, CHANNELS)
    row, channel = span(step, ROWS), span(block, CHANNELS)
    found = _normalized(features, mean, variance, weight, bias, eps, row, channel, rows, WIDTH)
    normal, result, slope = found
    grads = _before_relu(grad, output, result, row, channel, rows, WIDTH, RELU)
    if grad_residual is not None:
        put(grad_residual, row, channel, rows, WIDTH, grads)
    total = rows.to(tl.float32) if count is None else tl.load(count)
    along = per_channel(grad_weight, channel, channel < WIDTH) / total
    level = per_channel(grad_bias, channel, channel < WIDTH) / total
    put(grad_features, row, channel, rows, WIDTH, (grads - level - normal * along) * slope)
