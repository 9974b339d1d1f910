"""What a compiled model keeps between calls: its checked layers, plans and packed weights."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, final

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ...backends.interface import Activation
from ...backends.precision import EXACT
from ...functional.norm import Norm
from ...functional.product import linear_operands
from ...ops.registry import autocast_type
from ...torch_private import no_torch_functions
from ..executor import Plan
from ..graph import Concatenation, Convolution, Elementwise, Graph, Node, Sum, Value
from ..packing import Packing
from ..planner import make_plan
from ..precision import choose_precisions
from ..preparing import Conditions
from ..unplanned import convolve
from ..weight_edits import VersionedParameter
from .sources import Source, users_line

_CALLS_PER_GENERATION = 32
_PARAMETERS = Parameter, VersionedParameter
_MISFIT = "its input does not fit it"


@final
@dataclasses.dataclass(frozen=True, eq=False)
class LayerCall:
    """A convolution or a norm that has been checked against one kind of input.

    Attributes:
        channels, dtype: of its result.
        statistics: by id, each of a norm's running statistics, and whether the norm updates it.
        source: the line that first called it.
    """

    operation: Convolution | Norm
    channels: int
    dtype: torch.dtype
    statistics: dict[int, bool]
    source: Source


Traced = LayerCall | Activation | Elementwise | Sum | Concatenation
# An operation and its inputs. Equal graphs of these share a plan, whatever their numbers of rows.
Record = tuple[Traced, tuple[Value, ...]]


class _Generations(dict[Hashable, Any]):
    """A cache that forgets what goes unused for a generation. It gives None for a missing key."""

    def __init__(self) -> None:
        self._older: dict[Hashable, Any] = {}

    def __missing__(self, key: Hashable) -> Any:
        return self.setdefault(key, self._older[key]) if key in self._older else None

    def start_generation(self) -> None:
        self._older = dict(self)
        self.clear()


class TracedPlans:
    """Keys name tensors by their ids, which the cached values keep in use.

    Args:
        precision: for the layers that suit it, or None to leave each layer's own.
    """

    def __init__(self, precision: str | None) -> None:
        self.precision, self.rounds = precision, precision not in (None, EXACT)
        self._calls, self._known = 0, _Generations()
        self._packings: weakref.WeakValueDictionary[Hashable, Packing]
        self._packings = weakref.WeakValueDictionary()  # Each lives as long as a plan has it.

    def count_call(self) -> None:
        self._calls += 1
        if self._calls % _CALLS_PER_GENERATION == 0:
            self._known.start_generation()

    def convolution(self, fields: tuple[Any, ...], given: tuple[Any, ...]) -> LayerCall | str:
        """`given` describes the input. The result is the reason if the call cannot be recorded."""
        weight, bias, as_operands, packing = fields
        if type(weight) not in _PARAMETERS or not (bias is None or type(bias) in _PARAMETERS):
            return "its weight or bias is computed on each call"
        key = (
            *map(id, fields[:2]),
            as_operands,
            packing,
            weight.shape,
            weight.dtype,
            weight.device,
            given,
        )
        call = self._known[key]
        if call is None:
            groups, outputs, inputs, _ = as_operands(weight.detach(), None)[0].shape
            like, dtype = weight.new_empty(0, dtype=given[1]), autocast_type(weight)
            if (given[0], autocast_type(like), given[2]) != (
                (groups * inputs,),
                dtype,
                weight.device,
            ):
                return _MISFIT
            operation = Convolution(*fields)._replace(is_linear=as_operands is linear_operands)
            call = self._known[key] = LayerCall(
                operation, groups * outputs, dtype, {}, users_line()
            )
        return call

    def norm(self, norm: Norm, given: tuple[Any, ...]) -> LayerCall | str:
        """As `convolution`."""
        channels, mean, variance, weight, bias, *settings, batches = norm
        tensors = mean, variance, weight, bias, batches
        key = *map(id, tensors), channels, *settings, given
        call = self._known[key]
        if call is None:
            if not {type(each) for each in tensors} <= {*_PARAMETERS, Tensor, type(None)}:
                return "its parameters are not plain tensors"
            with no_torch_functions():
                suits = norm.suits((0, *given[0]), *given[1:])
                is_lasting = all(each is None or each.is_leaf for each in tensors)
            if not suits:
                return _MISFIT
            kept = [each for each in (mean, variance, batches) if each is not None]
            statistics = dict.fromkeys(map(id, kept), norm.by_batch)
            call = LayerCall(norm, channels, given[1], statistics, users_line())
            if is_lasting:  # A computed tensor holds its graph.
                self._known[key] = call
        return call

    def plan(
        self,
        records: dict[Value, Record],
        outputs: tuple[Value, ...],
        conditions: Conditions,
        model: Module,
    ) -> Plan:
        key = conditions, outputs, *records.values()
        plan = self._known[key]
        if plan is None or not plan.is_current():
            rounded = functools.cache(functools.partial(_rounded_weights, model))
            nodes = [self._node(output, record, rounded) for output, record in records.items()]
            plan = make_plan(Graph(nodes, outputs), conditions)
            if plan.guards is not None:
                self._known[key] = plan
        return plan

    def _node(self, output: Value, record: Record, rounded: Callable[[], set[int]]) -> Node:
        operation: Any = record[0].operation if isinstance(record[0], LayerCall) else record[0]
        call: Callable[..., Tensor]
        if isinstance(operation, Convolution):
            if operation.packing is None or self.precision is not None:
                is_rounded = self.rounds and id(operation.weight) in rounded()
                operation = operation._replace(packing=self._packing(operation, is_rounded))
            call = functools.partial(_convolve, operation)
            name = "linear" if operation.is_linear else "convolution"
        elif isinstance(operation, Norm):
            call, name = functools.partial(_normalize, operation), "batch norm"
        elif isinstance(operation, (Activation, Elementwise)):
            call, name = operation.apply, operation.name
        elif isinstance(operation, Sum):
            call, name = torch.add, "sum"
        else:
            call, name = _concatenate, "cat"
        return Node(operation, record[1], output, call, name)

    def _packing(self, convolution: Convolution, is_rounded: bool) -> Packing:
        precision = self.precision if self.precision and is_rounded else EXACT
        key = id(convolution.weight), convolution.as_operands, precision
        return self._packings.setdefault(key, Packing(precision))


def _rounded_weights(model: Module) -> set[int]:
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
