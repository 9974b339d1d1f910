"""The bases of sparse modules, and how a container tells one from a plain module."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from .. import checks
from ..checks import PerAxis
from ..fusion.roles import RowRule, declare_library
from ..tensor import SparseTensor, trusted_tensor
from ..window import Shape, Window
from .lookalikes import refuse_lookalikes
from .single_row import call_on_rows

Device = torch.device | str | None

_DEFAULTS = {
    "stride": 1,
    "padding": 0,
    "output_padding": 0,
    "dilation": 1,
    "groups": 1,
    "sites": "reach",
    "count_inactive": True,
    "overlap_grad": "sum",
}


class SparseModule(torch.nn.Module):
    """A module that takes a `SparseTensor`.

    A container hands the whole tensor to a module that is or holds one of these, and only the
    features to any other. So subclass this if your module has no sparse layer inside it.
    """


class Windowed(SparseModule):
    """A family of layers. `class Conv3d(Conv, dimensions=3)` makes one member of it."""

    dimensions: int
    kernel_size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    _members: dict[int, Any]

    def __init_subclass__(cls, dimensions: int | None = None) -> None:
        super().__init_subclass__()
        if dimensions is None:
            cls._members = {}
        else:
            family: Any = cls.__base__
            family._members[dimensions] = cls
            cls.dimensions, cls.__doc__ = dimensions, family.__doc__

    def output_shape(self, input_shape: PerAxis) -> Shape:
        """The `spatial_shape` of the output, for an input with this one."""
        return self._output_shape(checks.integers("input_shape", input_shape, self.dimensions))

    def _output_shape(self, input_shape: Shape) -> Shape:
        return self._window().output_shape(input_shape)

    def _window(self) -> Window:
        return Window(self.kernel_size, self.stride, self.padding, self.dilation)

    def _settings(self) -> str:
        """For `repr`: the kernel size, and what else is not at its usual value."""
        parts = [f"kernel_size={self.kernel_size}"]
        for name, usual in _DEFAULTS.items():
            value = getattr(self, name, usual)
            if value not in (usual, (usual,) * self.dimensions):
                parts.append(f"{name}={value!r}")
        return ", ".join(parts if getattr(self, "bias", 0) is not None else [*parts, "bias=False"])


def member_of(family: type[Windowed], dimensions: int) -> Any:
    """A family's class for a number of dimensions."""
    return family._members[checks.integer("dimensions", dimensions, 1, len(family._members))]


def members_of(*families: type[Windowed]) -> list[Any]:
    return [member for family in families for member in family._members.values()]


@contextmanager
def placed(module: torch.nn.Module, device: Device, dtype: torch.dtype | None) -> Iterator[None]:
    """Gives the children made within it a device and a type, which a norm's factory cannot take."""
    with nullcontext() if device is None else torch.device(device):
        yield
    if dtype is not None:
        module.to(dtype=dtype)


def _is_plain(module: torch.nn.Module) -> bool:
    """Whether it neither is nor holds a sparse module."""
    return not isinstance(module, SparseModule) and all(map(_is_plain, module.children()))


def _on_features(module: torch.nn.Module, x: SparseTensor) -> SparseTensor:
    refuse_lookalikes(module)
    return x.with_features(call_on_rows(module, x.features))


ON_FEATURES = RowRule(SparseTensor, applies_to=_is_plain, apply=_on_features)
declare_library(
    SparseTensor,
    with_features=lambda x, features: trusted_tensor(features, x.metadata),
    adds_by_row=lambda x, y: x.metadata is y.metadata,
)
