"""The GPU that a tensor is on, its current stream, and what is kept for each stream."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...cache import Cache
from ...torch_private import current_cuda_stream
from .. import placement

_USUAL_FLOATS, _USUAL_COUNTERS = 2**22, 2**14
_SCRATCH = Cache()
_HAS_ONE = torch.cuda.device_count() == 1


class Gpu(NamedTuple):
    architecture: str  # such as sm_90 or gfx942
    processors: int


@functools.cache
def describe(index: int) -> Gpu:
    found = torch.cuda.get_device_properties(index)
    name = (
        found.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"
    )
    return Gpu(name, found.multi_processor_count)


current_stream = current_cuda_stream


def is_current(index: int) -> bool:
    return _HAS_ONE or index == torch.cuda.current_device()


def kept(
    cache: Cache | None, key: Hashable, like: Tensor, make: Callable[..., Any], *arguments: Any
) -> Any:
    """`make(*arguments)`, once for each stream, so that no kernel reads what another stream writes.

    Nothing that is made during a graph's capture is kept, since it has yet to be written. A graph
    uses an earlier result only if that cannot go stale, and else makes its own on each replay.
    """
    if cache is None:
        return make(*arguments)
    by_stream, stream = cache.get(key, dict), current_stream(like.get_device())
    if stream and placement.is_capturing(like):  # The default stream, 0, cannot be captured.
        return next(iter(by_stream.values())) if by_stream and cache.is_fixed else make(*arguments)
    if stream not in by_stream:
        by_stream[stream] = make(*arguments)
    return by_stream[stream]


def scratch(like: Tensor, floats: int, counters: int) -> tuple[Tensor, Tensor]:
    """Room for one launch's partial sums, and int32 zeros, which `programs.is_last` restores.

    A stream's launches run one by one, so they share the same, unless one needs more than is usual.
    """
    if floats > _USUAL_FLOATS or counters > _USUAL_COUNTERS:
        return _new_scratch(like, floats, counters)
    usual = _USUAL_FLOATS, _USUAL_COUNTERS
    return kept(_SCRATCH, like.get_device(), like, _new_scratch, like, *usual)


def _new_scratch(like: Tensor, floats: int, counters: int) -> tuple[Tensor, Tensor]:
    return like.new_empty(floats, dtype=torch.float32), like.new_zeros(counters, dtype=torch.int32)
