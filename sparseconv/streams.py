"""Handing an object's tensors to another CUDA stream."""

from typing import Any

from torch import Tensor


def record_stream(owner: object, stream: Any) -> None:
    """Calls `Tensor.record_stream` on each GPU tensor that `owner` holds, however deeply.

    It looks into containers and this library's own objects, so no cache needs to list its tensors.
    """
    waiting, seen = list(vars(owner).values()), {id(owner)}
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            if not value.is_cpu:
                value.record_stream(stream)
            continue
        if isinstance(value, (dict, list, tuple)):
            waiting += value.values() if isinstance(value, dict) else value
        if type(value).__module__.startswith("sparseconv."):
            waiting += getattr(value, "__dict__", {}).values()
