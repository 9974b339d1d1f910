"""The graph of a container or a block, from the roles of its layers."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..functional.norm import Norm
from ..torch_private import is_call_watched
from .graph import NOTHING, Call, Concatenation, Convolution, Graph, Node, Operation, Sum, Value
from .roles import DECLARATIONS, LIBRARIES, Composite, Role, RowRule, SameForward, Wrapper, declare

Values = Value | list[Any]  # A table of branches gives a list of values.


class GraphBuilder:
    """Each method adds nodes, and returns the value that they compute.

    Attributes:
        inputs: the graph's.
        modules: the containers and blocks that are part of the graph, and declared layers that have
            no role as they now are.
        called: the other layers that have no role.
    """

    def __init__(self, inputs: int) -> None:
        self.inputs = list(range(NOTHING + 1, NOTHING + 1 + inputs))
        self.modules: list[Module] = []
        self.called: list[Module] = []
        self._nodes: list[Node] = []

    def graph(self, output: Values) -> Graph:
        outputs = (self._single(output),)
        return Graph(self._nodes, outputs)

    def sequence(self, layers: Iterable[Any], x: Values, row_rule: RowRule | None = None) -> Values:
        for layer in layers:
            x = self.layer(layer, x, row_rule)
        return x

    def branches(self, layers: Iterable[Any], x: Values, row_rule: RowRule | None = None) -> Values:
        x = self._single(x)
        return [self.layer(layer, x, row_rule) for layer in layers]

    def layer(self, layer: Any, x: Values, row_rule: RowRule | None = None) -> Values:
        """`layer(x)`, or by `row_rule` the layer on the features."""
        is_plain = row_rule is not None and isinstance(layer, Module) and row_rule.applies_to(layer)
        role, kinds, modules = self._role(layer, row_rule if is_plain else None)
        if isinstance(role, Composite):
            self.modules += modules
            return role.build(self, role.layers, x)

        call = layer if row_rule is None else functools.partial(row_rule.call, layer)
        name = type(layer).__name__
        if isinstance(role, Sum) and isinstance(x, list) and len(x) == 2:
            inputs = [self._single(each) for each in x]
            return self._add(role, inputs, functools.partial(_on_list, call), "sum", kinds, modules)
        if role is None or isinstance(role, Sum) or isinstance(x, list):
            return self._add(Call(), [self._single(x)], call, name, (), modules)
        y = self._add(role, [x], call, name, kinds, modules)
        if isinstance(role, Norm) and role.activation is not None:  # The call applies both.
            y = self._add(role.activation, [y], _unchanged, "", kinds)
        return y

    def onto(self, layer: Any, x: Values, target: Value) -> Value:
        """`layer(x, target=target)`."""
        role, kinds, modules = self._role(layer, None)
        operation = role if isinstance(role, Convolution) else Call()
        call, inputs = functools.partial(_onto, layer), [self._single(x), target]
        return self._add(operation, inputs, call, type(layer).__name__, kinds, modules)

    def add(
        self, function: Callable[[Any, Any], Any], first: Values, second: Values, kind: type
    ) -> Value:
        """`function(first, second)`, which on this kind of tensor is the library's sum."""
        inputs = [self._single(first), self._single(second)]
        return self._add(Sum(), inputs, function, "sum", (kind,))

    def concatenate(
        self, function: Callable[[Any, Any], Any], first: Values, second: Values, kind: type
    ) -> Value:
        """As `add`, for a function that joins channels."""
        inputs = [self._single(first), self._single(second)]
        return self._add(Concatenation(), inputs, function, "cat", (kind,))

    def _add(
        self,
        operation: Operation | Any,
        inputs: list[Value],
        call: Callable[..., Any],
        name: str,
        kinds: tuple[type, ...],
        modules: tuple[Module, ...] = (),
    ) -> Value:
        output = NOTHING + 1 + len(self.inputs) + len(self._nodes)
        self._nodes.append(Node(operation, tuple(inputs), output, call, name, kinds, modules))
        return output

    def _single(self, x: Values) -> Value:
        if not isinstance(x, list):
            return x
        return self._add(Call(), [self._single(each) for each in x], _listed, "list", ())

    def _role(
        self, layer: Any, row_rule: RowRule | None
    ) -> tuple[Role | None, tuple[type, ...], tuple[Module, ...]]:
        """A layer's role, the sparse tensors that it holds for, and the modules that it rests on.

        With a `row_rule`, or inside a wrapper, the layer is given only the features.
        """
        modules: tuple[Module, ...] = ()
        kinds: tuple[type, ...] | None = None if row_rule is None else (row_rule.tensor,)
        while is_declared(layer):
            declared = DECLARATIONS[type(layer)]
            role, modules = declared.describe(layer), (*modules, layer)
            if kinds is None:
                takes = tuple(LIBRARIES) if declared.takes is None else declared.takes
                kinds = tuple(each for each in takes if each in LIBRARIES)
            elif Tensor not in (declared.takes or ()):
                return None, (), modules
            if not isinstance(role, Wrapper):
                return role if kinds else None, kinds, modules
            layer = role.layer
        if isinstance(layer, Module):
            self.called.append(layer)
        return None, (), modules


