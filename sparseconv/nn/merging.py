"""The one place that decides which layers run as one step, in training and in inference.

A *step* is a convolution, a batch norm, a residual sum and an activation, in that order, with any
of them left out but not both of the first two. It reads and writes the features once. In a step
that needs a derivative or a batch's statistics, the convolution runs first and by itself.

Containers and blocks describe themselves with the records of `roles`, and call `run`. It puts off
each layer's arithmetic for as long as the next can join it. Before it calls a layer that has no
role it finishes all that it has put off, so no other code can tell that anything was.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..backends import placement
from ..backends.precision import EXACT
from ..functional.combine import cat_for
from ..functional.norm import Activation, Norm
from ..functional.product import Product
from ..handover import Handover
from ..ops import Recipe
from ..ops.registry import needs_derivative
from ..tensor import SparseTensor
from ..torch_private import in_forward_mode
from .roles import (
    LIBRARIES,
    Branches,
    Chain,
    Convolution,
    Given,
    Role,
    RowRule,
    Sum,
    Unchanged,
    role_of,
)

_STRUCTURES = Chain, Branches, Sum, Convolution  # Such an item is its own role.


def run(chain: Chain, x: Any) -> Any:
    """What calling each of the chain's layers in turn would give."""
    runner = _Runner(x)
    runner.take(chain.items, chain.row_rule)
    return runner.result()


def run_joined(layer: Module, tensors: list[SparseTensor]) -> Any:
    """`layer(cat(tensors))`, for a sparse layer."""
    runner = _Runner(tensors[0])
    runner.handover = runner.handover_to(layer, None, tensors[0].features)
    runner.x = cat_for(tensors, runner.handover)
    runner.take([layer], None)
    return runner.result()


