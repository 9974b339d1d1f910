"""Sorting and telling apart rows of integers, of any width and size."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import checks, ops


def distinct_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The first row with each value, in the order met, and each row's place among those."""
    is_narrow = 1 <= rows.shape[1] <= checks.MAX_DIMENSIONS
    if is_narrow and (len(rows) == 0 or rows.long().abs().max() <= checks.MAX_COORDINATE):
        return ops.distinct(torch.nn.functional.pad(rows.int(), (1, 0)))
    return distinct_rows(rows.unique(dim=0, return_inverse=True)[1][:, None])


def row_order(rows: Tensor) -> Tensor:
    """The order that sorts rows by their first column, then by their second, and so on."""
    if len(rows) == 0:
        return rows.new_empty(0, dtype=torch.int64)
    columns = [column.long() - column.min() for column in rows.T]
    sizes = [int(column.max()) + 1 for column in columns]
    if math.prod(sizes) >= 2**63:
        return rows.unique(dim=0, return_inverse=True)[1].argsort(stable=True)
    key = columns[0]
    for column, size in zip(columns[1:], sizes[1:], strict=True):
        key = column.add_(key, alpha=size)
    return key.argsort(stable=True)


def ravel_hash(arr: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Each row's flat index in the rows' bounding box, the last axis fastest, modulo 2^64."""
    index = np.zeros(len(arr), np.uint64)
    for column in (arr - arr.min(0)).astype(np.uint64).T:
        index = index * (column.max() + np.uint64(1)) + column
    return index