class EagerBuilder:
    """Has the methods of `GraphBuilder`, but calls each layer at once, on real values."""

    def sequence(self, layers: Iterable[Any], x: Any, row_rule: RowRule | None = None) -> Any:
        for layer in layers:
            x = layer(x) if row_rule is None else row_rule.call(layer, x)
        return x

    def branches(self, layers: Iterable[Any], x: Any, row_rule: RowRule | None = None) -> Any:
        return [self.layer(layer, x, row_rule) for layer in layers]

    def layer(self, layer: Any, x: Any, row_rule: RowRule | None = None) -> Any:
        return self.sequence([layer], x, row_rule)

    def onto(self, layer: Any, x: Any, target: Any) -> Any:
        return _onto(layer, x, target)

    def add(self, function: Callable[[Any, Any], Any], first: Any, second: Any, kind: type) -> Any:
        return function(first, second)

    concatenate = add


Builder = GraphBuilder | EagerBuilder


def is_declared(layer: Any) -> bool:
    """Whether a layer's class is declared, and nothing would miss the layer's being called.

    Its hooks would, and so would a `forward` that has been put in place of its own.
    """
    kind = type(layer)
    if kind not in DECLARATIONS or kind.forward is not DECLARATIONS[kind].forward:
        return False
    has_other_forward = "forward" in layer.__dict__ and not isinstance(layer.forward, SameForward)
    return not (has_other_forward or is_call_watched(layer))


def own_composite(module: Module) -> Composite | None:
    """The graph that a module's `forward` runs. A subclass may keep that `forward`."""
    for base in type(module).__mro__:
        declared = DECLARATIONS.get(base)
        if declared is not None and declared.forward is inspect.getattr_static(
            module.__class__, "forward"
        ):
            role = declared.describe(module)
            return role if isinstance(role, Composite) else None
    return None


def in_turn(layers: Iterable[Any], row_rule: RowRule | None = None) -> Composite:
    """The role of a container that calls its layers one after another."""
    return Composite(_Container("sequence", row_rule), tuple(layers))


def side_by_side(layers: Iterable[Any], row_rule: RowRule | None = None) -> Composite:
    """The role of a container that gives its input to every layer, and lists their outputs."""
    return Composite(_Container("branches", row_rule), tuple(layers))


class _Container(NamedTuple):
    method: str  # of the builder
    row_rule: RowRule | None

    def __call__(self, graph: Builder, layers: Any, x: Any) -> Any:
        return getattr(graph, self.method)(layers, x, self.row_rule)


def _on_list(layer: Callable[[list[Any]], Any], *values: Any) -> Any:
    return layer(list(values))


def _onto(layer: Any, x: Any, target: Any) -> Any:
    return layer(x, target=target)


def _listed(*values: Any) -> list[Any]:
    return list(values)


def _unchanged(x: Any) -> Any:
    return x


declare([torch.nn.Sequential], in_turn)
