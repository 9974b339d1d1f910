"""The base of every sparse tensor, ours and the drop-ins', which lets other tools reach features.

As a sparse matrix does, a sparse tensor has values and a structure. Its values are the features.
Tools that walk a model's inputs and outputs see it as a dataclass or a pytree node of those two, so
they can cast or hook the features and put the tensor together again, with its rulebooks.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from .streams import record_stream
from .torch_private import ignore_backward_hook_warning, pytree

Self = TypeVar("Self", bound="SparseTensorBase")


class Structure:
    """A sparse tensor without its features. It is opaque, so no tool casts or copies the sites."""

    def __init__(self, x: "SparseTensorBase") -> None:
        self.kind, self.attributes = type(x), dict(vars(x))
        del self.attributes[x._features_name]

    def filled(self, features: Any) -> Any:
        """A sparse tensor of this structure, with these features."""
        x = object.__new__(self.kind)
        x._structure, x._values = self, features
        return x


@dataclasses.dataclass(init=False, repr=False, eq=False, match_args=False)
class _Fields:
    _structure: Any
    _values: Any


class SparseTensorBase(_Fields):
    """Its conversions are torch's, on the features. The result is on the same sites."""

    _features_name: ClassVar[str]  # the attribute that holds the features

    def __init_subclass__(cls, has_own_pytree_node: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = _accepting_fields(cls.__init__)  # type: ignore[method-assign]
        if not has_own_pytree_node:
            pytree.register_pytree_node(
                cls,
                lambda x: ([x._values], x._structure),
                lambda leaves, structure: structure.filled(*leaves),
                flatten_with_keys_fn=lambda x: (
                    [(pytree.GetAttrKey(x._features_name), x._values)],
                    x._structure,
                ),
            )
        ignore_backward_hook_warning(cls)

    @property
    def _structure(self) -> Structure:
        return Structure(self)

    @_structure.setter
    def _structure(self, structure: Structure) -> None:
        vars(self).update(structure.attributes)

    @property
    def _values(self) -> Any:
        return getattr(self, self._features_name)

    @_values.setter
    def _values(self, features: Any) -> None:
        setattr(self, self._features_name, features)
        if isinstance(features, Tensor):  # A pytree may have any leaves.
            self._move_sites(features.device)

    def _move_sites(self, device: torch.device) -> None:
        """Brings the coordinates to the features' device, if they are elsewhere."""

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device

    @property
    def requires_grad(self) -> bool:
        return self._values.requires_grad

    def is_floating_point(self) -> bool:
        return self._values.is_floating_point()

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        self._values.requires_grad_(requires_grad)
        return self

    def to(self: Self, *args: Any, **kwargs: Any) -> Self:
        """As `Tensor.to` on the features. The sites follow them to another device."""
        return self._structure.filled(self._values.to(*args, **kwargs))

    def cpu(self: Self) -> Self:
        return self.to("cpu")

    def cuda(self: Self, device: Any = None, non_blocking: bool = False) -> Self:
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def bfloat16(self: Self) -> Self:
        return self.to(torch.bfloat16)

    def half(self: Self) -> Self:
        return self.to(torch.float16)

    def float(self: Self) -> Self:
        return self.to(torch.float32)

    def double(self: Self) -> Self:
        return self.to(torch.float64)

    def detach(self: Self) -> Self:
        return self._structure.filled(self._values.detach())

    def clone(self: Self) -> Self:
        """A copy of the features, on the same sites."""
        return self._structure.filled(self._values.clone())

    def contiguous(self: Self) -> Self:
        return self._structure.filled(self._values.contiguous())

    def record_stream(self, stream: Any) -> None:
        """As `Tensor.record_stream`, for the features, the coordinates and the rulebooks."""
        record_stream(self, stream)


def _accepting_fields(initialize: Callable[..., None]) -> Callable[..., None]:
    """A constructor that `dataclasses.replace` can call too, which passes the fields by name."""

    @functools.wraps(initialize)
    def either(self: SparseTensorBase, /, *args: Any, **kwargs: Any) -> None:
        if "_structure" in kwargs:
            self._structure, self._values = kwargs["_structure"], kwargs["_values"]
        else:
            initialize(self, *args, **kwargs)

    return either


def split_features(value: Any) -> tuple[Any, Callable[[Any], Any]]:
    """A value, or a tuple of them, with features in place of sparse tensors, and how to undo that.

    The function takes other features. It holds none itself, so it keeps no activations alive.
    """
    if isinstance(value, SparseTensorBase):
        return value._values, value._structure.filled
    if not (isinstance(value, tuple) and any(isinstance(v, SparseTensorBase) for v in value)):
        return value, lambda same: same
    parts, joins = zip(*map(split_features, value), strict=True)
    make = getattr(type(value), "_make", tuple)  # A named tuple has `_make`.
    return parts, lambda new: make(join(part) for join, part in zip(joins, new, strict=True))
