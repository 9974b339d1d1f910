"""Inference copies, with norms, sums and activations folded into the convolutions."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from .. import ops
from ..functional.convolution import as_filters, check_channels, parameter
from ..functional.windowed import Target
from ..ops.registry import autocast
from ..tensor import SparseTensor, check_sparse
from . import rowwise
from .containers import Sequential
from .convolution import OffsetConv, _Conv, _ConvTranspose, _SubmanifoldConv
from .module import SparseModule, is_plain
from .norm import BatchNorm

Model = TypeVar("Model", bound=torch.nn.Module)

_CONVOLUTIONS: list[type] = [OffsetConv]
for _family in (_SubmanifoldConv, _Conv, _ConvTranspose):
    _CONVOLUTIONS += _family._members.values()
_NORMS = BatchNorm, torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm


def fuse(model: Model) -> Model:
    """A copy of `model` for inference alone, which later changes to `model` do not reach.

    Every convolution packs its weights once. In a `Sequential`, a `ResidualBlock` or one of the
    models, it also takes in the batch norm, the residual sum and the ReLU or LeakyReLU after it.
    A layer that has hooks is left as it is.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    with torch.inference_mode(False), torch.no_grad():
        fused: Any = _fused(copy.deepcopy(model).eval())
        return fused.eval().requires_grad_(False)


class FusedConv(SparseModule):
    """A convolution, then perhaps a residual added, then perhaps an activation."""

    weight: Tensor  # [groups, outputs, inputs, taps]
    bias: Tensor

    def __init__(self, conv: Any) -> None:
        super().__init__()
        filters = as_filters(conv.weight, conv.groups, conv.transposed)
        self.register_buffer("weight", filters.clone(memory_format=torch.contiguous_format))
        bias = filters.new_zeros(conv.out_channels) if conv.bias is None else conv.bias.clone()
        self.register_buffer("bias", bias)
        self.slope: float | None = None  # of the activation, below zero
        self._description = f"{type(conv).__name__}({conv.extra_repr()})"
        self._rules = _without_weights(conv)._rules
        self.in_channels, self.out_channels = conv.in_channels, conv.out_channels

    def forward(
        self, x: SparseTensor, target: Target = None, residual: Tensor | None = None
    ) -> SparseTensor:
        check_sparse("the input", x)
        features, weight, bias = autocast(x.features), self.weight, self.bias
        if features.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("a fused model has no gradient; call it under torch.no_grad()")
        if features.dtype != weight.dtype or features.device != weight.device:
            weight, bias = (parameter("weight", each, features) for each in (weight, bias))
        check_channels(features, self.in_channels)
        output, (table, _, mirrored) = self._rules(x, target)
        features = ops.fused_multiply(features, weight, bias, table, mirrored, residual, self.slope)
        return SparseTensor._trusted(features, output)

    def absorb(self, module: Any) -> bool:
        """Takes on the work of the module that follows it, if it can."""
        if self.slope is not None:
            return False
        if is_plain(module, rowwise.ReLU, torch.nn.ReLU, rowwise.LeakyReLU, torch.nn.LeakyReLU):
            self.slope = float(getattr(module, "negative_slope", 0))
            return True
        if is_plain(module, *_NORMS) and module.running_var is not None:
            if module.num_features != self.out_channels:
                return False  # It will say so when it is called.
            scale = (module.running_var.double() + module.eps).rsqrt()
            scale = scale if module.weight is None else scale * module.weight
            shift = (self.bias - module.running_mean.double()) * scale
            self.bias.copy_(shift if module.bias is None else shift + module.bias)
            self.weight.copy_(self.weight * scale.view(len(self.weight), -1, 1, 1))
            return True
        return is_plain(
            module, rowwise.Identity, torch.nn.Identity, rowwise.Dropout, torch.nn.Dropout
        )

    def train(self, mode: bool = True) -> "FusedConv":
        if mode:
            raise RuntimeError("a fused model cannot be trained; train the original, then fuse it")
        return super().train(mode)

    def extra_repr(self) -> str:
        return self._description + ("" if self.slope is None else f", slope={self.slope}")


def absorbing(conv: torch.nn.Module, *followers: torch.nn.Module) -> FusedConv | None:
    """A copy of a fused convolution that does the work of all the followers, if one can."""
    fused = copy.deepcopy(conv)
    return fused if isinstance(fused, FusedConv) and all(map(fused.absorb, followers)) else None


def _fused(module: Any) -> torch.nn.Module:
    """Children first, so that a container finds its convolutions ready to absorb."""
    kind = parametrize.type_before_parametrizations(module)
    if kind in _CONVOLUTIONS and is_plain(module, type(module)):
        has_multiplier = module.in_channels == module.groups != module.out_channels
        return module if has_multiplier and module.groups > 1 else FusedConv(module)
    for name, child in module._modules.items():
        module._modules[name] = child if child is None else _fused(child)
    if type(module).forward in (Sequential.forward, torch.nn.Sequential.forward):
        _fuse_run(module)
    return module._fused() if hasattr(type(module), "_fused") else module


def _fuse_run(run: torch.nn.Sequential) -> None:
    """What is absorbed leaves an `Identity`, so that indices and names stay as they were."""
    last = None
    for name, module in run._modules.items():
        if isinstance(last, FusedConv) and last.absorb(module):
            run._modules[name] = rowwise.Identity()
        elif isinstance(module, FusedConv):  # A copy, since another container may hold it too.
            last = run._modules[name] = copy.deepcopy(module)
        else:
            last = None


def _without_weights(conv: Any) -> Any:
    bare: Any = object.__new__(parametrize.type_before_parametrizations(conv))
    torch.nn.Module.__init__(bare)
    vars(bare).update({k: v for k, v in vars(conv).items() if not k.startswith("_")})
    return bare
