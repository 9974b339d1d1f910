"""From a model to a torch program that holds for any number of rows."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn import Module

from ..functional.norm import normalize_rows
from ..ops.registry import unknown_size
from ..torch_private import ASSERTION
from .libraries import Inputs, outputs_of, own_global_caches
from .refusals import needs_fixed_size


def _open_rows(inputs: list[Tensor]) -> list[Tensor]:
    """The inputs, with a number of rows for which torch has no example, and so assumes nothing."""
    rows = unknown_size()
    return [each.new_empty(rows, *each.shape[1:]) for each in inputs]


def _required(results: list[Tensor], conditions: list[bool]) -> list[Tensor]:
    """The results, in a graph that fails unless the conditions hold."""
    return [each.new_empty(each.shape) for each in results]


def _same_shape(values: Tensor, *arguments: Any) -> Tensor:
    return values.new_empty(values.shape)


def _reduced_shape(values: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    return (values * 1.0).sum(dim, keepdim)


def _define(shapes: Callable[..., Any], schema: str) -> None:
    """An operator that only an export's graph holds, so it has shapes and no kernel."""
    name, bracket, rest = schema.partition("(")
    torch.library.define(f"sparseconv_export::{name}", bracket + rest)
    torch.library.register_fake(f"sparseconv_export::{name}", shapes)


_define(_open_rows, "open_rows(Tensor[] inputs) -> Tensor[]")
_define(_required, "required(Tensor[] results, SymBool[] conditions) -> Tensor[]")
# These three have the definitions of torch's operators, and trace on any number of rows.
_define(_same_shape, "group_norm(Tensor x, int groups, Tensor? w, Tensor? b, float eps) -> Tensor")
_define(_reduced_shape, "logsumexp(Tensor x, int[] dim, bool keepdim) -> Tensor")
_define(_same_shape, "roll(Tensor x, SymInt[] shifts, int[] dims) -> Tensor")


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
        try:
            return _SUBSTITUTES.get(func, func)(*args, **kwargs)
        except GuardOnDataDependentSymNode as error:
            if func.__name__.startswith("__"):  # The model's own Python asked, as by `bool(x)`.
                raise
            raise NotImplementedError(needs_fixed_size(func.__name__)) from error


def _group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    return torch.ops.sparseconv_export.group_norm(input, num_groups, weight, bias, eps)


def _logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Any:
    return torch.ops.sparseconv_export.logsumexp(input, _listed(dim), keepdim)


def _roll(input: Tensor, shifts: Any, dims: Any = None) -> Any:
    return torch.ops.sparseconv_export.roll(
        input, _listed(shifts), _listed(() if dims is None else dims)
    )


def _listed(numbers: Any) -> list[Any]:
    return list(numbers) if isinstance(numbers, (list, tuple)) else [numbers]


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.group_norm: _group_norm,
    torch.logsumexp: _logsumexp,
    Tensor.logsumexp: _logsumexp,
    torch.roll: _roll,
    Tensor.roll: _roll,
}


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
