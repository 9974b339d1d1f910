"""`fuse`: an inference copy of a model."""

import warnings
import weakref
from typing import Any, TypeVar

import torch
from torch.nn import Module

from .. import checks
from ..backends import cpu, placement
from ..backends.precision import EXACT, ONLY_ON_CPUS, PRECISIONS, unsuited
from ..torch_private import children_by_name, uncompiled
from .copying import copy_model
from .merging import outline, run
from .packing import Packable, filters_of, packing_of, start_packing
from .roles import DECLARATIONS, LIBRARIES, Chain, SameForward, Sum

Model = TypeVar("Model", bound=Module)
_CUSTOMISED = "a hook or a forward of your own may read or edit the weight"
_MOST_NAMES = 4  # of layers, listed with each reason


def fuse(model: Model, *, precision: str = "float32") -> Model:
    """A frozen copy of `model` that gives the values of `model.eval()`, sooner.

    It has the same modules, classes and `state_dict`. Each convolution, a drop-in's too, packs its
    weight once, and takes in the batch norm, the residual sum and the ReLU or LeakyReLU that
    follow it in a container or a block. `print` shows which. Later changes to `model` do not reach
    the copy, whose lambdas and hooks act on the copy. A compiled model comes back uncompiled.

    Args:
        precision: "bfloat16", or on a CPU "int8", gives nearly those values sooner still. A float32
            model's inner convolutions then round their factors to it. Results stay float32.
            A warning says why, if none does or if a hook or a subclass keeps one from it.
    """
    checks.instance("model", model, Module, "a torch.nn.Module")
    checks.one_of("precision", precision, PRECISIONS)
    fused: Any = copy_model(uncompiled(model))
    fused.eval()  # A user's own `train` may return nothing.
    for parameter in fused.parameters():
        parameter.requires_grad_(False)
    for module in fused.modules():
        if isinstance(module, Packable):
            start_packing(module)
        elif _is_torchs_sequential(module) and any(
            isinstance(each, Packable) for each in module.modules()
        ):
            module.forward = SameForward(_merge, _Layers(module, children_by_name(module)))
    for module in fused.modules():
        _note_what_is_folded(module)
    if precision != EXACT:
        _report_skipped(_lower_precision(fused, precision), precision)
    return fused


def _lower_precision(model: Module, precision: str) -> dict[str, str | None]:
    """Sets each convolution's. Returns, by the layer's name, why it stays in float32, or None.

    Of several convolutions the stem stays exact, and so does a head of one tap. The stem's channels
    are measurements in any units, and the head's errors meet no later sum.
    """
    layers = [(name, each) for name, each in model.named_modules() if isinstance(each, Packable)]
    reasons: dict[str, str | None] = {}
    for place, (name, layer) in enumerate(layers):
        filters, packing = filters_of(layer), packing_of(layer)
        if filters.dtype != torch.float32:
            raise TypeError(
                f"precision {precision!r} is for a float32 model, but a weight is {filters.dtype}; "
                "convert it with model.float()"
            )
        if precision == "int8" and not placement.on_host(filters):
            raise ValueError(ONLY_ON_CPUS)
        is_outer = place == 0 or (place == len(layers) - 1 and filters.shape[3] == 1)
        reason = unsuited(filters.shape)
        if is_outer and len(layers) > 1:
            reason = "the stem and a head of one tap are never rounded"
        elif reason is None and packing is None:
            reason = _CUSTOMISED
        elif reason is None and packing is not None:
            packing.precision = precision
            if placement.on_host(filters) and not cpu.narrow_instruction(precision):
                reason = f"this processor has no instruction that makes {precision} faster"
        reasons[name or type(layer).__name__] = reason
    return reasons


def _report_skipped(reasons: dict[str, str | None], precision: str) -> None:
    """Warns unless the layers that stay in float32 are just those that are meant to."""
    rounded = sum(reason is None for reason in reasons.values())
    if rounded and _CUSTOMISED not in reasons.values():
        return
    causes = []
    for cause in filter(None, dict.fromkeys(reasons.values())):
        names = [repr(name) for name, reason in reasons.items() if reason == cause]
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        causes.append(f"{', '.join(names[:_MOST_NAMES])}{more}: {cause}")
    warnings.warn(
        f"precision {precision!r} applies to {rounded} of {len(reasons)} convolutions. Skipped: "
        + ("; ".join(causes) or "every layer, since only sparse convolutions are rounded"),
        stacklevel=3,
    )


def _is_torchs_sequential(module: Module) -> bool:
    if not isinstance(module, torch.nn.Sequential) or "forward" in vars(module):
        return False
    return type(module).forward is torch.nn.Sequential.forward


class _Layers:
    """The layers of a `Sequential`, for its own `forward` to hold without making a cycle."""

    def __init__(self, container: Module, children: dict[str, Module]) -> None:
        self._container: Any = weakref.ref(container)
        self._children = children  # For a `forward` that has outlived the container.

    def current(self) -> Any:
        container = self._container()
        return self._children.values() if container is None else container

    def __reduce__(self) -> tuple[Any, ...]:
        return _Layers, (self._container(), self._children)


def _merge(layers: _Layers, input: Any) -> Any:
    """Lets torch's own container merge its layers, as ours do."""
    return run(Chain(layers.current()), input)


def _note_what_is_folded(module: Module) -> None:
    """Tells the convolutions of a container or a block which layers will join them."""
    # A subclass has no role, but if it keeps its base's `forward` then that merges its layers.
    declarations = (DECLARATIONS.get(base) for base in type(module).__mro__)
    declared = next((d for d in declarations if d and d.forward is type(module).forward), None)
    chain = declared and declared.describe(module)
    if declared is None or not isinstance(chain, Chain):
        return
    for kind in declared.takes or LIBRARIES:
        for convolution, *others in outline(chain, kind):
            packing = packing_of(convolution)
            if packing is not None and len(others) > len(packing.folded):
                packing.folded = ["sum" if isinstance(o, Sum) else type(o).__name__ for o in others]
