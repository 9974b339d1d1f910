"""Noticing the edits of a packed weight that torch's version counter misses."""

import functools
from typing import Any, NamedTuple

import numpy as np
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
    """Undoes `watch_edits`. Tracers refuse a subclass, and optimisers take a slow path for one."""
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
                restore_class(weight)


class WeightSample(NamedTuple):
    """Where to read a few of a weight's values, which reveal an edit of its memory, as by NumPy.

    They are the largest, and some of every output channel, input channel and tap. Comparing the
    whole weight would take as long as packing it again.
    """

    memory: np.ndarray  # a flat view, which may be read only while the weight keeps its address
    places: np.ndarray


def sample_of(filters: Tensor) -> WeightSample | None:
    """For [groups, outputs, inputs, taps]. It is None where reading would wait for a device."""
    if not placement.on_host(filters):
        return None
    groups, outputs, inputs, taps = filters.shape
    steps = np.arange(max(groups * outputs, inputs, taps, _LEAST_SAMPLES))
    indices = steps // outputs % groups, steps % outputs, steps % inputs, steps % taps
    largest = np.unravel_index(int(filters.abs().argmax()), filters.shape)
    strides = np.array(filters.stride())
    span = int(strides @ (np.array(filters.shape) - 1)) + 1
    # NumPy has no bfloat16, and `Tensor.numpy` would forbid resizing the weight's storage.
    memory = filters.as_strided([span], [1]).view(_INTEGERS[filters.itemsize])
    return WeightSample(np.from_dlpack(memory), strides @ np.column_stack([indices, largest]))
