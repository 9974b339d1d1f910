"""Sums of tensors on different sites."""

from collections.abc import Sequence

import torch

from ... import checks
from ...tensor import merge_duplicates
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
    ordered = sorted(tens, key=lambda x: -len(x.indices))
    coords = [sites_of(x).coords for x in ordered]
    features = torch.cat([x.features for x in ordered])
    features, indices, _ = merge_duplicates(features, torch.cat(coords), "sum")
    total = ordered[0].replace_feature(features)
    if not torch.equal(indices, coords[0]):
        total.indices, total.indice_dict = indices, IndiceDict()
    return total


sparse_add_hash_based = sparse_add


def check_alike(tensors: Sequence[SparseConvTensor], *properties: str) -> None:
    checks.integer("the number of tensors", len(tensors))
    described = []
    for x in tensors:
        check_tensor(x)
        grid = {"spatial_shape": list(x.spatial_shape), "batch_size": x.batch_size}
        described.append({**grid, "rows": len(x.features), "channels": x.features.shape[1]})
    for name in properties:
        values = [description[name] for description in described]
        if any(value != values[0] for value in values):
            raise ValueError(f"the tensors must agree in {name}, but have {values}")
