"""Choosing and finding sites."""

import torch
from torch import Tensor

from .. import checks, ops
from ..checks import Array, PerAxis
from ..derived import rows_at
from ..metadata import checked_sites, on_same_grid
from ..tensor import SparseTensor, check_sparse


def prune(x: SparseTensor, mask: Array) -> SparseTensor:
    """The rows where the boolean [N] `mask` is true, in their order."""
    check_sparse("the input", x)
    mask = checks.tensor("mask", mask, "N")
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be torch.bool, as `scores > 0` is, but is {mask.dtype}")
    checks.same_rows("mask", mask, "the input", x.features)
    rows = mask.nonzero()[:, 0]
    sites = on_same_grid(x.metadata, x.coords.index_select(0, rows))
    return SparseTensor(ops.take_rows(x.features, rows), sites)


def crop(x: SparseTensor, start: PerAxis, stop: PerAxis) -> SparseTensor:
    """The sites from `start` up to but not including `stop`, with their coordinates as they are."""
    check_sparse("the input", x)
    limits = x.metadata.dimensions, -checks.MAX_COORDINATE, checks.MAX_COORDINATE + 1
    low = x.coords.new_tensor(checks.integers("start", start, *limits))
    high = x.coords.new_tensor(checks.integers("stop", stop, *limits))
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
