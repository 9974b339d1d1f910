"""A plan, and the loop that runs it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..rulebook import Rulebook
from .graph import NOTHING, Node, Sum, Value
from .guard import Guard
from .roles import LIBRARIES, Library
from .steps import Form, FusedConcatenation, FusedConvolution, FusedNorm

Fused = FusedConvolution | FusedNorm | FusedConcatenation


class Step(NamedTuple):
    """Some nodes of a graph, and how they run as one.

    Attributes:
        fused: their arithmetic, or None for a node that is only called.
        kinds: the sparse tensors that `fused` is right for, or None if the values are matrices.
        sites: a convolution's rulebook or, on sparse tensors, its target.
        other: the residual, or what is concatenated to `input`.
        is_other_first: whether that is the sum's first operand, whose attributes the result takes.
        released: the values that no later step reads.
        guard: for a step after a call, which may have changed any layer. It covers the steps up
            to the next call.
    """

    nodes: tuple[Node, ...]
    fused: Fused | None
    kinds: tuple[type, ...] | None
    input: Value
    sites: Value
    other: Value
    is_other_first: bool
    output: Value
    released: tuple[Value, ...] = ()
    guard: Guard | None = None


class Plan(NamedTuple):
    steps: tuple[Step, ...]
    guards: tuple[Guard, ...] | None  # None if the plan is good for only one call

    def is_current(self) -> bool:
        return self.guards is not None and all(map(Guard.holds, self.guards))


def execute(plan: Plan, values: list[Any]) -> None:
    """`values` has a place for each of the graph's. It holds the inputs, and gets the outputs."""
    forms: list[Form] = [None] * len(values)
    is_current = True
    for step in plan.steps:
        nodes, fused, kinds, input, sites, other, _, output, released, guard = step
        if guard is not None:
            is_current = guard.holds()
        if fused is None or not is_current:
            call_nodes(nodes, values)
        elif kinds is None:
            operands = values[input], forms[input], values[sites], values[other]
            values[output], forms[output] = fused(*operands)
            del operands
        elif type(values[input]) in kinds:
            forms[output] = _run_on_sparse(step, fused, values, forms[input])
        else:
            call_nodes(nodes, values)
        for value in released:
            values[value] = forms[value] = None


def call_nodes(nodes: Any, values: list[Any]) -> None:
    """Runs a step's nodes one by one."""
    for node in nodes:
        values[node.output] = node.call(*map(values.__getitem__, node.inputs))
    for node in nodes[:-1]:
        values[node.output] = None


def _run_on_sparse(step: Step, fused: Fused, values: list[Any], form: Form) -> Form:
    """Finds the output's sites, and runs the step on the features if its operands fit."""
    x, other = values[step.input], values[step.other]
    library = LIBRARIES[type(x)]
    features = getattr(x, library.features_name)
    is_join = type(fused) is FusedConcatenation
    second = _aligned_features(library, other, x) if is_join else None
    if not fused.accepts(features) or (is_join and second is None):
        call_nodes(step.nodes, values)
        return None

    if isinstance(fused, FusedConvolution):
        route: Any = fused.convolution.route
        rule, output = route(x, values[step.sites])
    else:
        rule, output = None, library.with_features(x, features)
    is_planned = rule is None or type(rule) is Rulebook
    if is_planned and step.other != NOTHING and not is_join:
        second = _aligned_features(library, other, output)
        is_planned = second is not None and _is_like_result(second, fused, features, rule)
    if not is_planned:
        _run_in_parts(step, fused, values, features, rule, output)
        return None

    floats, form = fused(features, form, rule, second)
    if step.is_other_first:
        output = library.with_features(other, floats)
    # With no floats, the quantised activations stand in their place, to give the number of rows.
    setattr(output, library.features_name, form if floats is None else floats)
    values[step.output] = output
    return form


def _aligned_features(library: Library, x: Any, onto: Any) -> Tensor | None:
    """The features of `x`, if the library combines them row by row with those of `onto`."""
    if type(x) is not library.tensor or not library.adds_by_row(onto, x):
        return None
    features = getattr(x, library.features_name)
    return features if isinstance(features, Tensor) else None


def _is_like_result(residual: Tensor, fused: Any, features: Any, rule: Any) -> bool:
    if type(fused) is FusedConvolution:
        channels, dtype, device = fused.outputs, fused.dtype, fused.device
    else:
        channels, dtype, device = features.shape[1], features.dtype, features.device
    if (
        residual.shape[1:] != (channels,)
        or residual.dtype is not dtype
        or residual.device != device
    ):
        return False
    rows = features.shape[0] if rule is None else rule.table.shape[1]
    # A compiled graph may not compare numbers of rows. There the kernel does.
    return torch.compiler.is_compiling() or residual.shape[0] == rows


def _run_in_parts(
    step: Step, fused: Any, values: list[Any], features: Any, rule: Any, output: Any
) -> None:
    """For an unusual rule or residual: runs the step up to its sum, and calls the rest."""
    sums = [at for at, node in enumerate(step.nodes) if isinstance(node.operation, Sum)]
    end = sums[0] if sums else len(step.nodes)
    result = fused.unplanned(features, rule, None, None if sums else fused.activation)
    setattr(output, LIBRARIES[type(output)].features_name, result)
    values[step.nodes[end - 1].output] = output
    if sums:
        call_nodes(step.nodes[end:], values)
        values[step.nodes[end - 1].output] = None
