"""A convolution for inference, with the layers that follow it folded in."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.utils import parametrize

from .. import ops
from ..functional.convolution import as_filters, check_channels, parameter
from ..functional.windowed import Target
from ..ops.registry import autocast
from ..tensor import SparseTensor, check_sparse
from . import rowwise
from .module import SparseModule, is_plain
from .sync import NORMS


class FusedConv(SparseModule):
    """A convolution, then perhaps a residual added, then perhaps an activation."""

    weight: Tensor  # [groups, outputs, inputs, taps]
    bias: Tensor
    in_channels: int
    out_channels: int
    _rules: Any

    def __init__(self, conv: Any) -> None:
        super().__init__()
        filters = as_filters(conv.weight, conv.groups, conv.transposed)
        self.register_buffer("weight", filters.clone(memory_format=torch.contiguous_format))
        bias = filters.new_zeros(conv.out_channels) if conv.bias is None else conv.bias.clone()
        self.register_buffer("bias", bias)
        self.slope: float | None = None  # of the activation, below zero
        self._description = f"{type(conv).__name__}({conv.extra_repr()})"
        bare = _without_weights(conv)
        vars(self).update(_settings(conv), _rules=bare._rules, output_shape=bare.output_shape)
        # In a `Sequential`: the next layers, and a convolution that does their work too.
        self.followers: tuple[torch.nn.Module, ...] = ()
        self.merged: FusedConv | None = None

    def forward(
        self, x: SparseTensor, target: Target = None, residual: Tensor | None = None
    ) -> SparseTensor:
        check_sparse("the input", x)
        features, weight, bias = autocast(x.features), self.weight, self.bias
        if self.training:
            raise RuntimeError("a fused model cannot be trained; train the original, then fuse it")
        if (features.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0:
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
        if is_plain(module, *NORMS) and module.running_var is not None:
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

    def merged_with(self, rest: list[torch.nn.Module]) -> "FusedConv | None":
        """`merged`, if the layers that it stands for are still the next ones."""
        if len(rest) < len(self.followers) or not is_plain(self, FusedConv):
            return None
        pairs = zip(rest, self.followers, strict=False)
        return self.merged if all(a is b and is_plain(a, type(a)) for a, b in pairs) else None

    def extra_repr(self) -> str:
        return self._description + ("" if self.slope is None else f", slope={self.slope}")


def absorbing(conv: torch.nn.Module, *followers: torch.nn.Module) -> FusedConv | None:
    """A copy of a fused convolution that does the work of all the followers, if one can."""
    if isinstance(conv, FusedConv) and conv.merged is not None:
        return None
    fused = copy.deepcopy(conv)
    return fused if isinstance(fused, FusedConv) and all(map(fused.absorb, followers)) else None


def _without_weights(conv: Any) -> Any:
    bare: Any = object.__new__(parametrize.type_before_parametrizations(conv))
    torch.nn.Module.__init__(bare)
    vars(bare).update(_settings(conv))
    return bare


def _settings(conv: torch.nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(conv).items() if not name.startswith("_")}