class _Runner:
    """A value on its way through layers, and the step that has been put off on it.

    While there is a `product`, `x` is on the output's sites but holds the input's features. If a
    `handover` has words, they are for the convolutions that come next.
    """

    def __init__(self, x: Any, handover: Handover | None = None) -> None:
        self.x, self.kind, self.handover = x, type(x), handover
        self.has_called = False  # whether it or a branch of it has called a layer
        self.product: Any = None
        self.norm: Norm | None = None
        self.residual: Tensor | None = None
        self.activation: Activation | None = None
        self.branches: list[_Runner] = []  # If there are two, the value is the list of theirs.

    def take(self, items: Iterable[Any], row_rule: RowRule | None) -> None:
        """Passes the value through the items of a chain."""
        for item in list(items):  # A hook may change its container.
            role, on_rows = self._role(item, row_rule)
            if type(role) is Chain:
                self.take(role.items, role.row_rule)
            elif type(role) is Branches:
                self._fork(role)
            elif role is not None and self._joins(role):
                self._note(item)
            else:
                self._call(item, on_rows)

    def result(self) -> Any:
        self._finish()
        self._drop_handover()
        return self.x

    # The rules.

    def _role(self, item: Any, row_rule: RowRule | None) -> tuple[Role | None, RowRule | None]:
        """An item's role on the value, and the container's rule if that is to apply to it."""
        if type(item) in _STRUCTURES:
            return item, None
        if type(item) is Given:
            role = role_of(item.layer, self.kind)
            if not isinstance(role, Convolution):
                return None, None
            return role._replace(prepare=functools.partial(role.prepare, **item.options)), None
        if row_rule and issubclass(self.kind, row_rule.tensor) and row_rule.applies_to(item):
            return role_of(item, Tensor), row_rule
        return role_of(item, self.kind), None

    def _joins(self, role: Role) -> bool:
        """Adds a layer to the step, or begins the next step with it. False if it must be called."""
        if isinstance(role, Sum):
            return self._joins_branches(role)
        if self.kind not in LIBRARIES:
            return False
        if isinstance(role, Convolution):
            self._convolve(role)
            return True
        if isinstance(role, Norm):
            if self.norm is not None or not self._awaits_sum():
                self._finish()
            if not self._suits(role):
                return False
            self.norm, self.activation = role, role.activation
            return True
        if self.product is None and self.norm is None:
            return False
        if isinstance(role, Activation) and self.activation is None:
            self.activation = role
            return True
        return isinstance(role, Unchanged)

    def _awaits_sum(self) -> bool:
        has_begun = self.product is not None or self.norm is not None
        return has_begun and self.residual is None and self.activation is None

    def _fork(self, role: Branches) -> None:
        """Runs two branches. The first's last step waits for the second, if that is harmless."""
        first, second = self._branches(role)
        self.x, self.kind, self.handover = None, list, None
        first.take(role.items[:1], role.row_rule)
        if first.branches or not second._only_reads(role.items[1], role.row_rule, first.norm):
            first._finish()
        if first.has_called and second.handover and not second.handover.is_instead_of_numbers():
            second.handover = None  # That layer may have changed the numbers since.
        second.take(role.items[1:], role.row_rule)
        self.has_called |= first.has_called or second.has_called
        self.branches = [first, second]

    def _only_reads(self, item: Any, row_rule: RowRule | None, waiting: Norm | None) -> bool:
        """Whether an item is sure to change neither its input nor a waiting norm's statistics."""
        role, _ = self._role(item, row_rule)
        if isinstance(role, Chain):
            return all(self._only_reads(each, role.row_rule, waiting) for each in role.items)
        if isinstance(role, Norm):
            return waiting is None or role.running_mean is not waiting.running_mean
        return isinstance(role, (Convolution, Unchanged))

    def handover_to(self, item: Any, row_rule: RowRule | None, like: Tensor) -> Handover | None:
        """For features like these, if an item begins with a convolution that rounds them."""
        role, _ = self._role(item, row_rule)
        if isinstance(role, Chain):
            return next(
                (self.handover_to(first, role.row_rule, like) for first in role.items), None
            )
        if isinstance(role, Branches):
            first = self.handover_to(role.items[0], role.row_rule, like)
            second = first and self.handover_to(role.items[1], role.row_rule, like)
            return first and first.shared_with(second)
        reader = role.reader(like) if isinstance(role, Convolution) else None
        return reader and Handover([reader], not reader.reads_numbers)

    def _joins_branches(self, role: Sum) -> bool:
        """Makes one branch's result the residual of the other's step."""
        if not self.branches or any(each.kind is not role.tensor for each in self.branches):
            return False
        first, second = self.branches
        taker, giver = (first, second) if first._awaits_sum() else (second, first)
        # A sum in place changes the first's features, which others may hold once they exist.
        if not taker._awaits_sum() or (role.inplace and taker is second):
            return False
        if not taker._adds(giver, first):
            return False
        self.x, self.kind, self.branches = taker.x, taker.kind, []
        self.product, self.norm, self.residual = taker.product, taker.norm, taker.residual
        return True

    # The work on tensors. `_Outline` replaces all of it.

    def _note(self, item: Any) -> None:
        """Told of each item that has joined a step."""

    def _branches(self, role: Branches) -> tuple["_Runner", "_Runner"]:
        self._finish(role)
        return _Runner(self.x, self.handover), _Runner(self.x, self.handover)

    def _call(self, item: Any, on_rows: RowRule | None) -> None:
        x, self.has_called = self.result(), True
        if on_rows is not None:
            self.x = on_rows.apply(item, x)
        elif isinstance(item, Given):
            self.x = item.layer(x, **item.options)
        else:
            self.x = item.add(x) if isinstance(item, Sum) else item(x)
        self.kind = type(self.x)

    def _convolve(self, role: Convolution) -> None:
        """Only this convolution sees the last step's result, so it may keep that step's recipe."""
        library, recipe = LIBRARIES[self.kind], self._finish(role)
        given = library.features(self.x)
        work, self.x = role.prepare(self.x)
        if isinstance(work, Product):
            is_given = work.features is given
            if work.takes_epilogue():
                self.product = self._with_words(work) if is_given else work
                self._drop_handover()
                return
            work = work.compute(recipe if is_given else None)
        self._drop_handover()
        self.x = library.with_features(self.x, work)

    def _with_words(self, product: Product) -> Product:
        words = None if self.handover is None else self.handover.words_for(product.weight_cache)
        if words is None:
            return product
        self.handover = None
        return product._replace(words=words)

    def _drop_handover(self) -> None:
        """For when the numbers are read. Only a hook that changes a layer can have lost them."""
        if self.handover is not None and self.handover.is_instead_of_numbers():
            raise RuntimeError("a layer of this fused model was changed while its block ran")
        self.handover = None

    def _rows(self) -> tuple[Any, Any]:
        """The shape of the step's result so far, and a tensor of its type and device."""
        if self.product is not None:
            return self.product.result_shape(), self.product.features
        features = LIBRARIES[self.kind].features(self.x)
        return features.shape if isinstance(features, Tensor) else (), features

    def _suits(self, norm: Norm) -> bool:
        return norm.suits(*self._rows()) and not (norm.by_batch and in_forward_mode())

    def _adds(self, other: "_Runner", first: "_Runner") -> bool:
        """Takes the other's result as the residual, if it is like this step's in every way."""
        library = LIBRARIES[self.kind]
        residual, (shape, like) = library.features(other.result()), self._rows()
        if not (isinstance(residual, Tensor) and library.adds_by_row(self.x, other.x)):
            return False
        # A compiled graph may not compare counts of rows. There the kernel does.
        axes = slice(1 if torch.compiler.is_compiling() else 0, None)
        is_alike = residual.dtype == like.dtype and residual.device == like.device
        if not is_alike or tuple(residual.shape[axes]) != tuple(shape[axes]):
            return False
        self.x, self.residual = library.with_features(first.x, library.features(self.x)), residual
        return True

    def _finish(self, next_role: Role | None = None) -> Recipe | None:
        """Does what was put off. If a norm made the result, it may return how."""
        if self.branches:
            self.x, self.branches = [each.result() for each in self.branches], []
        product, norm = self.product, self.norm
        residual, activation = self.residual, self.activation
        if product is None and norm is None:
            return None
        self.product = self.norm = self.residual = self.activation = None
        self._drop_handover()
        library, recipe = LIBRARIES[self.kind], None
        is_final = (norm is None or norm.is_fixed()) and not needs_derivative(residual)
        if product is not None and is_final:
            fixed = None if norm is None else norm.fixed()
            slope = None if activation is None else activation.slope
            rounds = next_role is not None and product.precision != EXACT
            if rounds and placement.takes_words(product.features, product.precision):
                self.handover = self.handover_to(next_role, None, product.features)
            features = product.with_epilogue(fixed, residual, slope, self.handover)
        elif norm is not None:
            features = library.features(self.x) if product is None else product.compute()
            features, recipe = norm.apply(features, residual, activation)
        else:
            features = product.compute()
            features = features if residual is None else features + residual
            features = features if activation is None else activation.apply(features)
        self.x = library.with_features(self.x, features)
        return recipe


