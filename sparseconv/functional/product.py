"""A convolution's arithmetic, checked and ready to run, whichever layer or function it is for."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import checks, ops
from ..backends.precision import EXACT
from ..backends.reference import FixedNorm
from ..cache import Cache
from ..handover import Handover
from ..ops.registry import autocast, autocast_type, needs_derivative
from ..rulebook import Rulebook
from ..torch_private import is_ordinary_call


class Product(NamedTuple):
    """Each output row is the bias, plus each tap's filter times the input row that it reads."""

    rulebook: Rulebook | None  # None for one tap through which each row reads itself
    features: Tensor  # [N, groups * inputs]
    filters: Tensor  # [groups, outputs, inputs, taps]
    bias: Tensor | None
    weight_cache: Cache | None = None  # a fused layer's, in which a backend packs the filters
    precision: str = EXACT  # a fused layer's, for `with_epilogue`
    words: Tensor | None = None  # If given, `with_epilogue` reads them and not the features.

    def result_shape(self) -> tuple[int, int]:
        rows = self.features.shape[0] if self.rulebook is None else self.rulebook.table.shape[1]
        return rows, self.filters.shape[0] * self.filters.shape[1]

    def takes_epilogue(self) -> bool:
        """Whether `with_epilogue` may run it, which has no derivative.

        A traced graph may be differentiated later, so there only a fused layer's product does.
        """
        operands = self.features, self.filters, self.bias
        if needs_derivative(*operands):
            return False
        return self.weight_cache is not None or is_ordinary_call(*operands)

    def compute(self, recipe: ops.Recipe | None = None) -> Tensor:
        """The result. Given the `recipe` of the features, autograd keeps that in their place."""
        if self.weight_cache is not None and self.takes_epilogue():
            return self.with_epilogue(None, None, None)
        if self.rulebook is None:
            return torch.nn.functional.linear(self.features, self.filters.squeeze(0, 3), self.bias)
        return ops.gather_multiply(self.features, self.filters, self.bias, self.rulebook, recipe)

    def with_epilogue(
        self,
        norm: FixedNorm | None,
        residual: Tensor | None,
        slope: float | None,
        handover: Handover | None = None,
    ) -> Tensor:
        """The result after a norm, a sum and an activation, which the kernel does as it stores."""
        rulebook, features, filters, bias, weight_cache, precision, words = self
        if rulebook is None:
            rows = torch.arange(features.shape[0], dtype=torch.int32, device=features.device)
            rulebook = Rulebook(rows[None], None)
        operands = features if words is None else words, filters, bias, rulebook
        epilogue = norm, residual, slope
        return ops.fused_multiply(*operands, *epilogue, weight_cache, precision, handover)


def multiply(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    as_operands: Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | None]],
    rulebook: Rulebook | None,
) -> Tensor:
    """A convolution's checked arithmetic. `as_operands` views its parameters as filters and a vector."""
    features = autocast(features)
    filters, bias = as_operands(uncast_parameter("weight", weight, features), bias)
    return Product(rulebook, *matched_operands(features, filters, bias)).compute()


def as_filters(weight: Tensor, groups: int, transposed: bool) -> Tensor:
    """A view of torch's layout as [groups, outputs, inputs, taps]."""
    groups = checks.integer("groups", groups)
    if weight.ndim < 3 or weight.numel() == 0 or weight.shape[0] % groups:
        layout = "in, out / groups" if transposed else "out, in / groups"
        raise ValueError(
            f"weight must be [{layout}, *kernel] with groups={groups}, "
            f"but has shape {list(weight.shape)}"
        )
    filters = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
    return filters.transpose(1, 2) if transposed else filters


def matched_operands(
    features: Tensor, filters: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The three as a `Product` takes them, with their channels checked against each other."""
    groups, outputs, inputs, _ = filters.shape
    check_channels(features, groups * inputs)
    if bias is not None:
        bias = uncast_parameter("bias", bias, features)
        if bias.shape != (groups * outputs,):
            raise ValueError(
                f"bias must have shape [{groups * outputs}], one value per output "
                f"channel, but has shape {list(bias.shape)}"
            )
    if groups > 1 and outputs > 1 and inputs == 1:
        # Several outputs per input channel: depthwise still, once each has its own copy.
        copies = features[:, :, None].expand(-1, -1, outputs).flatten(1)
        return copies.contiguous(), filters.flatten(0, 1)[:, None], bias
    return features, filters, bias


def parameter(name: str, value: Tensor, features: Tensor) -> Tensor:
    """A weight or bias after autocast, checked against the features that it will meet."""
    return autocast(uncast_parameter(name, value, features))


def uncast_parameter(name: str, value: Tensor, features: Tensor) -> Tensor:
    """As `parameter`, for a `Product`, whose kernel does autocast's rounding."""
    checks.floating("features", features)
    value = checks.tensor(name, value)
    checks.same_device(name, value, "the input", features)
    if (dtype := autocast_type(value)) != features.dtype:
        raise TypeError(
            f"{name} is {dtype} but the features are {features.dtype}; "
            f"convert one, as with x.to({dtype})"
        )
    return value


def check_channels(features: Tensor, channels: int) -> None:
    if features.shape[1] != channels:
        raise ValueError(
            f"this layer takes {channels} channels, but the input has {features.shape[1]}"
        )
