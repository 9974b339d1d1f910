"""The plans and the packed weights that a compiled model keeps between calls."""

import functools
import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..backends.interface import Activation
from ..backends.precision import EXACT
from ..functional.norm import Norm
from ..functional.product import AsOperands
from .executor import Plan
from .graph import Convolution, Graph, Node, Operation, Sum, Value
from .packing import Packing
from .planner import make_plan
from .precision import choose_precisions
from .preparing import Conditions
from .sources import Source
from .unplanned import convolve

_CALLS_PER_GENERATION = 16
_KEY = operator.attrgetter("key")


class Record(NamedTuple):
    """A traced operation. Two with equal keys can share a plan, whatever their numbers of rows."""

    key: tuple[Hashable, tuple[Value, ...]]  # what identifies the operation, and its inputs
    operation: Operation
    output: Value
    source: Source


class TracedPlans:
    """A plan for each graph that recent calls have recorded.

    A graph's key names its parameters by their ids, which its plan keeps in use. A plan that goes
    unused for a generation of calls is dropped, and with it any weight that only it had packed.

    Args:
        precision: for the layers that suit it, or None to leave each layer's own.
    """

    def __init__(self, precision: str | None) -> None:
        self.precision, self.rounds = precision, precision not in (None, EXACT)
        self._calls = 0
        self._recent: dict[Hashable, Any] = {}
        self._older: dict[Hashable, Any] = {}
        self._packings: weakref.WeakValueDictionary[Hashable, Packing] = (
            weakref.WeakValueDictionary()
        )

    def count_call(self) -> None:
        self._calls += 1
        if self._calls % _CALLS_PER_GENERATION == 0:
            self._older, self._recent = self._recent, {}

    def channels(self, as_operands: AsOperands, weight: Tensor) -> tuple[int, int]:
        """The inputs and outputs of a convolution."""
        key = as_operands, weight.shape
        if key not in self._recent:
            groups, outputs, inputs, _ = as_operands(weight.detach(), None)[0].shape
            self._recent[key] = groups * inputs, groups * outputs
        return self._recent[key]

    def plan(
        self,
        records: list[Record],
        outputs: tuple[Value, ...],
        conditions: Conditions,
        model: Module,
    ) -> Plan:
        key = conditions, outputs, *map(_KEY, records)
        plan = self._recent.get(key)
        if plan is None:
            plan = self._recent[key] = self._older.get(key)
        if plan is None or not plan.is_current():
            rounded = functools.cache(functools.partial(self._rounded_weights, model))
            plan = make_plan(
                Graph([self._node(each, rounded) for each in records], outputs), conditions
            )
            self._recent[key] = None if plan.guards is None else plan
        return plan

    def _node(self, record: Record, rounded: Callable[[], set[int]]) -> Node:
        (_, inputs), operation, output, _ = record
        call: Callable[..., Tensor]
        if isinstance(operation, Convolution):
            if operation.packing is None or self.precision is not None:
                operation = operation._replace(packing=self._packing(operation, rounded))
            call, name = functools.partial(_convolve, operation), "convolution"
        elif isinstance(operation, Norm):
            call, name = functools.partial(_normalize, operation), "batch norm"
        elif isinstance(operation, Activation):
            call, name = operation.apply, operation.name
        elif isinstance(operation, Sum):
            call, name = torch.add, "sum"
        else:
            call, name = _concatenate, "cat"
        return Node(operation, inputs, output, call, name)

    def _packing(self, convolution: Convolution, rounded: Callable[[], set[int]]) -> Packing:
        is_rounded = self.rounds and id(convolution.weight) in rounded()
        precision = self.precision if is_rounded and self.precision else EXACT
        key = id(convolution.weight), convolution.as_operands, precision
        return self._packings.setdefault(key, Packing(precision))

    def _rounded_weights(self, model: Module) -> set[int]:
        choices = choose_precisions(model, linear_too=True)
        return {id(choice.weight) for choice in choices if choice.reason is None}


def _convolve(convolution: Convolution, features: Tensor, rulebook: Any) -> Tensor:
    if convolution.is_linear:
        return torch.nn.functional.linear(features, convolution.weight, convolution.bias)
    return convolve(convolution, features, rulebook)


def _normalize(norm: Norm, features: Tensor) -> Tensor:
    return norm.compute(features)[0]


def _concatenate(*parts: Tensor) -> Tensor:
    return torch.cat(parts, 1)
