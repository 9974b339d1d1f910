"""What a layer says that it is, so that `merging` can decide what runs as one step.

A class is declared once, with a function from one of its layers to that layer's *role*: one of the
records here, or a `Norm` or an `Activation`. A layer with no role is simply called.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..functional.norm import Activation, Norm
from ..functional.product import Product
from ..handover import Reader
from ..torch_private import is_call_watched


class Library(NamedTuple):
    """How to handle one type of sparse tensor: ours, or a drop-in's."""

    tensor: type
    features: Callable[[Any], Tensor]
    with_features: Callable[[Any, Tensor], Any]
    # Whether the library's sum of two tensors is their features added row to row.
    adds_by_row: Callable[[Any, Any], bool]


class RowRule(NamedTuple):
    """How a container gives only the features to a plain torch module."""

    tensor: type  # the sparse tensors that it does this for
    applies_to: Callable[[Module], bool]
    apply: Callable[[Module, Any], Any]


class Convolution(NamedTuple):
    """`prepare(x)` finds the output sites, and leaves the arithmetic for later if it can.

    It returns that `Product`, or else the finished features, and a new tensor on the output sites
    that still holds the features of `x`.

    `reader(like)` describes the layer if it can take words in place of features like those.
    """

    prepare: Callable[..., tuple[Product | Tensor, Any]]
    reader: Callable[[Tensor], Reader | None]


class Unchanged:
    """Returns its input's values, as dropout does outside training."""


class Chain(NamedTuple):
    """Runs items in turn. An item is a module, a `Chain`, `Branches`, a `Sum` or a `Given`."""

    items: Iterable[Any]
    row_rule: RowRule | None = None


class Branches(NamedTuple):
    """Gives one input to two items, and returns the list of their outputs."""

    items: Sequence[Any]
    row_rule: RowRule | None = None


class Sum(NamedTuple):
    """Adds a list of tensors, as `add` does."""

    tensor: type
    add: Callable[[list[Any]], Any]
    inplace: bool = False  # whether it changes the first


class Given(NamedTuple):
    """A module with the keyword arguments to call it with."""

    layer: Module
    options: dict[str, Any]


Role = Convolution | Norm | Activation | Unchanged | Chain | Branches | Sum


class Declaration(NamedTuple):
    describe: Callable[[Any], Role | None]
    takes: tuple[type, ...] | None  # the types of input that the role holds for; None if any sparse
    forward: Callable[..., Any]  # the class's own, in case something replaces it


LIBRARIES: dict[type, Library] = {}
DECLARATIONS: dict[type, Declaration] = {}


def declare_library(library: Library) -> None:
    LIBRARIES[library.tensor] = library


def declare(
    kinds: Iterable[type[Module]],
    describe: Callable[[Any], Role | None],
    takes: tuple[type, ...] | None,
) -> None:
    """Gives these classes a role. A subclass may compute something else, so it inherits none."""
    for kind in kinds:
        DECLARATIONS[kind] = Declaration(describe, takes, kind.forward)


def role_of(layer: Module, given: type) -> Role | None:
    """A layer's role on an input of this type, provided that nothing would miss its being called.

    Its hooks would, and so would a `forward` that has been put in place of its own.
    """
    kind = type(layer)
    declared = DECLARATIONS.get(kind)
    if declared is None or kind.forward is not declared.forward or is_call_watched(layer):
        return None
    if "forward" in layer.__dict__ and not isinstance(layer.forward, SameForward):
        return None
    is_taken = given in LIBRARIES if declared.takes is None else given in declared.takes
    return declared.describe(layer) if is_taken else None


class SameForward(functools.partial[Any]):
    """A `forward` that `fuse` gives to one of torch's own modules: quicker, with equal values."""


def branches(table: Iterable[Module], row_rule: RowRule | None = None) -> Branches | None:
    """The role of a table of branches. Only two can end in a residual sum."""
    items = list(table)
    return Branches(items, row_rule) if len(items) == 2 else None


declare([torch.nn.Sequential], Chain, takes=None)
