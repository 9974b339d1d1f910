"""Turning a failure to trace or translate into a refusal that names the layer and the line."""

import contextlib
import logging
import re
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnxscript
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn import Module

from .accepted import name_of

_BY_THE_DATA = (
    "it needs a value of the data, or the number of sites, as a Python number. That would fix the "
    "example's in the graph; use x.shape[0] for len(x), and torch.where for a branch"
)
_PACKAGE = str(Path(__file__).parents[1])
_LIBRARIES = [*torch.__path__, *onnxscript.__path__, _PACKAGE, contextlib.__file__]


@contextlib.contextmanager
def naming_the_layer(model: Module) -> Iterator[None]:
    """Turns an error inside a layer into a refusal that names it, and quiets torch's logs."""
    logs = [logging.getLogger(name) for name in ("torch.onnx", "torch.fx", "torch._subclasses")]
    levels = [log.level for log in logs]
    try:
        for log in logs:
            log.setLevel(logging.CRITICAL)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # about torch's own code
            yield
    except Exception as error:
        chain = list(_causes(error))
        name, line = _culprit(chain, model)
        if name is None:
            raise
        layer = f"layer {name!r}" if name else "the model's own forward"
        kind = type(model.get_submodule(name)).__name__
        message = f"cannot export {layer} ({kind}) to ONNX: {_reason(chain)}{line}"
        raise NotImplementedError(message) from error
    finally:
        for log, level in zip(logs, levels, strict=True):
            log.setLevel(level)


def needs_fixed_size(operator: str) -> str:
    return (
        f"torch can trace {operator} only on fixed sizes, and here a size comes from the data, as "
        "the number of sites does; write it with simpler operators"
    )


def _reason(errors: Sequence[BaseException]) -> str:
    if refusals := [each for each in errors if isinstance(each, NotImplementedError)]:
        errors = refusals
    elif any(isinstance(each, GuardOnDataDependentSymNode) for each in errors):
        # If there is a node, the model's own code has been traced already.
        frames = (frame for each in errors for frame, _ in traceback.walk_tb(each.__traceback__))
        nodes = [n for f in frames if isinstance(n := f.f_locals.get("node"), torch.fx.Node)]
        return needs_fixed_size(name_of(nodes[-1].target)) if nodes else _BY_THE_DATA
    return str(errors[-1]).strip().partition("\n")[0]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _culprit(errors: list[BaseException], model: Module) -> tuple[str | None, str]:
    """The last layer that the tracebacks were running or translating, and the user's last line."""
    names, found, stack = {id(layer): name for name, layer in model.named_modules()}, None, ""
    for error in errors:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if id(frame.f_locals.get("self")) in names:
                found = names[id(frame.f_locals["self"])]
                stack = "".join(traceback.format_tb(error.__traceback__))
            if isinstance(node := frame.f_locals.get("node"), torch.fx.Node):
                paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
                inside = [path.partition(".")[2] for path in paths if path]
                known = [name for name in inside if name in names.values()]
                found = known[-1] if known else found or ""
                stack = node.meta.get("stack_trace") or stack
    return found, _users_line(stack)


def _users_line(stack: str) -> str:
    """The last entry of a printed stack that is in a file, but not in torch or this package."""
    entries = re.finditer(r'File "([^<].*)", line \d+, in .+(\n    .+)?', stack)
    own = [each[0] for each in entries if not any(map(Path(each[1]).is_relative_to, _LIBRARIES))]
    return f"\n  {own[-1]}" if own else ""
