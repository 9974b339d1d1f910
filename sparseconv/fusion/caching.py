"""Where plans are kept, and how they let go of a weight that has moved."""

import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from .executor import Plan
from .steps import FusedConvolution


class PlanCache:
    """An owner's plans. A copy or a pickle of it is an empty tuple, which its owner replaces."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Any] = {}
        self._weights: set[int] = set()  # the ids of those that its plans hold
        _CACHES.add(self)

    def keep(self, key: Hashable, entry: Any, plan: Plan) -> None:
        """Caches an entry that holds `plan`, unless that is good for only one call."""
        if plan.guard is not None:
            self.entries[key] = entry
            fused = (step.fused for step in plan.steps)
            self._weights |= {
                id(f.convolution.weight) for f in fused if type(f) is FusedConvolution
            }

    def clear(self) -> None:
        self.entries.clear()
        self._weights.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


_CACHES: "weakref.WeakSet[PlanCache]" = weakref.WeakSet()


def drop_plans_of(weight: Tensor) -> None:
    """Frees the memory that a weight has left, which plans would hold until their next call."""
    for cache in list(_CACHES):
        if id(weight) in cache._weights:
            cache.clear()
