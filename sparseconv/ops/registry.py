"""How an operator and its derivative are registered, and how it is called."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

Operator = Callable[..., Any]

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def operator(shapes: Operator) -> Callable[[Operator], Operator]:
    """Registers a function as `sparseconv::<its name>`. `shapes` gives empty results like its."""

    def register(function: Operator) -> Operator:
        op = _define(function, shapes)

        def call(*arguments: Any) -> Any:
            return function(*arguments) if is_unobserved(arguments) else op(*arguments)

        return call

    return register


def differentiable(
    shapes: Operator, save: Operator, backward: Operator
) -> Callable[[Operator], Operator]:
    """As `operator`, with a derivative. `save(ctx, inputs, output)` keeps what `backward` needs."""

    def register(function: Operator) -> Operator:
        op = _define(function, shapes)
        torch.library.register_autograd(op, backward, setup_context=save)

        def run_and_save(ctx: Any, *arguments: Any) -> Any:
            output = function(*arguments)
            save(ctx, arguments, output)
            return output

        def run_operator(*arguments: Any) -> Any:
            return op(*arguments)

        def autograd_function(**methods: Operator) -> Any:
            name = function.__name__.title().replace("_", "")
            members = {key: staticmethod(method) for key, method in methods.items()}
            return type(name, (torch.autograd.Function,), {**members, "generate_vmap_rule": True})

        # `torch.func` needs the form with `setup_context`, which is several times slower to call.
        direct = autograd_function(forward=run_and_save, backward=backward)
        functional = autograd_function(forward=run_operator, setup_context=save, backward=backward)

        def call(*arguments: Any) -> Any:
            if is_unobserved(arguments):
                # Under forward mode `apply` refuses, where `function` would drop the tangent.
                is_recorded = torch.is_grad_enabled() or forward_ad._current_level >= 0
                return (direct.apply if is_recorded else function)(*arguments)
            if torch._C._are_functorch_transforms_active():
                return functional.apply(*arguments)
            return op(*arguments)

        return call

    return register


def unknown_size() -> int:
    """In a shape function, a size that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size()  # type: ignore[return-value]


def autocast(values: Tensor) -> Tensor:
    """`values` as torch's own convolutions would take them under the current autocast."""
    device = "cpu" if values.is_cpu else values.device.type
    if values.is_meta or not torch.is_autocast_enabled(device):
        return values
    eligible = values.is_floating_point() and values.dtype != torch.float64
    return values.to(torch.get_autocast_dtype(device)) if eligible else values


def _define(function: Operator, shapes: Operator) -> Any:
    name = function.__name__.lstrip("_")
    torch.library.custom_op(f"sparseconv::{name}", function, mutates_args=()).register_fake(shapes)
    return getattr(torch.ops.sparseconv, name).default


def is_eager(*tensors: Tensor) -> bool:
    """Whether an operator may stand in for torch's own, though it has no forward derivative."""
    return is_unobserved(tensors) and forward_ad._current_level < 0


def is_unobserved(arguments: tuple[Any, ...]) -> bool:
    """Whether nothing traces, transforms or profiles this call, so it can skip the dispatcher.

    That trip costs more than a small layer does, and the first imports the compiler.
    """
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd._profiler_enabled()
    ):
        return False
    for argument in arguments:
        if isinstance(argument, Tensor) and type(argument) not in _PLAIN_TYPES:
            return False
    return not arguments[0].is_meta
