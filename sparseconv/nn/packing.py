"""The base of every convolution layer, ours and the drop-ins', and a fused one's packed weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.precision import EXACT
from ..cache import Cache
from ..functional.product import Product, matched_operands, uncast_parameter
from ..handover import Reader
from ..ops.registry import autocast, autocast_type, needs_derivative
from ..rulebook import Rulebook
from ..torch_private import UpgradesState, edit_count, is_call_watched, is_ordinary_call, registered
from .roles import Convolution
from .weight_edits import WeightSample, restore_class, watch_edits

# How a convolution's output reads its input: through a rulebook, or row by row if that is None.
# Where a drop-in's original does something else, as on repeated sites, it is a function from the
# input's features to the output's.
Rule = Rulebook | None | Callable[[Tensor], Tensor]


class _Packed(NamedTuple):
    weight: Tensor  # the layer's own
    memory: Tensor  # a view of it, so that no other weight can be given its address
    state: tuple[Any, ...]  # what the weight was like, and what features it was packed for
    filters: Tensor
    cache: Cache
    sample: WeightSample


class Packing:
    """What `fuse` adds to a convolution.

    Attributes:
        folded: the names of the layers that its kernel takes in, for `repr`.
        packed: made by the first call, and again by the first after any change to the weight.
        precision: what its products' factors are rounded to.
    """

    precision = EXACT  # also in a pickle that has none

    def __init__(self) -> None:
        self.folded: list[str] = []
        self.packed: _Packed | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "packed": None}  # It is for one processor.


class Packable(UpgradesState):
    """A convolution layer. Once fused, it keeps its weight in the layout that a kernel reads."""

    _packing: Packing | None = None
    _weight_name = "weight"
    _reads_numbers = False  # whether `_prepare_work` may read the values of its input's features

    def _route(self, x: Any, target: Any = None) -> tuple[Rule, Any]:
        """Checks the input and finds the output sites, without reading the features' values.

        It returns the rule by which the output reads the input, and a new sparse tensor on the
        output sites, whose features the caller sets.
        """
        raise NotImplementedError

    def _convolve(self, x: Any, target: Any = None) -> Any:
        """A layer's `forward`."""
        work, output = self._prepare_work(x, target)
        setattr(output, output._features_name, finished(work))
        return output

    def _multiply(self, features: Tensor, rulebook: Rulebook | None) -> Tensor:
        """The layer's product alone, for a rule that is a function."""
        return self._product_of(features, rulebook).compute()

    def _as_operands(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Views of the layer's parameters as filters and as a vector."""
        return self._as_filters(weight), bias

    def _product_of(self, features: Tensor, rulebook: Rulebook | None) -> Product:
        weight, bias = registered(self, self._weight_name), getattr(self, "bias", None)
        return Product(
            rulebook, *self._operands(features, weight, self._as_operands(weight, bias)[1])
        )

    def _prepare_work(self, x: Any, target: Any = None) -> tuple[Product | Tensor, Any]:
        rule, output = self._route(x, target)
        return rule(x._values) if callable(rule) else self._product_of(x._values, rule), output

    def _reader(self, like: Tensor) -> Reader | None:
        """A `Convolution`'s `reader`."""
        packing = self._packing
        if packing is None or packing.precision == EXACT:
            return None
        weight = registered(self, self._weight_name)
        is_alike = weight.dtype == like.dtype == autocast_type(like) == torch.float32
        if (
            not is_alike
            or weight.device != like.device
            or needs_derivative(getattr(self, "bias", None))
        ):
            return None
        packed = self._packed_weight(packing, weight, like)
        return packed and Reader(
            packed.filters, packed.cache, packing.precision, self._reads_numbers
        )

    def _as_filters(self, weight: Tensor) -> Tensor:
        """A view of the layer's weight as [groups, outputs, inputs, taps]."""
        raise NotImplementedError

    def _operands(
        self, features: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None, Cache | None, str]:
        """The fields of a `Product` that follow its rulebook."""
        features, packing = autocast(features), self._packing
        packed = None if packing is None else self._packed_weight(packing, weight, features)
        if packed is None:
            filters = self._as_filters(uncast_parameter("weight", weight, features))
            cache = None if packing is None else Cache()
        else:
            filters, cache = packed.filters, packed.cache
        precision = EXACT if packing is None else packing.precision
        return *matched_operands(features, filters, bias), cache, precision

    def _packed_weight(self, packing: Packing, weight: Tensor, features: Tensor) -> _Packed | None:
        """What is kept of the weight as it now is, or None if nothing can be."""
        if torch.compiler.is_compiling():
            return None
        if not is_ordinary_call():  # A tracer is at work, and it must see the weight itself.
            packing.packed = None
            restore_class(weight)
            return None
        packed = packing.packed
        if packed and packed.weight is weight and packed.state == _state(weight, features):
            if packed.sample.is_current():
                return packed
            torch.autograd.graph.increment_version(weight)  # torch has not counted this edit.
        # Cache only a real tensor (not fake or meta) that needs no gradient and has a version.
        packing.packed = None
        if not isinstance(weight, Tensor) or weight.requires_grad or weight.is_inference():
            return None
        with torch.inference_mode(False):
            memory = weight.detach()  # A view of the parameter would keep torch from swapping it.
            if not is_ordinary_call(memory):
                return None
            filters = self._as_filters(uncast_parameter("weight", memory, features))
            sample = WeightSample(filters)
        watch_edits(weight)
        state = _state(weight, features)
        packed = _Packed(weight, memory, state, filters, Cache(subject=(id(self), state)), sample)
        packing.packed = packed
        return packed

    def __repr__(self) -> str:
        if self._packing is None:
            return super().__repr__()
        precision = self._packing.precision
        notes = ["packed" if precision == EXACT else precision, *self._packing.folded]
        return f"{super().__repr__()} [fused: {', '.join(notes)}]"


def _state(weight: Tensor, features: Tensor) -> tuple[Any, ...]:
    """All that a packed weight depends on."""
    types = weight.dtype, autocast_type(weight), features.dtype
    memory = weight.data_ptr(), weight.shape, weight.stride()
    return edit_count(weight), memory, weight.requires_grad, types, features.device


def as_convolution(layer: Packable) -> Convolution:
    """Its role in merging."""
    return Convolution(layer._prepare_work, layer._reader)


def finished(work: Product | Tensor) -> Tensor:
    """The features that a convolution's `prepare` stands for, with no layer joined to it."""
    return work.compute() if isinstance(work, Product) else work


def start_packing(layer: Packable) -> None:
    """Fuses a layer, unless a hook or a `forward` of the user's might edit its weight unseen."""
    has_our_forward = getattr(layer.forward, "__module__", "").startswith("sparseconv.")
    is_safe = has_our_forward and not is_call_watched(layer)
    layer._packing = Packing() if is_safe else None
    if is_safe:
        watch_edits(registered(layer, layer._weight_name))


def filters_of(layer: Packable) -> Tensor:
    """Its weight, as [groups, outputs, inputs, taps]."""
    return layer._as_filters(getattr(layer, layer._weight_name))


def packing_of(layer: torch.nn.Module) -> Packing | None:
    """None unless it is a fused convolution."""
    return layer._packing if isinstance(layer, Packable) else None
