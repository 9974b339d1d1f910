"""A deep copy of a model, whose lambdas and hooks act on the copy and not on the original.

`copy.deepcopy` shares functions, so one that closes over `self` would go on running the original.
Here such a function is made again around the copy's objects. Where that is impossible, as when it
finds the model in a global variable, the copy is refused.
"""

import copy
import dis
import inspect
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

_WRAPPERS = FunctionType, MethodType, BuiltinMethodType, partial, weakref.ref, tuple, set
_LIBRARIES = "sparseconv", "torch"  # Their global variables hold no user's model.


def copy_model(model: Module) -> Module:
    """Raises a `ValueError` that names any function that can reach only the original's layers."""
    groups = [vars(module).get("process_group") for module in model.modules()]
    memo: dict[int, Any] = {id(group): group for group in groups}  # They cannot be copied.
    with torch.inference_mode(False), torch.no_grad(), _CopyingResults():
        result = copy.deepcopy(model, memo)
    originals = memo.pop(id(memo))  # `deepcopy` lists here all that it has copied.
    copies = {id(original): memo[id(original)] for original in originals}
    holders = [_holder(each) for each in copies.values()]
    slots = [(holder, key) for holder in holders for key in _keys(holder)]

    rebinder = _Rebinder(copies)
    for holder, key in slots:
        if isinstance(holder[key], _WRAPPERS):
            holder[key] = rebinder.rebound(holder[key])
    held = [holder[key] for holder, key in slots if isinstance(holder[key], _WRAPPERS)]

    parts = {id(each) for each in (*model.modules(), *model.parameters(), *model.buffers())}
    shared = {}
    methods = _attributes(list({type(module) for module in result.modules()}), {"forward"})
    for function in (*held, *methods):
        for used in _used_by(function):
            if id(used) in parts:
                raise ValueError(
                    f"cannot copy this model: {_describe(function)} reaches its "
                    f"{type(used).__name__} through a global variable or another object, so the "
                    "copy would run the original; use self, or the module that a hook is given"
                )
            if id(used) in copies:
                shared[id(copies[id(used)])] = used
    # Plain data that a function finds in a global variable stays shared with the copy.
    for holder, key in slots:
        holder[key] = shared.get(id(holder[key]), holder[key])
    return result


class _CopyingResults(torch.overrides.TorchFunctionMode):
    """Lets `deepcopy` take a tensor that autograd computed, such as a pruned layer's weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


class _Rebinder:
    """Makes functions and their wrappers again around `copies`, which are by the original's id."""

    def __init__(self, copies: dict[int, Any]) -> None:
        self._copies, self._made = copies, dict[int, tuple[Any, Any]]()
        self._own = set(map(id, copies.values()))

    def rebound(self, value: Any) -> Any:
        """`value` itself, unless it uses something of the original's."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if id(value) in self._own and not isinstance(value, _WRAPPERS):
            return value
        if id(value) not in self._made:
            self._made[id(value)] = value, value  # This ends any cycle, and keeps the id in use.
            if any(id(used) in self._copies for used in _used_by(value)):
                self._made[id(value)] = value, self._remade(value)
        return self._made[id(value)][1]

    def _remade(self, value: Any) -> Any:
        rebound = self.rebound
        if isinstance(value, FunctionType):
            cells = tuple(map(rebound, value.__closure__ or ()))
            twin = FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
            for name in "__defaults__", "__kwdefaults__", "__qualname__":
                setattr(twin, name, rebound(getattr(value, name)))
            vars(twin).update(rebound(vars(value)))
            return twin
        if isinstance(value, CellType):
            return CellType(rebound(value.cell_contents))
        if isinstance(value, MethodType):
            return MethodType(rebound(value.__func__), rebound(value.__self__))
        if isinstance(value, BuiltinMethodType):
            return getattr(rebound(value.__self__), value.__name__)
        if isinstance(value, partial):
            return type(value)(rebound(value.func), *rebound(value.args), **rebound(value.keywords))
        if isinstance(value, weakref.ref):
            return weakref.ref(rebound(value()))
        if type(value) is dict:
            return {rebound(key): rebound(each) for key, each in value.items()}
        return type(value)(map(rebound, value)) if type(value) in (list, tuple, set) else value


def _holder(value: Any) -> Any:
    """The list or dictionary in which an object keeps others."""
    return value if isinstance(value, (dict, list)) else getattr(value, "__dict__", {})


def _keys(holder: Any) -> list[Any]:
    return list(holder if isinstance(holder, dict) else range(len(holder)))


def _used_by(start: Any) -> Iterator[Any]:
    """All that calling a value can reach. In objects, it follows the attributes that code names."""
    waiting, names, objects, seen = [start], {"__call__"}, list[Any](), dict[int, Any]()
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, (type, ModuleType, str, int, float)):
            continue
        seen[id(value)] = value  # Holding it keeps its id from being used again.
        yield value
        if (references := _references(value)) is None:
            objects.append(value)
            waiting += _attributes([value], names)
        else:
            waiting += references
        if isinstance(value, FunctionType):
            new = {name for code in _nested(value.__code__) for name in code.co_names} - names
            names |= new
            waiting += _attributes(objects, new)


def _attributes(objects: list[Any], names: set[str]) -> list[Any]:
    """Without running properties or `__getattr__`. A method comes as its plain function."""
    return [inspect.getattr_static(each, name, None) for each in objects for name in names]


def _references(value: Any) -> list[Any] | None:
    """What a function, a wrapper or a container holds. None for any other object."""
    if isinstance(value, FunctionType):
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *_globals(value)]
    if isinstance(value, CellType):
        with suppress(ValueError):  # Its variable has not been assigned.
            return [value.cell_contents]
    if isinstance(value, (MethodType, BuiltinMethodType)):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, (dict, list, tuple, set)):
        return [*value, *(value.values() if isinstance(value, dict) else ())]
    return [] if isinstance(value, (Module, Tensor)) or not hasattr(value, "__dict__") else None


def _globals(function: FunctionType) -> list[Any]:
    """The values of the global variables that it reads."""
    if function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return []
    steps = [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]
    return [function.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _describe(value: Any) -> str:
    function = next((each for each in _used_by(value) if isinstance(each, FunctionType)), None)
    if function is None:
        return f"a {type(value).__name__}"
    code = function.__code__
    return f"{function.__qualname__} ({code.co_filename}, line {code.co_firstlineno})"
