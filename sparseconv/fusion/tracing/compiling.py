"""`compile`: the same model, with its `forward` traced and fused."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ... import checks, recording
from ...backends.precision import EXACT, PRECISIONS
from ...ops.registry import is_eager
from ...torch_private import uncompiled
from ..precision import check_precision, choose_precisions
from .deferred import watch_opaque_calls
from .plans import TracedPlans
from .shortcuts import shortcuts
from .trace import Trace

Model = TypeVar("Model", bound=Module)


def compile(model: Model, precision: str | None = None) -> Model:
    """`model` with the convolutions, norms, sums and activations of any `forward` fused.

    The result is of a subclass of the model's class, and shares its parameters, submodules, hooks
    and attributes. It gives the model's values and gradients, in training and in inference, for
    our layers and the drop-ins'. `explain` tells what was fused.

    Args:
        precision: "bfloat16", or on a CPU "int8", rounds the factors of a float32 model's inner
            convolutions and linear layers, wherever they need no gradient. Results stay float32.
    """
    checks.instance("model", model, Module, "a torch.nn.Module")
    if precision is not None:
        checks.one_of("precision", precision, PRECISIONS)
    model = original(model)
    if any(isinstance(each, DistributedDataParallel) for each in model.modules()):
        raise TypeError(
            "compile the model first, and then wrap it: DistributedDataParallel(sc.compile(model))"
        )
    if precision not in (None, EXACT):
        choices = choose_precisions(model, linear_too=True)
        check_precision(choices, precision, "sparse convolutions and linear layers")
    kind: Any = type(model)
    return _sharing(model, _compiled_class(kind, precision))


def original(model: Any) -> Any:
    """The model that `compile` or `torch.compile` was given, or one that shares all with it."""
    model = uncompiled(model)
    return _sharing(model, model._uncompiled_class) if isinstance(model, Compiled) else model


def last_trace(model: Module) -> tuple[TracedPlans, Trace | None] | None:
    """A compiled model's plans and its latest call, or None if it is not compiled."""
    return (_state_of(model).plans, _state_of(model).trace) if isinstance(model, Compiled) else None


class _State:
    def __init__(self, precision: str | None) -> None:
        self.plans = TracedPlans(precision)
        self.trace: Trace | None = None


class Compiled:
    """Put before a model's class among the bases, this traces its calls."""

    __slots__ = ()
    _uncompiled_class: ClassVar[Any]
    _compile_precision: ClassVar[str | None]

    def __init_subclass__(cls) -> None:
        """A model's class is not told of this subclass, since it may keep a registry of its own."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _traced(self, super().forward, args, kwargs)  # type: ignore[misc]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "forward" in self.__dict__:  # One that is set on the model hides the one above.
            return _traced(self, super().__call__, args, kwargs)  # type: ignore[misc]
        return super().__call__(*args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle or a copy holds the model's own state, and no plans."""
        state = self.__getstate__()
        return restore_compiled, (self._uncompiled_class, self._compile_precision), state


def restore_compiled(kind: type, precision: str | None) -> Any:
    """An empty compiled model, for its state to be loaded into. Pickles name this function."""
    return object.__new__(_compiled_class(kind, precision))


@functools.lru_cache(maxsize=256)
def _compiled_class(kind: Any, precision: str | None) -> type:
    watch_opaque_calls()

    @functools.wraps(kind.forward)  # Tools read a model's arguments from its signature.
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return Compiled.forward(self, *args, **kwargs)

    members = {"_uncompiled_class": kind, "_compile_precision": precision, "forward": forward}
    names = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
    }
    # The attributes are the model's, so what is this module's alone has a slot.
    return type(kind)(
        kind.__name__, (Compiled, kind), {**members, **names, "__slots__": ("_compile_state",)}
    )


def _sharing(model: object, kind: type) -> Any:
    """An instance of another class, with the very same attributes."""
    twin: Any = object.__new__(kind)
    object.__setattr__(twin, "__dict__", model.__dict__)
    return twin


def _state_of(model: Any) -> _State:
    try:
        return object.__getattribute__(model, "_compile_state")
    except AttributeError:
        object.__setattr__(model, "_compile_state", state := _State(model._compile_precision))
        return state


def _traced(model: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not is_eager():  # Another tracer or a transform is at work, and must see each operator.
        return forward(*args, **kwargs)
    state, outer = _state_of(model), recording.thread.trace
    if outer is not None:
        if outer.plans is state.plans:
            return forward(*args, **kwargs)
        outer.flush("another compiled model")
    state.plans.count_call()
    trace = recording.thread.trace = Trace(state.plans, model)
    try:
        with shortcuts(), trace:
            return forward(*args, **kwargs)
    finally:
        recording.thread.trace, state.trace = outer, trace
        trace.finish()
