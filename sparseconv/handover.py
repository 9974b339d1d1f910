"""Passing rows from one layer of lower precision to the next, already rounded.

Such rows are *words*: an int32 matrix, in a layout that is one backend's own affair. A fused
product takes them in place of the features that they were made from, and gives the same result.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .cache import Cache


class Reader(NamedTuple):
    """A fused convolution that is about to be given some features."""

    filters: Tensor
    weight_cache: Cache
    precision: str
    reads_numbers: bool  # whether it may need more of them than their shape and their words


class Handover:
    """Tells a backend who will read a result. It is free to ignore that.

    Attributes:
        is_exclusive: whether the result's numbers go unread, if these readers get words.
        words: set by the backend, if it has made words that all these readers can take.
    """

    def __init__(self, readers: Sequence[Reader], is_exclusive: bool) -> None:
        self.readers, self.is_exclusive = readers, is_exclusive
        self.words: Tensor | None = None

    def shared_with(self, other: "Handover | None") -> "Handover":
        """For a fork, whose other branch has that handover or else reads the numbers."""
        if other is None:
            return Handover(self.readers, False)
        return Handover([*self.readers, *other.readers], self.is_exclusive and other.is_exclusive)

    def is_instead_of_numbers(self) -> bool:
        return self.is_exclusive and self.words is not None

    def words_for(self, weight_cache: Cache | None) -> Tensor | None:
        """The words, if the layer with this cache is one of the readers."""
        subject = weight_cache and weight_cache.subject
        is_reader = any(each.weight_cache.subject == subject for each in self.readers)
        return self.words if is_reader else None


def unwritten(like: Tensor, rows: int, channels: int) -> Tensor:
    """Stands for a result that exists only as words. It takes no memory, and reads as NaN."""
    return like.new_full((), torch.nan).expand(rows, channels)
