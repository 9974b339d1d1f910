"""Branches, and the layers that merge them."""

from collections.abc import Sequence
from typing import Any

import torch

from ...fusion.builders import parallel
from ...fusion.graph import Sum
from ...fusion.roles import declare
from ...torch_private import children_by_name
from .core import SparseConvTensor
from .functional import check_alike, sparse_add
from .modules import SparseModule

__all__ = ["AddTable", "AddTableMisaligned", "ConcatTable", "JoinTable"]


class ConcatTable(SparseModule):
    """Gives one input to every branch, and returns the list of their outputs."""

    def add(self, module: torch.nn.Module) -> "ConcatTable":
        self.add_module(str(len(children_by_name(self))), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [branch(input) for branch in children_by_name(self).values()]


class JoinTable(SparseModule):
    """Joins channels, row to row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        check_alike(input, "spatial_shape", "batch_size", "rows")
        return input[0].replace_feature(torch.cat([x.features for x in input], 1))


class AddTable(SparseModule):
    """Adds row to row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        check_alike(input, "spatial_shape", "batch_size", "rows", "channels")
        return sum(input[1:], input[0].shadow_copy())


class AddTableMisaligned(SparseModule):
    """Adds on the union of the sites."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


declare([ConcatTable], lambda table: parallel(children_by_name(table).values()))
declare([AddTable], lambda _: Sum(), takes=(SparseConvTensor,))
