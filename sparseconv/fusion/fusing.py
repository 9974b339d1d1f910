"""`fuse`: an inference copy of a model."""

import weakref
from typing import Any, TypeVar

import torch
from torch.nn import Module

from .. import checks
from ..backends.precision import EXACT, PRECISIONS
from ..torch_private import children_by_name
from .builders import sequential
from .copying import copy_model
from .layer import ConvolutionLayer, packing_of, start_packing
from .modules import run, steps_of
from .precision import CUSTOMISED, check_precision, choose_precisions
from .roles import SameForward, own_composite
from .tracing.compiling import original

Model = TypeVar("Model", bound=Module)


def fuse(model: Model, *, precision: str = "float32") -> Model:
    """A frozen copy of `model` that gives the values of `model.eval()`, sooner.

    It has the same modules, classes and `state_dict`. Each convolution, a drop-in's too, packs its
    weight once, and takes in the batch norm, the residual sum and the activation that follow it in
    a container or a block. `print` shows which. Later changes to `model` do not reach the copy,
    whose lambdas and hooks act on the copy. A compiled model comes back uncompiled.

    Args:
        precision: "bfloat16", or on a CPU "int8", gives nearly those values sooner still. A float32
            model's inner convolutions then round their factors to it. Results stay float32.
            A warning says why, if none does or if a hook or a subclass keeps one from it.
    """
    checks.instance("model", model, Module, "a torch.nn.Module")
    checks.one_of("precision", precision, PRECISIONS)
    fused: Any = copy_model(original(model))
    fused.eval()  # A user's own `train` may return nothing.
    for parameter in fused.parameters():
        parameter.requires_grad_(False)
    for module in fused.modules():
        if isinstance(module, ConvolutionLayer):
            start_packing(module)
        elif _is_torchs_sequential(module) and any(
            isinstance(each, ConvolutionLayer) for each in module.modules()
        ):
            layers = SequentialLayers(module, children_by_name(module))
            module.forward = SameForward(run_sequential, layers)
    if precision != EXACT:
        choices = choose_precisions(fused)
        for place, choice in enumerate(choices):
            packing = packing_of(choice.layer)
            if choice.reason is None and packing is None:
                choices[place] = choice._replace(reason=CUSTOMISED)
            elif choice.reason is None and packing is not None:
                packing.precision = precision
        check_precision(choices, precision, "sparse convolutions")
    for module in reversed(list(fused.modules())):  # Outer plans overwrite what inner ones note.
        if role := own_composite(module):
            steps_of(role)
    return fused


def _is_torchs_sequential(module: Module) -> bool:
    if not isinstance(module, torch.nn.Sequential) or "forward" in vars(module):
        return False
    return type(module).forward is torch.nn.Sequential.forward


class SequentialLayers:
    """The layers of a `Sequential`, for its own `forward` to hold without making a cycle."""

    def __init__(self, container: Module, children: dict[str, Module]) -> None:
        self._container: Any = weakref.ref(container)
        self._children = children  # For a `forward` that has outlived the container.

    def current(self) -> Any:
        container = self._container()
        return self._children.values() if container is None else container

    def __reduce__(self) -> tuple[Any, ...]:
        return SequentialLayers, (self._container(), self._children)


def run_sequential(layers: SequentialLayers, input: Any) -> Any:
    """Lets torch's own container fuse its layers, as ours do. Pickles name this function."""
    return run(layers, sequential(layers.current()), input)
