"""Active sites, and everything that is worked out from them."""

import math
import weakref
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from . import checks, ops
from .checks import Array, PerAxis
from .rulebook import Rulebook
from .window import Offsets, Shape, Window

Ratios = tuple[tuple[int, int], ...]  # Per axis, in lowest terms. `Fraction` does not compile.


class Metadata:
    """An immutable set of active sites, shared by all the tensors that live on it.

    It owns the sites' hash grid and caches their rulebooks, which are freed with it.

    Args:
        coords: [N, 1 + D] distinct sites, of any integer type, the sample index first.
        batch_size: the number of samples. By default, one more than the highest index.
        spatial_shape: bounds, if sites are to stay within `[0, spatial_shape)`.
    """

    def __init__(
        self, coords: Array, *, batch_size: int | None = None, spatial_shape: PerAxis | None = None
    ) -> None:
        self._adopt(*checked_sites(coords, batch_size, spatial_shape))
        self._grid: Tensor | None = ops.hash_grid(self._coords, True)

    @property
    def coords(self) -> Tensor:
        """int32 [N, 1 + D]. Read it, but do not change it."""
        return self._coords

    @property
    def dimensions(self) -> int:
        return self._coords.shape[1] - 1

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def spatial_shape(self) -> Shape | None:
        return self._spatial_shape

    @property
    def stride(self) -> tuple[int | Fraction, ...]:
        """The product of the strides so far, per axis."""
        return tuple(up if down == 1 else Fraction(up, down) for up, down in self._stride)

    def to(self, device: torch.device | str) -> "Metadata":
        coords = self._coords.to(device)
        return self if coords is self._coords else self._like(coords)

    def __repr__(self) -> str:
        return f"Metadata({self._summary()})"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "coords": self._coords,
            "batch_size": self._batch_size,
            "spatial_shape": self._spatial_shape,
            "stride": self._stride,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._adopt(state["coords"], state["batch_size"], state["spatial_shape"], state["stride"])

    # What follows is for the rest of the library.

    @classmethod
    def _trusted(
        cls, coords: Tensor, batch_size: int, shape: Shape | None, stride: Ratios | None = None
    ) -> "Metadata":
        """For int32 sites that are known to be distinct and within bounds."""
        metadata = object.__new__(cls)
        metadata._adopt(coords, batch_size, shape, stride)
        return metadata

    def _adopt(
        self, coords: Tensor, batch_size: int, shape: Shape | None, stride: Ratios | None = None
    ) -> None:
        self._coords, self._batch_size, self._spatial_shape = coords, batch_size, shape
        self._stride: Ratios = stride or ((1, 1),) * self.dimensions
        self._grid = None
        # Sites made from these are held strongly, and a rulebook's other side weakly. References
        # thus run only from older sites to newer, and form no cycle.
        self._derived: dict[tuple[Any, ...], Metadata] = {}
        self._rulebooks: list[tuple[Window | Offsets, weakref.ref[Metadata], Rulebook]] = []

    def _like(self, coords: Tensor) -> "Metadata":
        """Other trusted sites on the same grid."""
        return Metadata._trusted(coords, self._batch_size, self._spatial_shape, self._stride)

    def _hash_grid(self) -> Tensor:
        if self._grid is None:
            self._grid = ops.hash_grid(self._coords, False)
        return self._grid

    def _within(self, shape: Shape | None, remedy: str = "") -> "Metadata":
        """The same rows with other bounds, or none. `remedy` is for a site that is outside them."""
        if shape == self._spatial_shape:
            return self
        if ("within", shape) not in self._derived:
            coords = self._coords
            if shape is not None:
                coords, _ = ops.checked_coords(coords, None, shape, remedy)
            twin = Metadata._trusted(coords, self._batch_size, shape, self._stride)
            twin._grid = self._grid
            self._derived["within", shape] = twin
        return self._derived["within", shape]

    def _output_sites(self, window: Window | Offsets, sites: str) -> "Metadata":
        """Where a regular layer computes: on all that it can `"reach"`, or on each `"parent"`."""
        if isinstance(window, Window) and window.is_identity:
            return self
        if isinstance(window, Window) and window.is_tiling:
            sites = "parent"  # The same sites, and quicker to find.
        key = (sites, window)
        if key not in self._derived:
            shape = self._spatial_shape and window.output_shape(self._spatial_shape)
            if sites == "parent":
                coords = ops.parents(self._coords, window.stride, shape)
            else:
                coords = ops.reach(self._coords, window.stride, window.offsets, False, shape)
            stride = _scaled(self._stride, window.stride, (1,) * self.dimensions)
            self._derived[key] = Metadata._trusted(coords, self._batch_size, shape, stride)
        return self._derived[key]

    def _transposed_sites(self, window: Window, shape: Shape | None) -> "Metadata":
        """Where a transposed layer computes, given its output's bounds."""
        if window.is_identity and shape == self._spatial_shape:
            return self
        key = ("transposed", window, shape)
        if key not in self._derived:
            bounds = shape and [min(size, 2**31 - 1) for size in shape]
            coords = ops.reach(self._coords, window.stride, window.offsets, True, bounds)
            stride = _scaled(self._stride, (1,) * self.dimensions, window.stride)
            self._derived[key] = Metadata._trusted(coords, self._batch_size, shape, stride)
        return self._derived[key]

    def _rulebook(self, window: Window | Offsets, output: "Metadata") -> Rulebook:
        """The rules by which `output` reads these sites. A transposed layer reverses them."""
        for known_window, known_output, rulebook in self._rulebooks:
            if known_output() is output and known_window == window:
                return rulebook
        is_own_mirror = output is self and window.is_centred
        if is_own_mirror and len(window.offsets) == self.dimensions:
            table = ops.own_rows(self._coords)
        else:
            sites = self._coords, self._hash_grid(), output._coords
            table = ops.neighbours(*sites, window.stride, window.offsets)
        reverse = None if is_own_mirror else ops.reverse(table, self._coords.shape[0])
        rulebook = Rulebook(table, reverse)
        alive = [entry for entry in self._rulebooks if entry[1]() is not None]
        self._rulebooks = [*alive, (window, weakref.ref(output), rulebook)]
        return rulebook

    def _rows_at(self, coords: Tensor, offsets: list[int]) -> Tensor:
        """int32 [taps, len(coords)]: the row at each of int32 `coords` plus each offset, or -1."""
        stride = [1] * self.dimensions
        return ops.neighbours(self._coords, self._hash_grid(), coords, stride, offsets)

    def _summary(self) -> str:
        parts = [f"sites={len(self._coords)}", f"batch_size={self._batch_size}"]
        if self._spatial_shape is not None:
            parts.append(f"spatial_shape={self._spatial_shape}")
        elif len(self._coords) and not self._coords.is_meta:
            low, high = (ends.tolist() for ends in self._coords[:, 1:].aminmax(dim=0))
            parts.append(f"extent=({', '.join(map('{}..{}'.format, low, high))})")
        parts.append(f"stride=({', '.join(map(str, self.stride))})")
        return ", ".join(parts)


