"""To and from other libraries' sparse arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import ops
from ..tensor import SparseTensor, check_sparse


def to_sparse_coo(x: SparseTensor) -> Tensor:
    """A coalesced `torch.sparse_coo` tensor [B, *space, C], with dense channels."""
    shape = _extent(x)
    size = x.batch_size, *shape, x.features.shape[1]
    return torch.sparse_coo_tensor(x.coords.T, x.features, size, check_invariants=False).coalesce()


def from_sparse_coo(t: Tensor) -> SparseTensor:
    """The inverse of `to_sparse_coo`. Without a dense axis, [B, *space] gives one channel."""
    if not isinstance(t, Tensor) or t.layout != torch.sparse_coo or t.dense_dim() > 1:
        raise TypeError(
            "t must be a torch.sparse_coo tensor [B, *space] or [B, *space, C], with only C dense"
        )
    t = t.coalesce()
    features = t.values() if t.dense_dim() else t.values()[:, None]
    shape = t.shape[1 : t.sparse_dim()]
    return SparseTensor(features, t.indices().T, batch_size=t.shape[0], spatial_shape=shape)


def to_scipy(x: SparseTensor) -> Any:
    """One channel of one 2-D sample as a `scipy.sparse.coo_array`. Half types become float32."""
    import scipy.sparse  # Only those who call this need SciPy.

    shape = _extent(x)
    if (x.batch_size, len(shape), x.features.shape[1]) != (1, 2, 1):
        raise ValueError(
            f"a SciPy matrix holds one sample, two dimensions and one channel, but the tensor has "
            f"{x.batch_size}, {len(shape)} and {x.features.shape[1]}; take it apart with unbind "
            "and with_features, or use to_sparse_coo"
        )
    values = (
        x.features[:, 0].float() if x.dtype in (torch.half, torch.bfloat16) else x.features[:, 0]
    )
    rows, columns = x.coords[:, 1:].T.numpy(force=True)
    return scipy.sparse.coo_array((values.numpy(force=True), (rows, columns)), shape, copy=True)


def from_scipy(matrix: Any) -> SparseTensor:
    """A SciPy sparse matrix's stored entries, repeats summed, as one channel of one sample."""
    if not hasattr(matrix, "tocoo") or matrix.ndim != 2:
        raise TypeError(f"matrix must be a 2-D SciPy sparse array, not {type(matrix).__name__}")
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    coords = np.stack([np.zeros_like(entries.row), entries.row, entries.col], 1)
    return SparseTensor(entries.data[:, None], coords, batch_size=1, spatial_shape=matrix.shape)


def _extent(x: SparseTensor) -> tuple[int, ...]:
    """The bounds, or else the least that hold the sites. Neither format has negative indices."""
    check_sparse("the input", x)
    if x.spatial_shape is not None:
        return x.spatial_shape
    shape = torch.nn.functional.pad(x.coords[:, 1:], (0, 0, 0, 1)).amax(0).add(1).tolist()
    ops.checked_coords(x.coords, None, shape, "shift the sites so that none is negative")
    return tuple(shape)
