"""The front end for any `forward`: a graph from the operations that it calls.

The `forward` itself runs on every call, so its branches, attributes and side effects are never
stale. Convolutions, norms, sums and activations return a `Deferred` and add a node to a graph.
Before any other operation can read or change a floating-point tensor, that graph is *flushed*: its
cached plan runs, and each `Deferred` that is still held becomes its result.
"""

import operator
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from .. import recording
from ..backends import placement
from ..backends.interface import Activation
from ..functional.norm import Norm
from ..ops.registry import autocast_type
from ..rulebook import Rulebook
from ..torch_private import (
    ThreadState,
    TransparentMode,
    is_ordinary_call,
    no_torch_functions,
    saved_tensor_hooks,
    thread_state,
)
from .deferred import Deferred, computed, fill, new_deferred
from .executor import Plan, execute
from .graph import NOTHING, Concatenation, Convolution, Sum, Value
from .preparing import Conditions, current_conditions
from .sources import Source, users_line
from .torch_rules import EXPORTS_MEMORY, READS_METADATA, RULES
from .traced_plans import Record, TracedPlans
from .weight_edits import VersionedParameter

_PARAMETERS = Parameter, VersionedParameter
_SUM, _CONCATENATION = Sum(), Concatenation()
_DEREFERENCE = weakref.ref.__call__


class Flush(NamedTuple):
    """For `explain`: a plan that ran, where its nodes were called, and what needed its results."""

    plan: Plan
    sources: dict[Value, Source]
    reader: str
    source: Source


