"""From a graph to a plan: its steps, what each one frees, and its guard."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import Module

from ..backends.interface import Activation
from ..backends.precision import EXACT
from ..functional.norm import Norm
from ..ops.registry import autocast_type
from ..torch_private import in_forward_mode, is_ordinary_call
from .executor import Fused, Plan, Step
from .graph import NOTHING, Concatenation, Convolution, Graph, Identity, Sum, Value
from .guard import Guard
from .patterns import Match, match_patterns
from .preparing import Conditions, prepare_steps
from .steps import FusedConcatenation, FusedConvolution, FusedNorm


def make_plan(graph: Graph, conditions: Conditions | None, modules: Sequence[Module] = ()) -> Plan:
    """Without `conditions`, nothing is prepared, and the plan runs once on operators.

    `modules` are those that the graph was read from, for the guard.
    """
    steps = _with_releases([_step(match) for match in match_patterns(graph)], graph)
    if conditions is None or not all(map(_is_plain_leaf, _tensors(steps))):
        return Plan(tuple(steps), None)
    steps = [step for segment in _segments(steps) for step in prepare_steps(segment, conditions)]
    convolutions = [step.fused for step in steps if isinstance(step.fused, FusedConvolution)]
    guard = Guard(
        modules=modules,
        tensors=_tensors(steps),
        differentiates=conditions.differentiates,
        weights=[each.convolution.weight for each in convolutions if each.packed is None],
        packed=[(each.packed.weight, each.packed.sample) for each in convolutions if each.packed],
    )
    return Plan(tuple(steps), guard)


def _step(match: Match) -> Step:
    head, last = match.nodes[0], match.nodes[-1]
    first, second = (*head.inputs, NOTHING, NOTHING)[:2]
    rulebook, other = (NOTHING, second) if match.pattern == (Concatenation,) else (second, NOTHING)
    is_other_first = False
    for before, node in zip(match.nodes, match.nodes[1:], strict=False):
        if isinstance(node.operation, Sum):
            is_other_first = node.inputs[0] != before.output
            other = node.inputs[0 if is_other_first else 1]
    operands = first, rulebook, other, is_other_first
    return Step(match.nodes, _fused(match), match.tensor_types, *operands, last.output)


def _fused(match: Match) -> Fused | None:
    """The step's arithmetic with nothing prepared, or None if its nodes are to be called."""
    convolution, norm, activation = map(match.find, (Convolution, Norm, Activation))
    if match.pattern == (Concatenation,):
        return FusedConcatenation()
    if norm is not None and norm.by_batch and in_forward_mode():  # Our kernel has no such mode.
        return None
    if convolution is None:
        return None if norm is None else FusedNorm(norm, activation)
    weight, packing = convolution.weight, convolution.packing
    is_exact = packing is None or packing.precision == EXACT
    if convolution.is_linear and len(match.nodes) == 1 and is_exact:
        return None  # With no epilogue and no rounding, torch's own product is as fast.
    groups, outputs, inputs, _ = convolution.as_operands(weight, None)[0].shape
    features = groups * inputs, groups * outputs, autocast_type(weight), weight.device
    if norm is not None and not norm.suits((0, groups * outputs), *features[2:]):
        return None
    return FusedConvolution(convolution, norm, activation, *features)


def _with_releases(steps: list[Step], graph: Graph) -> list[Step]:
    """Each step frees the values that it is the last to read."""
    needed: set[Value] = {NOTHING, *graph.outputs}
    result = []
    for step in reversed(steps):
        inner = {node.output for node in step.nodes[:-1]}
        used = {value for node in step.nodes for value in node.inputs} - inner | {step.output}
        result.append(step._replace(released=tuple(used - needed)))
        needed |= used
    return result[::-1]


def _segments(steps: list[Step]) -> list[list[Step]]:
    """Cuts the steps after each layer that is called, since it may overwrite its input."""
    segments: list[list[Step]] = [[]]
    has_called = False
    for step in steps:
        if has_called and step.fused is not None:
            segments.append([])
            has_called = False
        segments[-1].append(step)
        is_layer = step.tensor_types is not None and not isinstance(
            step.nodes[0].operation, Identity
        )
        has_called |= step.fused is None and is_layer
    return segments


def _tensors(steps: list[Step]) -> list[Tensor]:
    """The parameters and buffers that the steps' operations hold."""
    operations = [node.operation for step in steps for node in step.nodes]
    fields = [each for op in operations if isinstance(op, (Convolution, Norm)) for each in op]
    return [each for each in fields if isinstance(each, Tensor)]


def _is_plain_leaf(tensor: Tensor) -> bool:
    """Whether it is a plain parameter or buffer, and not computed for this call alone."""
    return tensor.is_leaf and is_ordinary_call(tensor.detach())
