"""Modules that arrange other modules, and the tables that merge their branches."""

from collections.abc import Iterable
from typing import Any

import torch

from .. import functional
from ..tensor import SparseTensor
from .merging import run
from .module import ON_FEATURES, SparseModule, call
from .roles import Chain, Sum, branches, declare


class Sequential(torch.nn.Sequential, SparseModule):
    """Runs modules in turn. A plain row-wise torch module is applied to the features."""

    def forward(self, x: Any) -> Any:
        return run(Chain(self, ON_FEATURES), x)


class ConcatTable(torch.nn.Sequential, SparseModule):
    """Gives one input to every branch, and returns the list of their outputs."""

    def forward(self, x: Any) -> list[Any]:
        return [call(branch, x) for branch in self]


class CAddTable(SparseModule):
    """Sums a list of tensors on the same sites.

    The first is the widest, and gives the result its metadata. A narrower one adds into the
    leading channels.

    Args:
        inplace: accumulate into the first input's features and return that input. A residual link
            must then go second.
    """

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, tensors: Iterable[SparseTensor]) -> SparseTensor:
        return functional.add_table(tensors, self.inplace)

    def extra_repr(self) -> str:
        return "inplace=True" if self.inplace else ""


class JoinTable(SparseModule):
    """Joins the channels of a list of tensors on the same sites."""

    def forward(self, tensors: Iterable[SparseTensor]) -> SparseTensor:
        return functional.cat(tensors)


declare([Sequential], lambda layers: Chain(layers, ON_FEATURES), takes=(SparseTensor,))
declare([ConcatTable], lambda table: branches(table, ON_FEATURES), takes=(SparseTensor,))
declare([CAddTable], lambda table: Sum(SparseTensor, table, table.inplace), takes=(list,))
