"""The private names by which `compile` runs an operation later than it was called."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._functorch import pyfunctorch, vmap
from torch.autograd import forward_ad
from torch.utils import checkpoint

from . import autocast_state, saved_tensor_hooks

Function = TypeVar("Function", bound=Callable[..., Any])


class ThreadState(NamedTuple):
    """All that a thread's context managers have set which can change what an operator does."""

    differentiates: bool
    included_keys: int
    autocast: tuple[tuple[str, torch.dtype], ...]
    hooks: Any
    forward_level: int
    stream: Any  # the current CUDA stream of one device, or None
    excluded_keys: int  # The fields above imply these, except inside an operator.

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """A context in which the thread is in this state again."""
        now = restorable_state(None if self.stream is None else self.stream.device)
        if now == self:
            yield
            return
        included, excluded = map(
            torch._C.DispatchKeySet.from_raw_repr, (self.included_keys, self.excluded_keys)
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(pyfunctorch.temporarily_clear_interpreter_stack())
            is_inference = not included.has(torch._C.DispatchKey.ADInplaceOrView)
            stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(torch.set_grad_enabled(self.differentiates))
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            stack.enter_context(torch._C._ForceDispatchKeyGuard(included, excluded))
            while (inner := saved_tensor_hooks()) not in (None, self.hooks):
                torch._C._autograd._pop_saved_tensors_default_hooks()
                stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *inner)
            if now.stream != self.stream:
                stack.callback(now.stream.wait_stream, self.stream)
                stack.enter_context(torch.cuda.stream(self.stream))
            yield


def restorable_state(device: torch.device | None) -> ThreadState:
    return ThreadState(*thread_state(device), torch._C._dispatch_tls_local_exclude_set().raw_repr())  # type: ignore[call-arg]


def thread_state(device: torch.device | None) -> tuple[Any, ...]:
    """All but the last field of a `ThreadState`, with this device's stream if it has any."""
    return (
        torch.is_grad_enabled(),
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        autocast_state() if torch._C._is_any_autocast_enabled() else (),
        saved_tensor_hooks(),
        forward_ad._current_level,
        torch.cuda.current_stream(device) if device is not None and device.type == "cuda" else None,
    )


# Makes a tensor of a subclass that has no memory, from the class, a shape, `dtype` and `device`.
empty_wrapper = Tensor._make_wrapper_subclass
# After this, asking for a tensor's address is an error.
withhold_address = torch._C._set_throw_on_mutable_data_ptr

# Exchanges two tensors' memory, shapes and places in the autograd graph, but not their classes.
swap_contents = torch._C._swap_tensor_impl


def hidden_from_compiler(function: Function) -> Function:
    """As `torch.compiler.disable`, which would import the compiler."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable, function._torchdynamo_disable_msg = True, None  # type: ignore[attr-defined]
    return function


def wrap_opaque_calls(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wraps the calls that take tensors into C++ with no `__torch_function__`.

    They are those of custom autograd functions, TorchScript functions, `vmap` and checkpoints.
    """
    base: Any = torch.autograd.function._SingleLevelFunction
    vmap._flat_vmap = wrap(vmap._flat_vmap)
    frame: Any = checkpoint._CheckpointFrame
    if hasattr(frame, "save_inputs"):  # Earlier releases use an autograd function.
        frame.save_inputs = wrap(frame.save_inputs)
    base.apply = classmethod(wrap(vars(torch._C._FunctionBase)["apply"]))
    torch._C.ScriptFunction.__call__ = wrap(torch._C.ScriptFunction.__call__)  # type: ignore[method-assign]
