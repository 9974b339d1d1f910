"""Modules that arrange other modules, and the tables that merge their branches."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .. import functional
from ..functional.windowed import Target
from ..fusion.builders import WithTarget, parallel, sequential
from ..fusion.graph import Sum
from ..fusion.modules import run
from ..fusion.roles import Composite, declare
from ..tensor import SparseTensor
from .convolution import OffsetConv
from .module import ON_FEATURES, SparseModule, Windowed


class Sequential(torch.nn.Sequential, SparseModule):
    """Runs modules in turn. A plain row-wise torch module is applied to the features.

    Called with `target=`, it gives that to the one layer in it that changes the level or, if none
    does, to the one that takes a target.
    """

    def forward(self, x: Any, *others: Any, target: Target = None) -> Any:
        if others:
            raise TypeError(
                f"Sequential passes on one input, but was given {1 + len(others)}; give a target "
                "as target=, and for other arguments write a module of your own"
            )
        if target is None:
            return run(self, sequential(self, ON_FEATURES), x)
        return run(
            self,
            Composite(WithTarget(_position_of_target(self), ON_FEATURES), tuple(self)),
            x,
            target,
        )


def _position_of_target(layers: Sequential) -> int:
    """That of the layer which is to be given it, or of the container that holds that layer."""
    takers = list(_takers(layers, ()))
    # A module of the user's own has a target for a reason, so it counts as changing the level.
    strided = [(path, layer) for path, layer in takers if not _keeps_level(layer)]
    if not strided and (hidden := _strided_within(layers)):
        raise ValueError(
            f"target= cannot reach the layer that changes the level, {hidden[0]}, since only "
            "sparseconv's own Sequential passes it on; use that, or call the layer apart"
        )
    chosen = strided or takers
    if len(chosen) != 1:
        names = " and ".join(f"{type(layer).__name__} at {list(path)}" for path, layer in chosen)
        raise ValueError(
            f"target= is ambiguous, since it could be for {names}; call those layers apart"
            if chosen
            else "no layer of this Sequential takes a target, as a transposed or strided one does"
        )
    return chosen[0][0][0]


def _takers(layers: Sequential, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    """The layers that have a `target` argument, each with its places in the nested containers."""
    for place, layer in enumerate(layers):
        if isinstance(layer, Sequential) and type(layer).forward is Sequential.forward:
            yield from _takers(layer, (*path, place))
        elif "target" in inspect.signature(type(layer).forward).parameters:
            yield (*path, place), layer


def _strided_within(layers: Sequential) -> list[str]:
    return [
        f"{type(layer).__name__} at {name!r}"
        for name, layer in layers.named_modules()
        if isinstance(layer, (Windowed, OffsetConv)) and not _keeps_level(layer)
    ]


def _keeps_level(layer: Any) -> bool:
    return isinstance(layer, (Windowed, OffsetConv)) and max(layer.stride) == 1


class ConcatTable(torch.nn.Sequential, SparseModule):
    """Gives one input to every branch, and returns the list of their outputs."""

    def forward(self, x: Any) -> list[Any]:
        return [ON_FEATURES.call(branch, x) for branch in self]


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


declare([Sequential], lambda layers: sequential(layers, ON_FEATURES))
declare([ConcatTable], lambda table: parallel(table, ON_FEATURES))
declare([CAddTable], lambda table: Sum(table.inplace), takes=(SparseTensor,))
