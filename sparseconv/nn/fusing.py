"""`fuse`: an inference copy of a model."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from .. import checks
from ..torch_private import is_ordinary_call, uncompiled
from .merging import outline, run
from .norm import as_norm
from .packing import Packable, packing_of, start_packing
from .roles import DECLARATIONS, LIBRARIES, Chain, SameForward, Sum

Model = TypeVar("Model", bound=Module)


def fuse(model: Model) -> Model:
    """A frozen copy of `model` that gives the values of `model.eval()`, sooner.

    It has the same modules, classes and `state_dict`. Each convolution, a drop-in's too, packs its
    weight once, and takes in the batch norm, the residual sum and the ReLU or LeakyReLU that
    follow it in a container or a block. `print` shows which. Later changes to `model` do not reach
    the copy, and a compiled model comes back uncompiled.
    """
    checks.instance("model", model, Module, "a torch.nn.Module")
    fused: Any = _copy(uncompiled(model))
    fused.eval()  # A user's own `train` may return nothing.
    for parameter in fused.parameters():
        parameter.requires_grad_(False)
    for module in fused.modules():
        if isinstance(module, Packable):
            start_packing(module)
        elif (forward := _quicker_forward(module)) is not None:
            module.forward = forward
    for module in fused.modules():
        _note_what_is_folded(module)
    return fused


def _quicker_forward(module: Module) -> SameForward | None:
    """A `forward` for one of torch's own modules that still has torch's."""
    if "forward" in vars(module):
        return None
    if type(module) is torch.nn.BatchNorm1d:
        return _NormForward(module)
    is_sequential = type(module).forward is torch.nn.Sequential.forward
    if is_sequential and any(isinstance(each, Packable) for each in module.modules()):
        return _SequentialForward(module)
    return None


class _NormForward(SameForward):
    """Runs a norm that a user's `forward` calls on our kernel, whose results reuse memory."""

    def __call__(self, input: Tensor) -> Tensor:
        if type(input) is Tensor and is_ordinary_call(input) and input.is_contiguous():
            norm = as_norm(self.module)
            if norm.is_fixed() and norm.suits(input.shape, input):
                return norm.apply(input)[0]
        return type(self.module).forward(self.module, input)


class _SequentialForward(SameForward):
    """Lets torch's own container merge its layers, as ours do."""

    def __call__(self, input: Any) -> Any:
        layers: Any = self.module
        return run(Chain(layers), input)


def _note_what_is_folded(module: Module) -> None:
    """Tells the convolutions of a container or a block which layers will join them."""
    # A subclass has no role, but if it keeps its base's `forward` then that merges its layers.
    declarations = (DECLARATIONS.get(base) for base in type(module).__mro__)
    declared = next((d for d in declarations if d and d.forward is type(module).forward), None)
    chain = declared and declared.describe(module)
    if declared is None or not isinstance(chain, Chain):
        return
    for kind in declared.takes or LIBRARIES:
        for convolution, *others in outline(chain, kind):
            packing = packing_of(convolution)
            if packing is not None and len(others) > len(packing.folded):
                packing.folded = ["sum" if isinstance(o, Sum) else type(o).__name__ for o in others]


def _copy(model: Module) -> Module:
    """A deep copy, but for process groups, which cannot be copied."""
    groups = [vars(module).get("process_group") for module in model.modules()]
    with torch.inference_mode(False), torch.no_grad(), _CopyingResults():
        return copy.deepcopy(model, {id(group): group for group in groups})


class _CopyingResults(torch.overrides.TorchFunctionMode):
    """Lets `deepcopy` take a tensor that autograd computed, such as a pruned layer's weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