class Trace(TransparentMode):
    """One call of a compiled model. A method that records returns None if it cannot.

    Attributes:
        rounds: whether the model was compiled with a lower precision.
        flushes: those so far.
        declined: for each convolution or norm that ran unrecorded, a tensor of it, why, and where.
    """

    def __init__(self, plans: TracedPlans, model: torch.nn.Module) -> None:
        self.plans, self.rounds, self._model = plans, plans.rounds, model
        self.flushes: list[Flush] = []
        self.declined: list[tuple[int, str, Source]] = []
        self._lock = threading.RLock()
        self._outer_hooks, self._outer_capture = saved_tensor_hooks(), placement.any_capture()
        self._state: ThreadState | None = None  # that of the thread when the nodes were recorded
        self._conditions: Conditions | None = None  # None if nothing may be recorded in that state
        self._unshared: set[int] = set()  # the addresses of results that only torch can write to
        self._start_graph()

    def _start_graph(self) -> None:
        self._values: list[Any] = [None]  # the inputs, and a place for each node's output
        self._records: list[Record] = []
        self._deferred: list[weakref.ref[Deferred]] = []
        self._statistics: dict[int, bool] = {}  # by id, whether a recorded norm updates a tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or recording.thread.trace is not self:
            return func(*args, **kwargs)
        with no_torch_functions():
            if func in READS_METADATA and isinstance(args[0], Tensor):
                if type(args[0]) is Deferred or type(args[0]) is Tensor:
                    return func(*args, **kwargs)
            elif func in RULES and (result := RULES[func](self, *args, **kwargs)) is not None:
                return result
            elif self._records and self._may_conflict([*args, *kwargs.values()]):
                self.flush(func)
        if func in EXPORTS_MEMORY:
            self._unshared.clear()
        if types and not issubclass(types[0], Tensor):
            return NotImplemented  # A sparse tensor calls the function again, on its features.
        return self.unrecorded(func, args, kwargs)

    def unrecorded(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a function, and lets any layers that it calls run at once."""
        recording.thread.trace = None
        try:
            return function(*args, **kwargs)
        finally:
            recording.thread.trace = self

    def convolution(
        self, convolution: Convolution, features: Any, rulebook: Rulebook | None
    ) -> Tensor | None:
        weight, bias, as_operands, packing = convolution[:4]
        with no_torch_functions():
            if type(weight) not in _PARAMETERS or not (bias is None or type(bias) in _PARAMETERS):
                return self._decline(weight, "its weight or bias is computed on each call")
            if not self._is_recording(weight):
                return self._decline(weight, _UNRECORDED_REGION)
            inputs, outputs = self.plans.channels(as_operands, weight)
            dtype = autocast_type(weight) if self._conditions.autocast else weight.dtype
            if not _is_matrix(features, inputs, weight.device) or (
                features.dtype is not dtype and autocast_type(features) is not dtype
            ):
                return self._decline(weight, "its input is not a plain matrix that fits it")
            rows = features.shape[0] if rulebook is None else rulebook.table.shape[1]
            operands = self._value(features), self._input(rulebook)
            key = id(weight), id(bias), as_operands, packing
            value = self._record(convolution, key, operands, users_line())
            return self._defer(value, (rows, outputs), dtype, weight.device)

    def function(
        self, weight: Any, bias: Any, as_operands: Any, features: Any, rulebook: Rulebook | None
    ) -> Tensor | None:
        """A convolution that has no layer."""
        return self.convolution(Convolution(weight, bias, as_operands), features, rulebook)

    def norm(self, norm: Norm, features: Any) -> Tensor | None:
        with no_torch_functions():
            tensors = (*norm.vectors, norm.batches)
            if not _is_matrix(features, norm.channels) or not norm.suits(
                features.shape, features.dtype, features.device
            ):
                return self._decline(norm.identity, "its input is not a plain matrix that fits it")
            if not self._is_recording(features, type(features) is Deferred):
                return self._decline(norm.identity, _UNRECORDED_REGION)
            identities = tuple(map(id, tensors))
            if Deferred in map(type, tensors):
                self.flush("a norm whose parameters are computed")
            if norm.running_mean is not None:
                # Fusion reorders nodes, which must not move a use of statistics past an update.
                mean, batches = identities[0], identities[-1]
                if mean in self._statistics and (norm.by_batch or self._statistics[mean]):
                    self.flush("a second call of a norm in training")
                self._statistics[mean] = self._statistics[batches] = norm.by_batch
            key = identities, norm.eps, norm.by_batch, norm.momentum
            value = self._record(norm, key, (self._value(features),), users_line())
            if norm.activation is not None:
                value = self._record(norm.activation, norm.activation, (value,))
            return self._defer(value, features.shape, features.dtype, features.device)

    def activation(self, activation: Activation, x: Any, inplace: bool) -> Tensor | None:
        if not (self._is_pending(x) and self._is_recording(x, True) and type(x) is Deferred):
            return None
        return self._result(self._record(activation, activation, (x.value,)), x, inplace)

    def sum(self, first: Any, second: Any, inplace: bool) -> Tensor | None:
        if not self._can_combine(first, second) or first.shape != second.shape:
            return None
        if inplace and type(first) is not Deferred:
            return None
        value = self._record(_SUM, "sum", (self._value(first), self._value(second)))
        return self._result(value, first, inplace)

    def concatenation(self, first: Any, second: Any) -> Tensor | None:
        if not self._can_combine(first, second) or first.shape[0] != second.shape[0]:
            return None
        value = self._record(_CONCATENATION, "cat", (self._value(first), self._value(second)))
        shape = first.shape[0], first.shape[1] + second.shape[1]
        return self._defer(value, shape, first.dtype, first.device)

    def flush(self, reader: Any) -> None:
        """Computes all that has been recorded. `reader` is the function that needs it, or a name."""
        with self._lock, no_torch_functions():
            if not self._records or self._state is None or self._conditions is None:
                return
            records, values = self._records, self._values
            held = [each for each in map(_DEREFERENCE, self._deferred) if each is not None]
            self._start_graph()
            outer, recording.thread.trace = recording.thread.trace, None
            try:
                with self._state.restored():
                    outputs = tuple(map(operator.attrgetter("value"), held))
                    plan = self.plans.plan(records, outputs, self._conditions, self._model)
                    execute(plan, values)
            finally:
                recording.thread.trace = outer
            for deferred in held:
                fill(deferred, values[deferred.value])
                if not deferred.untyped_storage().resizable():  # It is in our own pool.
                    self._unshared.add(deferred.data_ptr())
            sources = dict(map(operator.attrgetter("output", "source"), records))
            name = reader if isinstance(reader, str) else _name_of(reader)
            self.flushes.append(Flush(plan, sources, name, users_line()))

    def finish(self) -> "Trace":
        """Computes what the `forward` has returned or stored, and lets go of the model."""
        self.flush("the caller")
        del self._model
        return self

    def _is_recording(self, like: Tensor, follows: bool = False) -> bool:
        """Whether an operation may be recorded now. The graph holds those of one thread state.

        With no gradient, only a convolution depends on more of it. So an operation that `follows`
        a recorded one need not ask.
        """
        if follows and not (torch.is_grad_enabled() or self._conditions.differentiates):
            return True
        state = thread_state(like.device)
        if state != self._state:
            self.flush("a change of grad mode, autocast or stream")
            # A checkpoint runs its function again outside this call, and must save the same tensors.
            is_open = (
                state.hooks == self._outer_hooks and placement.any_capture() == self._outer_capture
            )
            self._state, self._conditions = state, current_conditions() if is_open else None
        return self._conditions is not None

    def _is_pending(self, x: Any) -> bool:
        return type(x) is Deferred and x.result is None and x.trace is self

    def _can_combine(self, first: Any, second: Any) -> bool:
        return (
            (self._is_pending(first) or self._is_pending(second))
            and _is_matrix(first)
            and _is_matrix(second, device=first.device)
            and first.dtype is second.dtype
            and self._is_recording(first, True)
            and Deferred in (type(first), type(second))
        )

    def _may_conflict(self, arguments: Any) -> bool:
        """Whether a function of these may read a recorded result, or change a recorded operand."""
        for each in arguments:
            if isinstance(each, Tensor):
                if each.dtype.is_floating_point or id(each) in self._statistics:
                    return True
            elif isinstance(each, (list, tuple, dict)):
                if self._may_conflict(each.values() if isinstance(each, dict) else each):
                    return True
        return False

    def _value(self, x: Any) -> Value:
        if type(x) is Deferred:
            if x.result is None and x.trace is self:
                return x.value
            x = computed(x)
        # torch cannot resize memory that NumPy shares. That may change unseen, so it is copied.
        is_private = x.untyped_storage().resizable() or x.data_ptr() in self._unshared
        return self._input(x if is_private else x.clone())

    def _input(self, given: Any) -> Value:
        if given is None:
            return NOTHING
        self._values.append(given)
        return len(self._values) - 1

    def _record(
        self, operation: Any, key: Hashable, inputs: tuple[Value, ...], source: Source = None
    ) -> Value:
        output = len(self._values)
        self._values.append(None)
        self._records.append(Record((key, inputs), operation, output, source))
        return output

    def _result(self, value: Value, like: Any, inplace: bool) -> Tensor:
        if inplace:
            like.value = value
            return like
        return self._defer(value, like.shape, like.dtype, like.device)

    def _defer(self, value: Value, shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        deferred = new_deferred(shape, dtype, device, self, value)
        self._deferred.append(weakref.ref(deferred))
        return deferred

    def _decline(self, tensor: Any, reason: str) -> None:
        self.flush("a layer that is not recorded")
        self.declined.append((id(tensor), reason, users_line()))


_UNRECORDED_REGION = "it is called inside a checkpoint, a transform or a CUDA graph's capture"


def _is_matrix(x: Any, channels: int | None = None, device: torch.device | None = None) -> bool:
    return (
        (type(x) is Deferred or (isinstance(x, Tensor) and is_ordinary_call(x)))
        and x.ndim == 2
        and x.dtype.is_floating_point
        and (channels is None or x.shape[1] == channels)
        and (device is None or x.device == device)
    )


def _name_of(function: Any) -> str:
    """A property arrives as the `__get__` of its descriptor."""
    name = getattr(function, "__name__", type(function).__name__)
    return f"`{function.__self__.__name__ if name in ('__get__', '__set__') else name}`"
