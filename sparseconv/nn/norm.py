"""Normalisation layers."""

import torch
from torch import Tensor

from .. import checks, functional
from ..functional.norm import as_norm
from ..functional.product import check_channels
from ..fusion.roles import declare
from ..tensor import SparseTensor, check_sparse
from .module import Device, SparseModule
from .rowwise import OnFeatures


class BatchNorm(OnFeatures, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` over the active sites of the whole batch.

    It also trains on one site or none: the output is then the bias, and the running statistics
    stay as they are.
    """

    def _on_rows(self, features: Tensor) -> Tensor:
        return as_norm(self).apply(features)


declare([BatchNorm], as_norm, takes=(SparseTensor, Tensor))
declare([torch.nn.BatchNorm1d], as_norm, takes=(Tensor,))


class LayerNorm(OnFeatures, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` over each site's channels."""

    def _on_rows(self, features: Tensor) -> Tensor:
        (channels,) = checks.integers("normalized_shape", self.normalized_shape, 1)
        check_channels(checks.tensor("the input", features, "N", "C"), channels)
        return super()._on_rows(features)


class GroupNorm(torch.nn.GroupNorm, SparseModule):
    """`torch.nn.GroupNorm`, over each sample's active sites."""

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        check_sparse("the input", x)
        check_channels(x.features, self.num_channels)
        return functional.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class InstanceNorm(GroupNorm):
    """`torch.nn.InstanceNorm1d` over each sample's active sites, with no running statistics."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        *,
        affine: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.num_features = checks.integer("num_features", num_features)
        super().__init__(num_features, num_features, eps, affine, device, dtype)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, affine={self.affine}"
