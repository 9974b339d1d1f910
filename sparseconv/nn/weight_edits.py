"""Noticing the edits of a fused layer's weight that torch's version counter misses."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..backends import placement

_LEAST_SAMPLES = 64
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # By size in bytes.


class VersionedParameter(Parameter):
    """A parameter whose `.data` shares its version counter, so that an edit through it counts."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


def watch_edits(weight: Any) -> None:
    """Makes a plain parameter count edits through `.data` and by fused optimisers."""
    if type(weight) is Parameter:
        weight.__class__ = VersionedParameter
        _watch_optimizers()


def restore_class(weight: Any) -> None:
    """Undoes `watch_edits`, since tracers such as `make_fx` refuse a subclass."""
    if type(weight) is VersionedParameter:
        weight.__class__ = Parameter  # type: ignore[assignment]


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_count_step)


def _count_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if type(weight) is VersionedParameter and weight.grad is not None:
                torch.autograd.graph.increment_version(weight)


class WeightSample:
    """A few of a weight's values, which reveal an edit of its memory on the host, as by NumPy.

    It has the largest, and some of every output channel, input channel and tap. Comparing the whole
    weight would take as long as packing it again.
    """

    def __init__(self, filters: Tensor) -> None:
        """`filters` is the weight as [groups, outputs, inputs, taps]."""
        self._bits = None
        if placement.on_host(filters) and filters.numel():
            groups, outputs, inputs, taps = filters.shape
            steps = torch.arange(max(groups * outputs, inputs, taps, _LEAST_SAMPLES), device="cpu")
            places = (steps % (groups * outputs) * inputs + steps % inputs) * taps + steps % taps
            self._places = torch.cat([places, filters.abs().argmax()[None]])
            # Integers, because a NaN would never equal itself.
            self._bits = filters.view(_INTEGERS[filters.itemsize])
            self._values = self._bits.take(self._places)

    def is_current(self) -> bool:
        return self._bits is None or torch.equal(self._bits.take(self._places), self._values)
