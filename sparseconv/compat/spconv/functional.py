"""Sums of tensors on different sites."""

import operator
from collections.abc import Callable, Sequence

import torch

from ... import checks, ops
from ...coordinates import merge_duplicates
from ...torch_private import is_exporting
from ..unsupported import leaving_out
from .core import SparseConvTensor, check_tensor, sites_of
from .sites import IndiceDict

__all__ = ["sparse_add", "sparse_add_hash_based"]
__getattr__ = leaving_out(
    "spconv.functional",
    "implicit_gemm",
    "indice_avgpool_implicit_gemm",
    "indice_conv",
    "indice_inverse_conv",
    "indice_maxpool",
    "indice_maxpool_implicit_gemm",
    "indice_subm_conv",
)


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum on the union of the sites.

    If the longest tensor has them all, the result keeps its row order and its keys, so an inverse
    convolution can follow.
    """
    check_alike(tens, "spatial_shape", "batch_size", "channels")
    parts = [sites_of(x).coords for x in tens]
    longest_first = ops.row_order(
        torch.cat([torch.full_like(p[:, :1], -p.shape[0]) for p in parts])
    )
    features = ops.take_rows(torch.cat([x.features for x in tens]), longest_first)
    features, indices, _ = merge_duplicates(features, torch.cat(parts)[longest_first], "sum")
    if is_exporting():  # A graph cannot tell which is longest, unless all are one.
        longest, has_all = tens[0], all(part is parts[0] for part in parts)
    else:
        longest = max(tens, key=lambda x: len(x.indices))
        has_all = torch.equal(indices, sites_of(longest).coords)
    total = longest.replace_feature(features)
    if not has_all:
        total.indices, total.indice_dict = indices, IndiceDict()
    return total


sparse_add_hash_based = sparse_add


def check_alike(tensors: Sequence[SparseConvTensor], *properties: str) -> None:
    checks.integer("the number of tensors", len(tensors))
    described = []
    for x in tensors:
        check_tensor(x)
        grid = {"spatial_shape": list(x.spatial_shape), "batch_size": x.batch_size}
        described.append({**grid, "rows": x.features.shape[0], "channels": x.features.shape[1]})
    for name in properties:
        values = [description[name] for description in described]
        differ: Callable[..., bool] = checks.differ if name == "rows" else operator.ne
        if any(differ(value, values[0]) for value in values):
            raise ValueError(f"the tensors must agree in {name}, but have {values}")
