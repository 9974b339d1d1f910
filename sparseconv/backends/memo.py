"""What a backend works out from a tensor, kept for as long as that tensor lives unchanged."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_known = WeakIdKeyDictionary()


def memo(tensor: Tensor) -> dict[Hashable, Any]:
    """The tensor's own dictionary. An entry that refers to the tensor keeps both for ever."""
    if tensor.is_inference():  # It has no version, so a change to it could not be seen.
        return {}
    state = tensor._version, tensor.data_ptr()
    known_state, entries = _known.get(tensor, (None, {}))
    if known_state != state:
        _known[tensor] = state, (entries := {})
    return entries


def remembered(tensor: Tensor, make: Callable[..., Any], *arguments: Hashable) -> Any:
    """`make(tensor, *arguments)`, worked out once."""
    entries, key = memo(tensor), (make, arguments)
    if key not in entries:
        entries[key] = make(tensor, *arguments)
    return entries[key]
