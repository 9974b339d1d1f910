"""Choosing and finding sites."""

import torch
from torch import Tensor

from .. import checks
from ..backends.placement import constant
from ..checks import Array, PerAxis
from ..coordinates import checked_sites
from ..derived import rows_at
from ..tensor import SparseTensor, check_sparse
from ..window import make_window, submanifold_window
from .windowed import Target, regular_rules


def prune(x: SparseTensor, mask: Array) -> SparseTensor:
    """The rows where the boolean [N] `mask` is true, in their order."""
    check_sparse("the input", x)
    mask = checks.tensor("mask", mask, "N")
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be torch.bool, as `scores > 0` is, but is {mask.dtype}")
    checks.same_rows("mask", mask, "the input", x.features)
    return x[mask]


def crop(x: SparseTensor, start: PerAxis, stop: PerAxis) -> SparseTensor:
    """The sites from `start` up to but not including `stop`, with their coordinates as they are."""
    check_sparse("the input", x)
    limits = x.metadata.dimensions, -checks.MAX_COORDINATE, checks.MAX_COORDINATE + 1
    low = constant(checks.integers("start", start, *limits), x.coords)
    high = constant(checks.integers("stop", stop, *limits), x.coords)
    return prune(x, ((x.coords[:, 1:] >= low) & (x.coords[:, 1:] < high)).all(1))


def lookup(x: SparseTensor, coords: Array) -> Tensor:
    """int64 [M]: the row of `x` at each of [M, 1 + D] `coords`, or -1."""
    check_sparse("the input", x)
    queries, _, _ = checked_sites(coords, None, None)
    checks.same_device("coords", queries, "the input", x.coords)
    if queries.shape[1] != x.coords.shape[1]:
        raise ValueError(
            f"coords has {queries.shape[1]} columns but the input's sites have "
            f"{x.coords.shape[1]}, the sample index first"
        )
    return rows_at(x.metadata, queries, [0] * x.metadata.dimensions)[0].long()


def neighbours(
    x: SparseTensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: PerAxis | None = None,
    dilation: PerAxis = 1,
    target: Target = None,
) -> Tensor:
    """int64 [N, taps]: the row of `x` under each tap of each site's window, or -1.

    Taps come in the order of a weight's, the last axis fastest. The table is the caller's own, but
    the search is shared with the layers that have this window.

    Args:
        padding: by default a submanifold layer's, `dilation * (kernel_size - 1) // 2`. With a
            stride, give that of the layer that made the target.
        target: the sites whose windows are wanted, if not those of `x`. A stride needs one.
    """
    check_sparse("the input", x)
    dimensions = x.metadata.dimensions
    centred = submanifold_window(dimensions, kernel_size, dilation).padding
    margins = centred if padding is None else padding
    window = make_window(dimensions, kernel_size, stride, margins, dilation)
    if target is None and max(window.stride) > 1:
        raise ValueError(
            "with a stride, neighbours needs target=, such as a pooling layer's output"
        )
    if padding is None and max(window.stride) > 1 and any(centred):
        raise ValueError(
            "with a stride, neighbours needs the padding= of the layer that made target"
        )
    _, rulebook = regular_rules(x, window, "reach", x if target is None else target)
    return rulebook.table.T.to(torch.int64, memory_format=torch.contiguous_format)