def checked_sites(
    coords: Array, batch_size: int | None, spatial_shape: PerAxis | None
) -> tuple[Tensor, int, Shape | None]:
    """A user's arguments, checked for all but duplicates, with `coords` as a private copy."""
    coords = checks.tensor("coords", coords, "N", "1 + D")
    checks.integral("coords", coords, "to put points on a grid, use sparseconv.voxelize")
    dimensions = coords.shape[1] - 1
    if not 1 <= dimensions <= checks.MAX_DIMENSIONS:
        raise ValueError(
            f"coords must have a sample column and then 1 to {checks.MAX_DIMENSIONS} spatial "
            f"columns, but has shape {list(coords.shape)}"
        )
    if batch_size is not None:
        batch_size = checks.integer("batch_size", batch_size, 0)
    shape = None
    if spatial_shape is not None:
        name = "spatial_shape, for the columns of coords after the sample index,"
        shape = checks.integers(name, spatial_shape, dimensions, 1, checks.MAX_COORDINATE + 1)
    coords, needed = ops.checked_coords(coords, batch_size, shape, "enlarge that or leave it out")
    return coords, needed.item() if batch_size is None else batch_size, shape


def _scaled(stride: Ratios, times: Shape, over: Shape) -> Ratios:
    ratios = [(up * a, down * b) for (up, down), a, b in zip(stride, times, over, strict=True)]
    return tuple((up // math.gcd(up, down), down // math.gcd(up, down)) for up, down in ratios)