def outline(chain: Chain, kind: type) -> Iterator[list[Any]]:
    """The items of each step that begins with a convolution, for inference on this type of tensor.

    It follows the rules of `run` with no tensor, taking every width and set of sites to fit.
    """
    sketch = _Outline(kind, [])
    sketch.take(chain.items, chain.row_rule)
    return iter(sketch.steps)


class _Outline(_Runner):
    """A runner whose `product` is the list of the items in its step."""

    def __init__(self, kind: type, steps: list[list[Any]]) -> None:
        super().__init__(None)
        self.kind = self.tensor = kind
        self.steps = steps

    def _note(self, item: Any) -> None:
        if self.product is not None and not (self.norm is not None and self.norm.by_batch):
            self.product.append(item.layer if isinstance(item, Given) else item)

    def _branches(self, role: Branches) -> tuple["_Outline", "_Outline"]:
        self._finish()
        return _Outline(self.tensor, self.steps), _Outline(self.tensor, self.steps)

    def _call(self, item: Module, on_rows: RowRule | None) -> None:
        self._finish()

    def _convolve(self, role: Convolution) -> None:
        self._finish()
        self.product = []
        self.steps.append(self.product)

    def _suits(self, norm: Norm) -> bool:
        return True

    def _adds(self, other: _Runner, first: _Runner) -> bool:
        self.residual = torch.empty(0)
        return True

    def _finish(self, next_role: Role | None = None) -> None:
        self.product = self.norm = self.residual = self.activation = None
        self.kind, self.branches = self.tensor, []
