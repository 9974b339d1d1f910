"""The GPU that a tensor is on, its current stream, and what is kept for each stream."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...cache import Cache
from ...torch_private import current_cuda_stream
from .. import placement

_LEAST_COUNTERS = 4096
_COUNTERS = Cache()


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


def current_stream(index: int) -> int:
    return current_cuda_stream(index)


def is_current(index: int) -> bool:
    return _count() == 1 or index == torch.cuda.current_device()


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


def counters(like: Tensor, count: int) -> Tensor:
    """At least so many int32 zeros, for `programs.is_last`, which leaves them zero again."""
    size = max(_LEAST_COUNTERS, 1 << count.bit_length())
    return kept(_COUNTERS, (like.get_device(), size), like, _zeros, like, size)


def _zeros(like: Tensor, size: int) -> Tensor:
    return like.new_zeros(size, dtype=torch.int32)


@functools.cache
def _count() -> int:
    return torch.cuda.device_count()
