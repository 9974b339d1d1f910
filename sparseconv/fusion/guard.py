"""A quick test that nothing has changed which a plan or a packed weight was made from.

A guard runs on every call, over hundreds of modules and tensors. So it compares flat lists that
`map` reads, with no loop in Python.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Module

from .. import backends
from ..torch_private import GLOBAL_HOOKS, VERSION, hooks_of, registries_of
from .weight_edits import WeightSample

_FORWARD, _REQUIRES_GRAD = operator.attrgetter("forward"), operator.attrgetter("requires_grad")
_LAYOUT = operator.attrgetter("__class__", "dtype", "shape")


class Guard:
    """What some modules and tensors were like when it was made.

    Args:
        modules: watched for any new attribute, child, parameter, buffer, hook or class.
        called: modules that a plan only calls, because of their class or their hooks.
        tensors: watched for their addresses and for `requires_grad`. Their values may change.
        weights: watched for their layouts too.
        packed: weights that are watched for their values too, each with its sample if it has one.
    """

    def __init__(
        self,
        *,
        modules: Sequence[Module] = (),
        called: Sequence[Module] = (),
        tensors: Sequence[Tensor] = (),
        weights: Sequence[Tensor] = (),
        packed: Sequence[tuple[Tensor, WeightSample | None]] = (),
    ) -> None:
        self._modules = [*modules, *called]
        self._classes = list({type(each) for each in modules})
        registries = [registry for each in modules for registry in registries_of(each)]
        hooks = [registry for each in self._modules for registry in hooks_of(each)]
        self._sized = [*registries, *hooks, *GLOBAL_HOOKS]
        self._views = [registry.values() for registry in registries if registry]
        self._entries = list(itertools.chain.from_iterable(self._views))

        self._packed = [weight for weight, _ in packed]
        self._weights = [*weights, *self._packed]
        self._tensors = [*tensors, *self._weights]
        # While these live, no other tensor can be given one of the addresses.
        self._memory = [each.detach() for each in self._tensors]
        self._devices = list({each.device for each in self._weights})
        self._state = self._read_state()

        samples = [sample for _, sample in packed if sample is not None]
        self._sampled = [each.memory for each in samples], [each.places for each in samples]
        self._values = self._read_samples()

    def holds(self) -> bool:
        entries = itertools.chain.from_iterable(self._views)
        return (
            self._read_state() == self._state
            and all(map(operator.is_, entries, self._entries))
            and self._read_samples() == self._values  # last, when the addresses are known to stand
        )

    def _read_state(self) -> list[Any]:
        state: list[Any] = [
            *map(type, self._modules),
            *map(_FORWARD, self._classes),
            *map(len, self._sized),
            *map(Tensor.data_ptr, self._tensors),
            *map(_REQUIRES_GRAD, self._tensors),
            *map(_LAYOUT, self._weights),
            *map(Tensor.stride, self._weights),
            *map(VERSION, self._packed),
        ]
        for backend in map(backends.for_device, self._devices):
            state += backend, backend.settings()
        return state

    def _read_samples(self) -> list[bytes]:
        return list(map(np.ndarray.tobytes, map(np.ndarray.take, *self._sampled)))
