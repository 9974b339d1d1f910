"""How the kernels of `statistics` and `norm` cut a matrix into blocks, and a sum into pieces."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import device
from .operands import plain_features, require
from .programs import Options, blocks, shared

BLOCK_CHANNELS, BLOCK_ROWS = 32, 128  # of a program's block
MAX_PIECES = 256  # at most, into which a sum over the rows is cut
OPTIONS = Options(warps=8)


def checked_matrix(features: Tensor) -> Tensor:
    features = plain_features(features)
    require(features.shape[1] > 0, "features must be [N, C] with C above 0")
    return features


def new_vectors(features: Tensor, count: int) -> list[Tensor]:
    channels = features.shape[1]
    return [features.new_empty(channels, dtype=torch.float32) for _ in range(count)]


def cut_into_pieces(
    features: Tensor, sums: int
) -> tuple[int, tuple[Tensor, Tensor], tuple[int, ...]]:
    """For a kernel that makes so many sums over the rows: its programs, scratch and sizes."""
    rows, channels = features.shape
    pieces, across = (
        min(blocks(rows, BLOCK_ROWS), MAX_PIECES) or 1,
        blocks(channels, BLOCK_CHANNELS),
    )
    scratch = device.scratch(features, pieces * sums * channels, across)
    sizes = rows, pieces, channels, MAX_PIECES, BLOCK_ROWS, BLOCK_CHANNELS
    return pieces * across, scratch, sizes


@triton.jit
def own_block(WIDTH: tl.constexpr, CHANNELS: tl.constexpr) -> Any:
    """Which block of rows or piece a program has, and which block of channels."""
    ACROSS: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    return tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS


@triton.jit
def load_parts(
    parts: tl.tensor,
    line: tl.tensor,
    lines: tl.tensor,
    channel: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Some lines of [lines, WIDTH] partial sums, with zero outside them."""
    inside = (line < lines)[:, None] & (channel < WIDTH)[None, :]
    return shared(parts + line[:, None] * WIDTH + channel[None, :], inside)
