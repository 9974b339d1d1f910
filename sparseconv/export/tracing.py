"""From a model to a torch program that holds for any number of rows."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..functional.norm import affine, normalize_rows
from ..ops.registry import unknown_size
from ..torch_private import ASSERTION
from .libraries import Inputs, outputs_of, own_global_caches


def _open_rows(inputs: list[Tensor]) -> list[Tensor]:
    """The inputs, with a number of rows for which torch has no example, and so assumes nothing."""
    rows = unknown_size()
    return [each.new_empty(rows, *each.shape[1:]) for each in inputs]


def _required(results: list[Tensor], conditions: list[bool]) -> list[Tensor]:
    """The results, in a graph that fails unless the conditions hold."""
    return [each.new_empty(each.shape) for each in results]


def _define(shapes: Callable[..., Any], schema: str) -> None:
    """An operator that only an export's graph holds, so it has shapes and no kernel."""
    name = f"sparseconv_export::{shapes.__name__.lstrip('_')}"
    torch.library.define(name, schema)
    torch.library.register_fake(name, shapes)


_define(_open_rows, "(Tensor[] inputs) -> Tensor[]")
_define(_required, "(Tensor[] results, SymBool[] conditions) -> Tensor[]")


class Traced(NamedTuple):
    program: torch.export.ExportedProgram
    input_names: list[str]
    output_names: list[str]


class _OnPlainTensors(Module):
    def __init__(self, model: Module, inputs: Inputs, output_names: list[str]) -> None:
        super().__init__()
        self.model, self.arguments, self.note_names = model, inputs.arguments, output_names.extend

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        inputs = torch.ops.sparseconv_export.open_rows(inputs)
        with _OnAnyRows():
            outputs = outputs_of(self.model(*self.arguments(*inputs)))
        self.note_names(outputs)
        return torch.ops.sparseconv_export.required(list(outputs.values()), [])


class _OnAnyRows(torch.overrides.TorchFunctionMode):
    """Stands in for those of torch's functions whose tracing asks whether a tensor is empty."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.batch_norm and args[0].ndim == 2:
            return normalize_rows(*args, **kwargs)
        if func is torch.nn.functional.group_norm and args[0].ndim == 2:
            return _within_rows(*args, **kwargs)
        if func is Tensor.roll and len(args) == 3 and args[0].ndim == 2 and args[2] in (1, -1):
            return args[0][:, torch.arange(args[0].shape[1]).roll(args[1])]
        return func(*args, **kwargs)


def _within_rows(
    rows: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """torch's group norm of [N, C]."""
    groups = rows.unflatten(1, (num_groups, rows.shape[1] // num_groups))
    centred = groups - groups.mean(2, keepdim=True)
    normal = (centred * (centred.square().mean(2, keepdim=True) + eps).rsqrt()).flatten(1)
    weight, bias = affine(rows, weight, bias)
    return normal * weight + bias


@contextlib.contextmanager
def _for_inference() -> Iterator[None]:
    with torch.no_grad(), torch.autocast("cpu", enabled=False), own_global_caches():
        yield


def run_untraced(model: Module, inputs: Inputs) -> dict[str, Tensor]:
    """What the graph must give on the example."""
    _check_types(model, inputs)
    copies = [each.clone() for each in inputs.examples.values()]  # The model may write in them.
    with _for_inference():
        outputs = outputs_of(model(*inputs.arguments(*copies)))
    if not outputs:
        raise TypeError("the model returns no tensor")
    return outputs


def trace(model: Module, inputs: Inputs) -> Traced:
    names: list[str] = []
    blanks = [torch.zeros(2, *e.shape[1:], dtype=e.dtype) for e in inputs.examples.values()]
    shapes = [{0: torch.export.Dim.DYNAMIC} for _ in blanks]
    wrapped = _OnPlainTensors(model, inputs, names).eval()
    # On failure torch prints its whole graph.
    with _for_inference(), contextlib.redirect_stderr(io.StringIO()) as said:
        program = torch.export.export(wrapped, (blanks,), dynamic_shapes=(shapes,), strict=False)
    print(said.getvalue(), end="", file=sys.stderr)
    _match_bounds(program.graph)
    _keep_assertions(program.graph_module)
    return Traced(program, list(inputs.examples), names)


def _check_types(model: Module, inputs: Inputs) -> None:
    features = [item for item in inputs.examples.items() if item[0] == "features"]
    for name, values in [*model.named_parameters(), *features]:
        if values.is_floating_point() and values.dtype != torch.float32:
            raise TypeError(
                f"export_onnx needs float32, but {name} is {values.dtype}; use .float()"
            )
    shapes = {name: list(each.shape) for name, each in inputs.examples.items()}
    if not all(shapes.values()) or len({shape[0] for shape in shapes.values()}) != 1:
        raise ValueError(
            f"each input must have a row for each site or point, but they are {shapes}"
        )


def _match_bounds(graph: torch.fx.Graph) -> None:
    """torch's exporter fails on `clamp(0, 0.5)`, with an integer for one bound only."""
    aten = torch.ops.aten
    for kind in (aten.clamp, aten.clamp_, aten.clip, aten.clip_):
        for node in graph.find_nodes(op="call_function", target=kind.default):
            if {type(bound) for bound in node.args[1:]} == {int, float}:
                node.args = (node.args[0], *map(float, node.args[1:]))


def _keep_assertions(module: torch.fx.GraphModule) -> None:
    """Makes the outputs depend on what the trace assumed of sizes, which torch's exporter drops."""
    graph = module.graph
    conditions = [node.args[0] for node in graph.nodes if node.target == ASSERTION]
    (required,) = graph.find_nodes(
        op="call_function", target=torch.ops.sparseconv_export.required.default
    )
    required.update_arg(1, conditions)
    module.recompile()
