"""A weight that is kept in the layout that a kernel reads, between calls."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends.interface import PreparedWeight
from ..backends.precision import EXACT
from ..functional.product import AsOperands
from ..torch_private import is_ordinary_call
from .guard import Guard
from .weight_edits import WeightSample, restore_class, sample_of, watch_edits


class PackedWeight(NamedTuple):
    weight: Tensor  # the layer's own
    dtype: torch.dtype  # of the features that it was packed for
    prepared: PreparedWeight
    sample: WeightSample | None
    guard: Guard


class Packing:
    """What `fuse` or `compile` keeps for one weight.

    Attributes:
        precision: what its products' factors are rounded to.
        folded: for `repr`, the names of the layers that the latest plan fused with its layer.
        packed: made by the first call, and again by the first after any change to the weight.
    """

    precision = EXACT  # also in a pickle that has none

    def __init__(self, precision: str = EXACT) -> None:
        self.precision = precision
        self.folded: list[str] = []
        self.packed: PackedWeight | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "packed": None}  # It is for one processor.

    def current(
        self, weight: Tensor, as_operands: AsOperands, dtype: torch.dtype
    ) -> PackedWeight | None:
        """The weight as it now is, packed for features of this type, or None if it cannot be."""
        packed = self.packed
        if packed and packed.weight is weight and packed.dtype is dtype and packed.guard.holds():
            return packed
        self.packed = None
        # Cache only a real tensor (not fake or meta) that has a version counter.
        if weight.is_inference():
            return None
        with torch.inference_mode(False):
            memory = weight.detach()  # A view of the parameter would keep torch from swapping it.
            if not is_ordinary_call(memory):
                return None
            filters = as_operands(memory, None)[0]
            backend = backends.for_device(weight.device)
            prepared = backend.prepare_weight(filters, dtype, self.precision, True)
            sample = sample_of(filters)
        watch_edits(weight)
        packed = PackedWeight(weight, dtype, prepared, sample, Guard(packed=[(weight, sample)]))
        self.packed = packed
        return packed

    def release(self, weight: Tensor) -> None:
        """Frees the packed copy, for as long as an optimiser or a tracer works on the weight."""
        self.packed = None
        restore_class(weight)
