"""Normalisation layers."""

import torch
from torch import Tensor

from .. import checks
from ..functional.convolution import check_channels
from ..functional.norm import normalize_rows
from .rowwise import OnFeatures


class BatchNorm(OnFeatures, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` over the active sites of the whole batch.

    It also trains on one site or none: the output is then the bias, and the running statistics
    stay as they are.
    """

    def _on_rows(self, features: Tensor) -> Tensor:
        check_channels(checks.tensor("the input", features, "N", "C"), self.num_features)
        tracking = self.training and self.track_running_stats
        use_running = tracking or not self.training
        momentum: float | Tensor = self.momentum or 0.0
        count = self.num_batches_tracked
        if tracking and count is not None:
            count.add_(count.new_full((), features.shape[0]) > 1)
            if self.momentum is None:  # A plain average of all the batches so far.
                momentum = 1 / count.clamp(min=1).double()
        return normalize_rows(
            features,
            self.running_mean if use_running else None,
            self.running_var if use_running else None,
            self.weight,
            self.bias,
            self.training or self.running_mean is None,
            momentum,
            self.eps,
        )
