"""How a Triton kernel is declared and launched.

A kernel runs on a one-dimensional grid, since only that axis may pass 65,535. Whatever is
multiplied into an address is made int64 first, and a row read from a table is checked against the
number of rows. Sums are float32, and no kernel uses a floating-point atomic.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, compiled once for all sizes: it would else specialise on 1 and on 16s."""
    annotations = function.__annotations__.items()
    sizes = [name for name, kind in annotations if kind is tl.int32 or kind is tl.int64]
    return triton.jit(function, do_not_specialize=sizes)


def run(function: Any, programs: int, first: Tensor, *arguments: Any, **options: Any) -> None:
    """Launches on the current stream of the device of `first`, which Triton would not look at."""
    if programs == 0:
        return
    options["enable_fp_fusion"] = True  # Triton's default is changing, and it warns of that.
    if first.is_cuda and first.device.index != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            function[programs,](first, *arguments, **options)
    else:
        function[programs,](first, *arguments, **options)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def block_for(size: int, least: int, most: int) -> int:
    """The power of two that covers `size`, within limits."""
    return max(least, min(most, 1 << (size - 1).bit_length()))


def vector_for(*channels: int) -> int:
    """A kernel is told a width in vectors of this many channels, so that it can load 16 bytes."""
    return 1 if any(count % 8 for count in channels) else 8


@triton.jit
def span(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The int64 indices of a block."""
    return tl.cast(block, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def gather(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """`matrix[row][:, column]`, with zero for whatever is outside it."""
    inside = ((row >= 0) & (row < rows))[:, None] & (column < columns)[None, :]
    return tl.load(matrix + row.to(tl.int64)[:, None] * columns + column[None, :], inside, 0.0)


@triton.jit
def put(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
) -> None:
    """`matrix[row][:, column] = values`, for whatever is inside it."""
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    at = matrix + row.to(tl.int64)[:, None] * columns + column[None, :]
    tl.store(at, values.to(matrix.dtype.element_ty), inside)
