"""How an operator and its derivative are registered."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Operator = Callable[..., Any]


def operator(shapes: Operator) -> Callable[[Operator], Operator]:
    """Registers a function as `sparseconv::<its name>`. `shapes` gives empty results like its."""

    def register(function: Operator) -> Operator:
        name = function.__name__.lstrip("_")
        torch.library.custom_op(f"sparseconv::{name}", function, mutates_args=()).register_fake(
            shapes
        )
        return getattr(torch.ops.sparseconv, name).default

    return register


def differentiable(op: Any, save: Operator, backward: Operator) -> Operator:
    """`op` with its derivative. `save(ctx, inputs, output)` keeps what `backward` needs.

    The derivative goes on the operator, for exported graphs, and also on an `autograd.Function`,
    which `torch.func` requires.
    """
    torch.library.register_autograd(op, backward, setup_context=save)

    def forward(*arguments: Any) -> Any:
        return op(*arguments)

    methods = {"forward": forward, "setup_context": save, "backward": backward}
    name = op.__name__.split(".")[0].title().replace("_", "")
    function: Any = type(
        name, (torch.autograd.Function,), {key: staticmethod(f) for key, f in methods.items()}
    )

    def apply(*arguments: Any) -> Any:
        return function.apply(*arguments) if torch.is_grad_enabled() else op(*arguments)

    return apply


def unknown_size() -> int:
    """In a shape function, a size that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size()  # type: ignore[return-value]


def autocast(values: Tensor) -> Tensor:
    """`values` as torch's own convolutions would take them under the current autocast."""
    device = values.device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return values
    eligible = values.is_floating_point() and values.dtype != torch.float64
    return values.to(torch.get_autocast_dtype(device)) if eligible else values
