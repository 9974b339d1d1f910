"""Normalisation layers."""

from typing import Any

import torch
from torch import Tensor

from .. import checks, functional
from ..functional.convolution import check_channels
from ..functional.norm import normalize_rows, row_count
from ..tensor import SparseTensor, check_sparse
from .module import Device, SparseModule, call, is_plain
from .rowwise import OnFeatures, ReLU


class BatchNorm(OnFeatures, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` over the active sites of the whole batch.

    It also trains on one site or none: the output is then the bias, and the running statistics
    stay as they are.
    """

    def _on_rows(self, features: Tensor, *merged: Any) -> Tensor:
        return normalize_by(self, features, *merged)


def normalize_by(norm: Any, features: Tensor, *merged: Any) -> Tensor:
    """Does a batch norm's work. `merged` are the last arguments of `normalize_rows`."""
    features = checks.tensor("the input", features, "N", "C")
    check_channels(features, norm.num_features)
    tracking = norm.training and norm.track_running_stats
    use_running = tracking or not norm.training
    return normalize_rows(
        features,
        norm.running_mean if use_running else None,
        norm.running_var if use_running else None,
        norm.weight,
        norm.bias,
        norm.training or norm.running_mean is None,
        count_batch(norm, row_count(features)) if tracking else 0.0,
        norm.eps,
        *merged,
    )


def count_batch(norm: Any, rows: int | Tensor) -> float | Tensor:
    """Counts a batch of more than one row, and gives its weight in the running statistics."""
    count = norm.num_batches_tracked
    if count is not None:
        count.add_(rows > 1)
        if norm.momentum is None:  # A plain average of all the batches so far.
            return 1 / count.clamp(min=1).double()
    return 0.0 if norm.momentum is None else checks.number("momentum", norm.momentum)


def can_merge(norm: torch.nn.Module, relu: torch.nn.Module) -> bool:
    return is_plain(norm, BatchNorm) and is_plain(relu, ReLU, torch.nn.ReLU)


def norm_relu(
    norm: Any,
    relu: torch.nn.Module,
    x: SparseTensor,
    residual: SparseTensor | None = None,
    private: bool = False,
) -> SparseTensor:
    """`relu(norm(x) + residual)`: one pass over the features, if they are the usual layers."""
    rows = None if residual is None else residual.features
    alike = residual is None or (
        residual.metadata is x.metadata
        and residual.dtype == x.dtype
        and residual.features.shape[1] == x.features.shape[1]
    )
    if alike and can_merge(norm, relu):
        return x.with_features(norm._on_rows(x.features, rows, True, private))
    y = call(norm, x)
    return call(relu, y if residual is None else functional.add_table([y, residual], inplace=True))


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
