"""Where a tensor's cells lie in the first grid, after any chain of windowed layers."""

import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from . import checks
from .window import Offsets, Window

Ratio = tuple[int, int]  # A fraction in lowest terms. `Fraction` does not compile.
Ratios = tuple[Ratio, ...]  # One for each axis.
Rational = int | Fraction | Sequence[int | Fraction]
LARGEST = 2**1024  # Of bounds, strides and offsets, which layers multiply.


class GridTransform(NamedTuple):
    """On each axis, site `c` has its centre at `(c + 1/2) * stride + offset` in the first grid."""

    stride: Ratios
    offset: Ratios


class StrideWithOffset(tuple[Any, ...]):
    """A tensor's `stride` where its offset is not zero, so that `stride=x.stride` passes both."""

    offset: Ratios


def identity(dimensions: int) -> GridTransform:
    return GridTransform(((1, 1),) * dimensions, ((0, 1),) * dimensions)


def after_window(
    transform: GridTransform, window: Window | Offsets, transposed: bool = False
) -> GridTransform:
    """That of a layer's output. A coarse site lies at the centre of its window of fine ones."""
    strides, offsets = [], []
    axes = zip(transform.stride, transform.offset, window.stride, window.span, strict=True)
    for (up, down), (shift, divisor), step, (first, last) in axes:
        # How far the window's centre is from that of `step` cells that tile, in half fine cells.
        halves = first + last - (step - 1)
        if transposed:
            down, halves = down * step, -halves
        strides.append(_reduced(up if transposed else up * step, down))
        offsets.append(_reduced(2 * down * shift + halves * up * divisor, 2 * down * divisor))
    return GridTransform(tuple(strides), tuple(offsets))


def as_numbers(ratios: Ratios) -> tuple[int | Fraction, ...]:
    return tuple(up if down == 1 else Fraction(up, down) for up, down in ratios)


def public_stride(transform: GridTransform) -> tuple[int | Fraction, ...]:
    numbers = as_numbers(transform.stride)
    if not any(shift for shift, _ in transform.offset):
        return numbers
    stride = StrideWithOffset(numbers)
    stride.offset = transform.offset
    return stride


def checked_transform(
    stride: Rational | None, offset: Rational | None, dimensions: int
) -> GridTransform:
    """From a user's arguments, which may be another tensor's attributes."""
    strides = _checked_numbers("stride", 1 if stride is None else stride, dimensions, 1)
    if offset is None and isinstance(stride, StrideWithOffset):
        return GridTransform(strides, stride.offset)
    offsets = _checked_numbers("offset", 0 if offset is None else offset, dimensions, -(2**63))
    return GridTransform(strides, offsets)


def restored_transform(stride: Any, offset: Any, dimensions: int) -> GridTransform:
    """From stored ratios, checked. An offset that was not stored is zero."""
    offset = identity(dimensions).offset if offset is None else offset
    return GridTransform(
        _checked_ratios("stride", stride, dimensions, 1),
        _checked_ratios("offset", offset, dimensions, -LARGEST),
    )


def _checked_numbers(name: str, value: Rational, dimensions: int, least: int) -> Ratios:
    given = checks.each_axis(name, value, dimensions)
    pairs = [(n.numerator, n.denominator) if isinstance(n, Fraction) else (n, 1) for n in given]
    return tuple(_reduced(checks.integer(name, up, least, 2**63), down) for up, down in pairs)


def _checked_ratios(name: str, value: Any, dimensions: int, least: int) -> Ratios:
    given = checks.each_axis(name, value, dimensions)
    pairs = [checks.integers(name, pair, 2, least, LARGEST) for pair in given]
    return tuple(_reduced(up, checks.integer(name, down, 1, LARGEST)) for up, down in pairs)


def _reduced(up: int, down: int) -> Ratio:
    # A compiled graph may take either as a symbol, and `index` makes it a number again.
    up, down = operator.index(up), operator.index(down)
    common = math.gcd(up, down)
    return up // common, down // common
