"""From points to a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import checks, ops
from ..arrays import distinct_rows, ravel_hash
from .tensor import Voxels

__all__ = ["ravel_hash", "sparse_collate", "sparse_collate_fn", "sparse_quantize"]


def sparse_quantize(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """The sorted cells `floor(coords / voxel_size)`, as int32, in NumPy.

    Args:
        return_index, return_inverse: also list each cell's first point, and each point's cell.
    """
    points = checks.tensor("coords", np.asarray(coords), "N", "D").numpy()
    sizes = np.array(checks.each_axis("voxel_size", voxel_size, points.shape[1]))
    cells = np.floor(points / sizes) if (sizes > 0).all() else None
    if cells is None or not (abs(cells) < 2**31).all():
        raise ValueError(
            f"coords over voxel_size {voxel_size} must be finite and fit int32, with sizes above 0"
        )
    rows = torch.from_numpy(cells.astype(np.int32))
    first, inverse = distinct_rows(rows)
    order = ops.row_order(rows[first])
    results = [rows[first[order]]]
    results += [first[order]] if return_index else []
    results += [order.argsort()[inverse]] if return_inverse else []
    return [each.numpy() for each in results] if len(results) > 1 else results[0].numpy()


def sparse_collate(inputs: Sequence[Voxels]) -> Any:
    """One batch, from tensors whose coordinates have no sample index yet."""
    checks.integer("the number of samples", len(inputs))
    first, coords = inputs[0], []
    for sample, x in enumerate(inputs):
        if x.stride != first.stride:
            raise ValueError(f"the samples have strides {first.stride} and {x.stride}")
        own = checks.tensor("coords", x.coords, "N", "3")
        index = own.new_full((len(own), 1), sample, dtype=torch.int32)
        coords.append(torch.cat([index, own] if x.sample_column == 0 else [own, index], 1))
    feats = torch.cat([checks.tensor("feats", x.feats) for x in inputs])
    return type(first.with_feats(feats))(feats, torch.cat(coords), first.stride)


def sparse_collate_fn(inputs: Sequence[Any]) -> Any:
    """A `collate_fn` for dictionaries: it batches sparse tensors, and stacks arrays."""
    if not isinstance(inputs[0], Mapping):
        return inputs
    return {name: _joined([sample[name] for sample in inputs]) for name in inputs[0]}


def _joined(values: list[Any]) -> Any:
    if isinstance(values[0], (Tensor, np.ndarray)):
        return torch.stack([checks.tensor("an entry", each) for each in values])
    return sparse_collate(values) if isinstance(values[0], Voxels) else sparse_collate_fn(values)
