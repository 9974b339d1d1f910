"""Lets one of torch's batch norms train on a single row, or none, as ours do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..functional.norm import normalize_rows
from ..torch_private import BatchNormBase


def call_on_rows(module: Any, features: Tensor, forward: Callable[..., Any] | None = None) -> Any:
    """Calls a row-wise module, or else its `forward`, on a sparse tensor's features.

    A container runs a torch norm on our kernel, which takes any number of rows. One with hooks, or
    of a subclass, is called instead, and must give the same.
    """
    forward = module if forward is None else forward
    if not isinstance(module, BatchNormBase) or torch.compiler.is_compiling():
        return forward(features)
    if features.ndim != 2 or features.shape[0] > 1:
        return forward(features)
    with _FewRows(module):
        return forward(features)


class _FewRows(torch.overrides.TorchFunctionMode):
    """While it is entered, our norm answers for `torch.nn.functional.batch_norm`."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self._norm = norm

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.batch_norm or not kwargs["training"]:
            return func(*args, **(kwargs or {}))
        features, *running = args
        if features.ndim != 2 or features.shape[0] > 1:
            return func(*args, **kwargs)
        if running[0] is not None and running[0] is self._norm.running_mean:
            self._norm.num_batches_tracked.sub_(1)  # torch has counted a batch that we do not.
        affine = kwargs["weight"], kwargs["bias"]
        return normalize_rows(features, None, None, *affine, True, 0.0, kwargs["eps"])
