"""Multi-head self-attention among nearby sites."""

from collections.abc import Sequence, Sized

import torch

from .. import checks, functional
from ..checks import PerAxis
from ..functional.attention import checked_curve, checked_window
from ..tensor import SparseTensor, check_sparse
from .module import Device, SparseModule
from .rowwise import Linear, call_linear


class _Attention(SparseModule):
    """A linear layer to queries, keys and values, and another after the heads are joined."""

    def __init__(
        self, channels: int, heads: int, bias: bool, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.channels = checks.integer("channels", channels)
        self.heads = checks.integer("heads", heads)
        if self.channels % self.heads:
            raise ValueError(f"heads={heads} must divide channels={channels}")
        self.qkv = Linear(self.channels, 3 * self.channels, bias, device, dtype)
        self.proj = Linear(self.channels, self.channels, bias, device, dtype)


class WindowAttention(_Attention):
    """Attention among each sample's sites that have the same `floor((c + shift) / window_size)`.

    Args:
        shift: in cells, or True for half a window.
    """

    def __init__(
        self,
        channels: int,
        heads: int,
        window_size: PerAxis,
        shift: PerAxis | bool = 0,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, heads, bias, device, dtype)
        checked_window(window_size, shift, _dimensions(window_size, shift))
        self.window_size, self.shift = window_size, shift

    def forward(self, x: SparseTensor) -> SparseTensor:
        check_sparse("the input", x)
        mixed = functional.window_attention(
            call_linear(self.qkv, x), self.heads, self.window_size, self.shift
        )
        return call_linear(self.proj, mixed)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, window_size={self.window_size}, shift={self.shift}"


class SerializedAttention(_Attention):
    """Attention within runs of `patch_size` sites along a curve: see `functional.serialize`.

    Each sample starts a new run. A call may name another `curve` or other `axes` for itself.
    """

    def __init__(
        self,
        channels: int,
        heads: int,
        patch_size: int,
        curve: str = "z",
        *,
        axes: Sequence[int] | None = None,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, heads, bias, device, dtype)
        checked_curve(curve, axes, _dimensions(axes))
        self.patch_size = checks.integer("patch_size", patch_size)
        self.curve, self.axes = curve, axes

    def forward(
        self, x: SparseTensor, curve: str | None = None, *, axes: Sequence[int] | None = None
    ) -> SparseTensor:
        check_sparse("the input", x)
        curve, axes = self.curve if curve is None else curve, self.axes if axes is None else axes
        qkv = call_linear(self.qkv, x)
        return call_linear(
            self.proj,
            functional.serialized_attention(qkv, self.heads, self.patch_size, curve, axes=axes),
        )

    def extra_repr(self) -> str:
        axes = "" if self.axes is None else f", axes={self.axes}"
        return f"heads={self.heads}, patch_size={self.patch_size}, curve={self.curve!r}{axes}"


def _dimensions(*settings: object) -> int:
    """As many as the first list has, so that settings can be checked before there is an input."""
    return next((len(each) for each in settings if isinstance(each, Sized)), 1)
