"""The front end for containers, blocks and our models: a graph from the tree of modules."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from .. import recording
from ..torch_private import saved_tensor_hooks
from .builder import EagerBuilder, GraphBuilder
from .executor import Plan, execute
from .graph import Value
from .planner import make_plan
from .preparing import Conditions, current_conditions
from .roles import Composite
from .steps import FusedConvolution


class _Planned(NamedTuple):
    layers: tuple[Any, ...]
    plan: Plan
    blanks: list[None]  # a place for each node's output
    output: Value


class _Plans:
    """An owner's plans, by what builds their graph and by their conditions. A copy has none."""

    def __init__(self) -> None:
        self.known: dict[Hashable, _Planned] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def run(owner: object, role: Composite, *inputs: Any) -> Any:
    """The `forward` of a container or a block: what calling each of its layers would give."""
    if (trace := recording.thread.trace) is not None:
        if saved_tensor_hooks() == trace.hooks:
            # Each layer records itself, so that it can fuse with what the caller does next.
            return role.build(EagerBuilder(), role.layers, *inputs)
        trace.flush("a checkpoint")
        return trace.unrecorded(run, (owner, role, *inputs), {})
    conditions = current_conditions()
    if conditions is None:
        planned = _plan(role, len(inputs), None)
    else:
        planned = _cached_plan(owner, role, len(inputs), conditions)
    values = [None, *inputs, *planned.blanks]
    execute(planned.plan, values)
    return values[planned.output]


def outline(role: Composite) -> Plan:
    """A composite's steps with nothing prepared. Its fused layers' `repr` then shows them."""
    return _noted(_plan(role, 1, None)).plan


def _cached_plan(owner: object, role: Composite, inputs: int, conditions: Conditions) -> _Planned:
    plans, key = owner.__dict__.get("_plans"), (role.build, conditions)
    if type(plans) is not _Plans:
        plans = owner.__dict__["_plans"] = _Plans()
    planned = plans.known.get(key)
    if planned is not None:
        if planned.layers == role.layers and planned.plan.is_current():
            return planned
        plans.known.clear()  # The others are stale too, and hold memory.
    planned = _noted(_plan(role, inputs, conditions))
    if planned.plan.guards is not None:
        plans.known[key] = planned
    return planned


def _plan(role: Composite, inputs: int, conditions: Conditions | None) -> _Planned:
    builder = GraphBuilder(inputs)
    graph = builder.graph(role.build(builder, role.layers, *builder.inputs))
    plan = make_plan(graph, conditions, builder.modules, builder.called)
    return _Planned(role.layers, plan, [None] * len(graph.nodes), graph.outputs[0])


def _noted(planned: _Planned) -> _Planned:
    for nodes, fused, *_ in planned.plan.steps:
        if isinstance(fused, FusedConvolution) and fused.convolution.packing is not None:
            # A norm by the batch's statistics has to wait for the whole convolution.
            epilogue = () if fused.norm is not None and fused.norm.by_batch else nodes[1:]
            fused.convolution.packing.folded = [node.name for node in epilogue if node.name]
    return planned
