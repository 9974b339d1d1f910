"""A neighbour table as lists, for a runtime that can gather rows but not add them up in place.

A *pair* is an entry of the table that names a row. Pairs are numbered tap by tap, and a layer makes
a row of values for each. Every output row then gathers its own and reduces them. Output rows with
about as many pairs make a *bucket*, which is one dense array.
"""

from collections.abc import Callable
from typing import NamedTuple

from .graph import (
    INT32,
    Value,
    arange,
    as_column,
    cast,
    constant,
    counts_before,
    flat,
    length,
    once_per_value,
    op,
    placed,
    take,
    where_true,
)


class Pairs(NamedTuple):
    sources: dict[int, Value]  # for each tap, the input row of each of its pairs
    buckets: list[Value]  # [rows, size]: pair numbers, padded with the one after the last
    places: Value  # [output rows]: where each is among the buckets' rows

    def reduced(self, values: list[Value], padding: Value, reduce: Callable[..., Value]) -> Value:
        """[output rows, C], from [pairs, C] for each tap and a [1, C] row that changes nothing."""
        listed = op.Concat(*values, padding, axis=0)
        parts = [reduce(op.Gather(listed, bucket), [1], keepdims=0) for bucket in self.buckets]
        return op.Gather(op.Concat(*parts, axis=0), self.places)


@once_per_value
def all_pairs(table: Value) -> Pairs:
    return _pairs(table, list(range(table.shape[0])))


@once_per_value
def other_pairs(table: Value) -> Pairs:
    """Those of every tap but the one through which each row reads itself."""
    taps = [tap for tap in range(table.shape[0]) if tap != table.meta["own tap"]]
    return _pairs(op.Gather(table, taps), taps)


def _pairs(table: Value, taps: list[int]) -> Pairs:
    is_pair = table > constant(-1, INT32)
    ones = cast(is_pair, INT32)
    sources = take(flat(table), where_true(flat(is_pair)))
    sizes = op.ReduceSum(ones, [1], keepdims=1)
    starts, stops = counts_before(sizes), op.CumSum(sizes, 0)
    by_tap = {
        tap: op.Slice(sources, op.Gather(starts, place), op.Gather(stops, place))
        for place, tap in enumerate(taps)
    }

    numbers = op.Reshape(counts_before(flat(ones)), op.Shape(table), allowzero=1)
    by_row = take(flat(op.Transpose(numbers)), where_true(flat(op.Transpose(is_pair))))
    total = length(by_row)
    by_row = op.Concat(by_row, cast(op.Unsqueeze(total, [0]), INT32), axis=0)
    degrees = cast(op.ReduceSum(ones, [0], keepdims=0))
    firsts = counts_before(degrees)

    buckets, members, smaller = [], [], -1
    for size in _bucket_sizes(len(taps)):
        rows = where_true(op.And(degrees > smaller, degrees <= size))
        slots, first, degree = arange(size), take(firsts, rows), take(degrees, rows)
        index = op.Where(slots < as_column(degree), as_column(first) + slots, total)
        buckets.append(op.Reshape(take(by_row, flat(index)), op.Shape(index), allowzero=1))
        members.append(rows)
        smaller = size
    order = op.Concat(*members, axis=0)
    return Pairs(by_tap, buckets, placed(arange(length(order)), order))


def _bucket_sizes(taps: int) -> list[int]:
    """Each is about a third more than the last."""
    sizes = [1]
    while sizes[-1] < taps:
        sizes.append(min(sizes[-1] + 1 + sizes[-1] // 4, taps))
    return sizes
