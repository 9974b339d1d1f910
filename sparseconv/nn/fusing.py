"""`fuse`: an inference copy of a model."""

import copy
import itertools
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from .. import checks
from .containers import Sequential
from .convolution import OffsetConv, _Conv, _ConvTranspose, _SubmanifoldConv
from .fused import FusedConv
from .module import is_plain

Model = TypeVar("Model", bound=torch.nn.Module)

_CONVOLUTIONS: list[type] = [OffsetConv]
for _family in (_SubmanifoldConv, _Conv, _ConvTranspose):
    _CONVOLUTIONS += _family._members.values()


def fuse(model: Model) -> Model:
    """A copy of `model` for inference alone, which later changes to `model` do not reach.

    Every convolution packs its weights once. In a `Sequential`, a `ResidualBlock` or one of the
    models, it also takes in the batch norm, the residual sum and the ReLU or LeakyReLU after it.
    A layer that has hooks is left as it is, and a compiled model comes back uncompiled.
    """
    checks.instance("model", model, torch.nn.Module, "a torch.nn.Module")
    with torch.inference_mode(False), torch.no_grad():
        fused: Any = _fused(copy.deepcopy(getattr(model, "_orig_mod", model)).eval())
        return fused.eval().requires_grad_(False)


def _fused(module: Any) -> torch.nn.Module:
    """Children first, so that a container finds its convolutions ready to absorb."""
    kind = parametrize.type_before_parametrizations(module)
    if kind in _CONVOLUTIONS and is_plain(module, type(module)):
        has_multiplier = module.in_channels == module.groups != module.out_channels
        return module if has_multiplier and module.groups > 1 else FusedConv(module)
    for name, child in module._modules.items():
        module._modules[name] = child if child is None else _fused(child)
    if isinstance(module, Sequential):
        _merge_runs(list(module))
    return module._sparseconv_fused() if hasattr(module, "_sparseconv_fused") else module


def _merge_runs(layers: list[torch.nn.Module]) -> None:
    """Each layer stays as it is too, since a model may index or slice its `Sequential`."""
    for position, layer in enumerate(layers):
        if isinstance(layer, FusedConv) and layer.merged is None:
            merged = copy.deepcopy(layer)
            layer.followers = tuple(itertools.takewhile(merged.absorb, layers[position + 1 :]))
            layer.merged = merged if layer.followers else None
