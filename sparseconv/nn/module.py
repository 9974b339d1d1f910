"""The bases of sparse modules, and how a container tells one from a plain module."""

from typing import Any

import torch

from .. import checks
from ..tensor import SparseTensor


class SparseModule(torch.nn.Module):
    """A module that takes a `SparseTensor`.

    A container hands the whole tensor to a module that is or holds one of these, and only the
    features to any other. So subclass this if your module has no sparse layer inside it.
    """


class Windowed(SparseModule):
    """A family of layers. `class Conv3d(_Conv, dimensions=3)` makes one member of it."""

    dimensions: int
    _members: dict[int, Any]

    def __init_subclass__(cls, dimensions: int | None = None) -> None:
        super().__init_subclass__()
        if dimensions is None:
            cls._members = {}
        else:
            family: Any = cls.__base__
            family._members[dimensions] = cls
            cls.dimensions, cls.__doc__ = dimensions, family.__doc__

    @classmethod
    def _in(cls, dimensions: int) -> Any:
        """The family's member for a number of dimensions."""
        return cls._members[checks.integer("dimensions", dimensions, 1, len(cls._members))]


def call(module: torch.nn.Module, x: Any) -> Any:
    """`module(x)`, with a plain row-wise module applied to a sparse tensor's features."""
    if not isinstance(x, SparseTensor) or _is_sparse(module):
        return module(x)
    return x.with_features(module(x.features))


def _is_sparse(module: torch.nn.Module) -> bool:
    return isinstance(module, SparseModule) or any(map(_is_sparse, module.children()))
