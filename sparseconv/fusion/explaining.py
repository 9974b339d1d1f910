"""`explain`: what was fused and quantised in a model, and why the rest was not."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.nn import Linear, Module

from .. import checks
from ..backends.interface import RELU, Activation
from ..backends.precision import EXACT, precision_for
from ..functional.norm import Norm
from ..torch_private import BatchNormBase, is_call_watched
from .builder import own_composite
from .executor import Step
from .graph import Convolution, Node, Value
from .layer import ConvolutionLayer, weight_of
from .modules import outline
from .precision import choose_precisions, lacks_instruction
from .roles import DECLARATIONS, SameForward
from .steps import FusedConvolution
from .tracing.compiling import compile, last_trace
from .tracing.sources import Source, is_users
from .tracing.trace import Trace


class Row(NamedTuple):
    """One call of a convolution, a linear layer or a batch norm.

    Attributes:
        layer: its name in the model.
        fused: the operations of the step that it ran in, or "" if it ran by itself.
        precision: that of a convolution's or a linear layer's products, or "" for a norm.
        reason: why a norm is not fused with a convolution, why another layer ran by itself, or why
            it was not rounded. It is "" if there is nothing to say.
        source: the file and line of your code that the reason is about, or that called the layer.
    """

    layer: str
    fused: str
    precision: str
    reason: str
    source: str


class Explanation:
    """The `rows` of a table, which `print` shows."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def __repr__(self) -> str:
        lines = [Row._fields, *([_printable(cell) for cell in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


class _Use(NamedTuple):
    """What became of one call of a layer."""

    step: Step | None
    reason: str
    source: Source


def explain(model: Module, *example: Any, **keywords: Any) -> Explanation:
    """A table of the model's convolutions, linear layers and batch norms, and how each one runs.

    For a compiled model it describes the latest call. Given an example's arguments, it first calls
    the compiled model on them. For any other model it describes what its containers fuse.
    """
    checks.instance("model", model, Module, "a torch.nn.Module")
    if example or keywords:
        model = model if last_trace(model) else compile(model)
        model(*example, **keywords)
    plans, trace = last_trace(model) or (None, None)
    uses = _traced_uses(trace) if trace else _container_uses(model)
    choices = choose_precisions(model, linear_too=True) if plans and plans.rounds else []
    unrounded = {choice.layer: choice.reason for choice in choices}

    rows = []
    for name, layer in model.named_modules():
        if (tensor := _tensor_of(layer)) is None:
            continue
        if trace:
            unseen = _Use(None, _LINEAR if isinstance(layer, Linear) else _UNSEEN, None)
        else:
            unseen = _unfused_use(model, name, layer, is_compiled=plans is not None)
        for step, reason, source in uses.get(id(tensor), [unseen]):
            precision, why = ("", None) if _is_norm(layer) else _precision(step, tensor)
            reasons = reason, why or (unrounded.get(layer) if precision == EXACT else None)
            names = _fused_names(step) if step else []
            fused = " + ".join(names) if len(names) > 1 else ""
            place = "" if source is None else f"{source[0]}:{source[1]}"
            title = name or type(layer).__name__
            rows.append(Row(title, fused, precision, "; ".join(filter(None, reasons)), place))
    return Explanation(rows)


_UNSEEN = (
    "the call did not reach its own `forward` with a matrix, outside any custom autograd function"
)
_LINEAR = "torch runs a linear layer that needs a gradient or autocast, or is not rounded on a GPU"


def _fused_names(step: Step) -> list[str]:
    """A norm's own kernel applies no activation but a ReLU, so there torch applies the others."""
    fused, nodes = step.fused, step.nodes
    norm = getattr(fused, "norm", None)
    is_epilogue = isinstance(fused, FusedConvolution) and not (
        fused.learns or (norm and norm.by_batch)
    )
    if not is_epilogue:
        nodes = tuple(
            n for n in nodes if not isinstance(n.operation, Activation) or n.operation == RELU
        )
    return [node.name for node in nodes if node.name]


def _is_norm(layer: Any) -> bool:
    return isinstance(layer, BatchNormBase) or "running_mean" in dict(
        layer.named_buffers("", False)
    )


def _tensor_of(layer: Any) -> Any:
    """The tensor by which a plan's operation is known to be this layer's. None for other layers."""
    if isinstance(layer, ConvolutionLayer):
        return weight_of(layer)
    if _is_norm(layer):
        return layer.weight if layer.running_mean is None else layer.running_mean
    return layer.weight if isinstance(layer, Linear) else None


def _layers_in(step: Step) -> Iterator[tuple[int, Node]]:
    """The step's convolution and norm, each with the id of its `_tensor_of`."""
    for node in step.nodes:
        operation = node.operation
        if isinstance(operation, Convolution):
            yield id(operation.weight), node
        elif isinstance(operation, Norm):
            yield id(operation.identity), node


def _traced_uses(trace: Trace) -> dict[int, list[_Use]]:
    uses: dict[int, list[_Use]] = {}
    for before, flush in zip([None, *trace.flushes], trace.flushes, strict=False):
        makers = {step.output: step for step in flush.plan.steps}
        for step in flush.plan.steps:
            for key, node in _layers_in(step):
                call: Any = flush.records[node.output][0]
                reason, source = "", call.source
                if node is not step.nodes[0]:
                    pass
                elif isinstance(node.operation, Norm) and step.input not in makers:
                    reason = "its input does not come straight from a convolution"
                    if before is not None:
                        reason, source = f"{reason}: {before.reader} came between", before.source
                elif isinstance(node.operation, Norm):
                    reason = _why_apart(makers[step.input])
                elif len(step.nodes) == 1:
                    reason = _why_alone(step.output, flush.plan.steps, flush.reader)
                uses.setdefault(key, []).append(_Use(step, reason, source))
    for key, reason, source in trace.declined:
        uses.setdefault(key, []).append(_Use(None, reason, source))
    return uses


def _why_apart(before: Step) -> str:
    """Why a norm did not join the step that computes its input."""
    last = before.nodes[-1]
    if isinstance(last.operation, Convolution):
        return "the convolution's result is also used elsewhere, or still held by a variable"
    return f"it follows {last.name or 'an activation'}, and not a convolution"


def _why_alone(output: Value, steps: tuple[Step, ...], reader: str) -> str:
    """Why nothing joined a convolution."""
    readers = [node.name for step in steps for node in step.nodes if output in node.inputs]
    if not any(output in step.released for step in steps):
        readers.append(reader)
    return f"its result goes to {' and '.join(dict.fromkeys(readers)) or 'nothing'}"


def _container_uses(model: Module) -> dict[int, list[_Use]]:
    """By the plan of the outermost container or block that has each layer in its graph."""
    uses: dict[int, list[_Use]] = {}
    for module in model.modules():
        role = own_composite(module)
        steps = outline(role).steps if role and _fuses_when_called(module) else ()
        makers = {step.output: step for step in steps}
        found: dict[int, list[_Use]] = {}
        for step in steps:
            for key, node in _layers_in(step):
                reason = ""
                if node is step.nodes[0] and isinstance(node.operation, Norm):
                    before = makers.get(step.input)
                    reason = _why_apart(before) if before else "it is first in its container"
                elif len(step.nodes) == 1:
                    reason = _why_alone(step.output, steps, "its container's caller")
                found.setdefault(key, []).append(_Use(step, reason, None))
        uses = found | uses
    return uses


def _fuses_when_called(module: Module) -> bool:
    """torch's own `Sequential` does so only after `fuse`."""
    is_ours = type(module).forward.__module__.startswith("sparseconv.")
    return is_ours or isinstance(module.forward, SameForward)


def _unfused_use(model: Module, name: str, layer: Module, is_compiled: bool) -> _Use:
    """For a layer that is in no container's graph."""
    if is_compiled:
        return _Use(None, "the compiled model has not been called yet", None)
    parent = model.get_submodule(name.rpartition(".")[0])
    while type(parent).forward is Module.forward and "." in name:  # A list of modules calls none.
        name = name.rpartition(".")[0]
        parent = model.get_submodule(name.rpartition(".")[0])
    if is_call_watched(layer):
        reason, caller = "it has a hook", parent
    elif type(layer) not in DECLARATIONS and not isinstance(layer, Linear):
        reason, caller = "it is of a subclass", layer
    else:
        reason, caller = f"{type(parent).__name__} calls it by itself", parent
    code = getattr(inspect.unwrap(type(caller).forward), "__code__", None)
    source = (
        (code.co_filename, code.co_firstlineno) if code and is_users(code.co_filename) else None
    )
    return _Use(None, f"{reason}, so only sparseconv.compile can fuse it", source)


def _precision(step: Step | None, weight: Any) -> tuple[str, str | None]:
    """What a layer multiplies in, and the reason if a lower precision was set and not used."""
    fused = step and step.fused
    packing = fused.convolution.packing if isinstance(fused, FusedConvolution) else None
    if not isinstance(fused, FusedConvolution) or packing is None:
        return str(weight.dtype).removeprefix("torch."), None
    exact = str(fused.dtype).removeprefix("torch.")
    shape = fused.convolution.as_operands(weight, None)[0].shape
    if precision_for(packing.precision, shape, fused.dtype) == EXACT:
        return exact, None
    reason = "it needs a gradient" if fused.learns else lacks_instruction(weight, packing.precision)
    return (exact if reason else packing.precision), reason


def _printable(text: str) -> str:
    """A name or a path, with any control character escaped."""
    return text if text.isprintable() else repr(text)[1:-1]
