"""What a backend works out from a tensor, kept for as long as that tensor lives unchanged."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

# By `id`, since a look-up in torch's `WeakIdKeyDictionary` takes as long as a small kernel.
_known: dict[int, tuple[tuple[int, int], dict[Hashable, Any], weakref.ref[Tensor]]] = {}


def memo(tensor: Tensor) -> dict[Hashable, Any]:
    """The tensor's own dictionary. An entry that refers to the tensor keeps both for ever."""
    if tensor.is_inference():  # It has no version, so a change to it could not be seen.
        return {}
    state, known = (tensor._version, tensor.data_ptr()), _known.get(key := id(tensor))
    if known is None or known[0] != state:
        forget = _known.pop  # This module's names may go before the tensor does.
        known = _known[key] = state, {}, weakref.ref(tensor, lambda _: forget(key, None))
    return known[1]


def recall(tensor: Tensor, key: Hashable) -> Any:
    """An entry or None, leaving no trace on a tensor that has no dictionary."""
    return memo(tensor).get(key) if id(tensor) in _known else None


def remembered(tensor: Tensor, make: Callable[..., Any], *arguments: Hashable) -> Any:
    """`make(tensor, *arguments)`, worked out once."""
    entries, key = memo(tensor), (make, arguments)
    if key not in entries:
        entries[key] = make(tensor, *arguments)
    return entries[key]
