"""The functions of torch's that take a `SparseTensor`: those that treat each row alone."""

from typing import Any

import torch

from .torch_private import is_higher_order, without_torch_function

_ROW_WISE = frozenset(
    getattr(module, name)
    for module, names in (
        (torch, "relu sigmoid tanh"),
        (torch.nn.functional, "dropout elu gelu layer_norm leaky_relu linear relu silu"),
    )
    for name in names.split()
)


def call_torch_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a call that has a sparse tensor among its arguments."""
    if is_higher_order(function):  # A compiled checkpoint only hands the tensor to a function.
        with without_torch_function():
            return function(*args, **kwargs)
    if function not in _ROW_WISE or not (args and hasattr(args[0], "with_features")):
        raise TypeError(
            f"torch's {getattr(function, '__name__', function)} does not take a SparseTensor; use "
            "sparseconv's own layer or function, or give it x.features"
        )
    return args[0].with_features(function(args[0].features, *args[1:], **kwargs))
