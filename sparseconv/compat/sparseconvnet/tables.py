"""Containers, and the tables that merge their branches row by row."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ... import checks, functional
from ...fusion.builders import parallel, sequential
from ...fusion.graph import Sum
from ...fusion.modules import run
from ...fusion.roles import declare
from ...models.checkpointing import run_stage
from ..unsupported import left_out
from .tensor import Layer, SparseConvNetTensor, features_of, to_native, with_features

_Self = TypeVar("_Self", bound="_Container")


class _Container(torch.nn.Sequential):
    def add(self: _Self, module: torch.nn.Module) -> _Self:
        return self.append(module)


class Sequential(_Container):
    """Runs modules in turn. Each is given the whole tensor, whatever kind of module it is."""

    def forward(self, input: Any) -> Any:
        return run(self, sequential(self), input)

    def input_spatial_size(self, out_size: Tensor) -> Tensor:
        """The spatial size of the input that gives an output of `out_size`."""
        modules: list[Any] = list(self)
        for module in reversed(modules):
            out_size = module.input_spatial_size(out_size)
        return out_size

    reweight, rebias = left_out("Sequential.reweight"), left_out("Sequential.rebias")

    def __add__(self, other: torch.nn.Sequential) -> "Sequential":
        return Sequential(*self, *other)


class CheckpointedSequential(Sequential):
    """Saves memory by running again in the backward pass."""

    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvNetTensor):  # Its fields may be assigned in the meantime.
            input = with_features(input, input.features)
        return run_stage(Sequential(*self), True, input)


class ConcatTable(_Container):
    """Gives one input to every branch, and returns the list of their outputs."""

    def forward(self, input: Any) -> list[Any]:
        return [branch(input) for branch in self]

    def input_spatial_size(self, out_size: Tensor) -> Tensor:
        first: Any = self[0]
        return first.input_spatial_size(out_size)


class AddTable(Layer):
    """Sums a list of tensors."""

    def forward(self, input: Sequence[SparseConvNetTensor]) -> SparseConvNetTensor:
        return add_feature_planes(input)


class JoinTable(Layer):
    """Joins the channels of a list of tensors."""

    def forward(self, input: Sequence[SparseConvNetTensor]) -> SparseConvNetTensor:
        return concatenate_feature_planes(input)


def add_feature_planes(input: Sequence[SparseConvNetTensor]) -> SparseConvNetTensor:
    first, *others = _table(input)
    return with_features(input[0], sum(others, first) if others else first.clone())


def concatenate_feature_planes(input: Sequence[SparseConvNetTensor]) -> SparseConvNetTensor:
    parts, x = _table(input), to_native(input[0])
    return with_features(input[0], functional.cat(map(x.with_features, parts)).features)


def _table(tensors: Sequence[SparseConvNetTensor]) -> list[Tensor]:
    if isinstance(tensors, SparseConvNetTensor) or not tensors:
        raise TypeError("a table takes a list of one or more tensors, as ConcatTable gives")
    parts = [features_of(x) for x in tensors]
    for position, part in enumerate(parts[1:], 1):
        checks.same_rows(f"input {position}", part, "input 0", parts[0])
    return parts


declare([Sequential], sequential)
declare([ConcatTable], parallel)
declare([AddTable], lambda _: Sum(), takes=(SparseConvNetTensor,))
