"""Finding out whether a tensor was edited in place after something was cached from it."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from .backends import placement
from .torch_private import assert_in_graph, edit_count, is_exporting, is_ordinary_call


class Snapshot:
    """What a tensor held at one moment.

    On the host it keeps the values, which reveals any edit, even one through NumPy. Comparing them
    would synchronise a GPU, so there it relies on torch's version counter alone.

    Attributes:
        is_exposed: whether a user's code may hold the tensor. A compiled graph checks only those,
            since each check adds a pass over the values.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.is_exposed = not torch.compiler.is_compiling()
        self._version: int | None = None
        self._bytes: bytearray | None = None
        self._memory: Any = None  # the tensor's own bytes, for as long as it stays at their address
        self._values: Tensor | None = None
        if not isinstance(tensor, Tensor):  # A pytree may have any leaves.
            return
        if torch.compiler.is_dynamo_compiling():  # It cannot read a version counter.
            if placement.on_host(tensor) and not is_exporting():
                self._values = tensor.flatten().clone()
        elif is_exporting():
            self._version = edit_count(tensor)
        elif is_ordinary_call(tensor):
            self._version = edit_count(tensor)
            if placement.on_host(tensor) and tensor.numel():
                self._bytes = bytearray(tensor.contiguous().numpy().data)
                with torch.inference_mode(False):
                    self._values = torch.frombuffer(self._bytes, dtype=tensor.dtype)
                if tensor.is_contiguous():
                    self._memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())

    def require_unchanged(self, tensor: Tensor, message: str) -> None:
        """Raises a `RuntimeError` if the tensor has been edited, in a compiled graph too."""
        if torch.compiler.is_dynamo_compiling():
            if self.is_exposed and self._values is not None and not is_exporting():
                assert_in_graph((tensor.flatten() == self._values).all(), message)
            return
        if self._memory is not None and ctypes.addressof(self._memory) == tensor.data_ptr():
            is_same = self._bytes == self._memory  # This is many times faster than `torch.equal`.
        elif self._values is None or not is_ordinary_call(tensor):
            is_same = self._version is None or self._version == edit_count(tensor)
        else:
            is_same = torch.equal(tensor.flatten(), self._values)
        if not is_same:
            raise RuntimeError(message)
