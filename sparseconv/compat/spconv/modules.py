"""The base of spconv's layers, its container, and the layers that only pass features on."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...nn.module import is_plain
from ...nn.norm import normalize_by
from ..unsupported import leaving_out
from .core import SparseConvTensor

__all__ = [
    "Identity",
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "ToDense",
    "is_sparse_conv",
    "is_spconv_module",
]
__getattr__ = leaving_out(
    "spconv.modules", "PrintCurrentTime", "PrintTensorMeta", "assign_name_for_sparse_modules"
)


class SparseModule(torch.nn.Module):
    """A module to which `SparseSequential` gives the whole tensor, and not just its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


class SparseSequential(SparseModule):
    """Runs modules in turn: given by position, in an `OrderedDict`, or by keyword.

    A plain torch module is applied to the features, or skipped if there are no rows.
    """

    def __init__(self, *args: Any, **kwargs: torch.nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], OrderedDict)
        named = args[0].items() if is_named else ((None, module) for module in args)
        for name, module in (*named, *kwargs.items()):
            if name in self._modules:
                raise ValueError(f"two modules are named {name!r}")
            SparseSequential.add(self, module, name)  # A subclass may have an `add` of its own.

    def add(self, module: torch.nn.Module, name: str | None = None) -> None:
        if name is None:
            name = str(len(self._modules))
            if name in self._modules:
                raise KeyError(f"a module is already named {name!r}; give this one a name")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, idx: int) -> Any:
        return list(self._modules.values())[idx]

    def forward(self, input: Any) -> Any:
        modules: list[Any] = list(self._modules.values())
        while modules:
            module = modules.pop(0)
            if is_spconv_module(module) or not isinstance(input, SparseConvTensor):
                input = module(input)
            elif input.indices.shape[0] == 0:
                continue
            elif modules and _can_merge(module, modules[0], input.features):
                del modules[0]  # The core's norm is torch's, with the ReLU in the same pass.
                input = input.replace_feature(normalize_by(module, input.features, None, True))
            else:
                input = input.replace_feature(module(input.features))
        return input


def _can_merge(norm: torch.nn.Module, relu: torch.nn.Module, features: Tensor) -> bool:
    usual = is_plain(norm, torch.nn.BatchNorm1d) and is_plain(relu, torch.nn.ReLU)
    return usual and features.ndim == 2


class _OnFeatures(torch.nn.Module):
    """Put before a torch module among the bases, this lets it take a sparse tensor too."""

    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, torch.nn.BatchNorm1d): ...


class SparseSyncBatchNorm(_OnFeatures, torch.nn.SyncBatchNorm): ...


class SparseReLU(_OnFeatures, torch.nn.ReLU): ...


class SparseIdentity(_OnFeatures, torch.nn.Identity): ...


class Identity(torch.nn.Identity):
    def input_spatial_size(self, out_size: Any) -> Any:
        return out_size


class ToDense(SparseModule):
    """Gives [B, C, *space]."""

    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    """Drops the tensor's `grid`."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


def is_spconv_module(module: object) -> bool:
    """Whether a container is to give it the whole tensor."""
    return isinstance(module, (SparseModule, SparseBatchNorm, SparseReLU))


def is_sparse_conv(module: object) -> bool:
    from .conv import SparseConvolution  # Here, since it is built on this module.

    return isinstance(module, SparseConvolution)
