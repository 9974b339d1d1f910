"""Active sites, and everything that is worked out from them."""

import inspect
import math
import operator
import traceback
import weakref
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks, ops
from .backends.locality import note_sites
from .checks import Array, PerAxis
from .ops.registry import is_unobserved
from .rulebook import Rulebook
from .window import Offsets, Shape, Window

Ratios = tuple[tuple[int, int], ...]  # Per axis, in lowest terms. `Fraction` does not compile.
_LARGEST = 2**1024  # Of bounds and strides, which layers multiply.


class Member(NamedTuple):
    parent: int
    origin: tuple[Any, ...]  # the parent's method that made it, and that method's arguments
    settings: tuple[int, Shape | None, Ratios]


class Link(NamedTuple):
    source: int
    window: Window | Offsets
    output: int
    has_reverse: bool


class Family(NamedTuple):
    """A metadata, those derived from it and the rulebooks among them, less their tensors."""

    members: list[Member]
    links: list[Link]


class Metadata:
    """An immutable set of active sites, shared by all the tensors that live on it.

    It owns the sites' hash grid and caches their rulebooks, which are freed with it.

    Args:
        coords: [N, 1 + D] distinct sites, of any integer type, the sample index first.
        batch_size: the number of samples. By default, one more than the highest index.
        spatial_shape: bounds, if sites are to stay within `[0, spatial_shape)`.
    """

    _stride: Ratios

    def __init__(
        self, coords: Array, *, batch_size: int | None = None, spatial_shape: PerAxis | None = None
    ) -> None:
        self._adopt(*checked_sites(coords, batch_size, spatial_shape))
        self._grid: Tensor | None = _lasting(ops.hash_grid(self._coords, True))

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

    def to(self, device: torch.device | str, *, non_blocking: bool = False) -> "Metadata":
        """Rulebooks come along from the CPU, where loaders build them, but are not sent back."""
        if self._coords.new_empty(0).to(device).device == self._coords.device:
            return self
        if not self._coords.is_cpu:  # Always waited for, since the host reads sites at once.
            return self._like(self._coords.to(device))
        return self._mapped(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Metadata":
        """A copy in page-locked memory, with the rulebooks."""
        return self if self._coords.is_pinned() else self._mapped(Tensor.pin_memory)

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
        """A file holds the sites alone, and they are checked as a user's are."""
        fields = [state[name] for name in ("coords", "batch_size", "spatial_shape", "stride")]
        # torch's format from before 1.6 fills its tensors only after all else has been read.
        callers = [
            frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe())
        ]
        if "_legacy_load" in callers:
            self._adopt(*fields)
            self._coords = state["coords"]  # Never a copy, which would stay unfilled.
        else:
            self._restore(*fields)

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
        self._coords, self._batch_size, self._spatial_shape = _lasting(coords), batch_size, shape
        self._stride = stride or ((1, 1),) * self.dimensions
        self._grid = None
        # Sites made from these are held strongly, and a rulebook's other side weakly. References
        # thus run only from older sites to newer, and form no cycle.
        self._derived: dict[tuple[Any, ...], Metadata] = {}
        self._rulebooks: list[tuple[Window | Offsets, weakref.ref[Metadata], Rulebook]] = []

    def _restore(self, coords: Tensor, batch_size: int, shape: Any, stride: Any) -> None:
        """`__init__`, for fields that were once a layer's: its bounds may pass the sites' range."""
        dimensions = checks.tensor("coords", coords, "N", "1 + D").shape[1] - 1
        if shape is not None:
            shape = checks.integers("spatial_shape", shape, dimensions, 1, _LARGEST)
        bounds = shape and [min(size, checks.MAX_COORDINATE + 1) for size in shape]
        Metadata.__init__(self, coords, batch_size=batch_size, spatial_shape=bounds)
        ratios = checks.each_axis("stride", stride, dimensions)
        ups, downs = zip(
            *(checks.integers("stride", r, 2, 1, _LARGEST) for r in ratios), strict=True
        )
        self._spatial_shape, self._stride = shape, _scaled(self._stride, ups, downs)

    def _like(self, coords: Tensor) -> "Metadata":
        """Other trusted sites on the same grid."""
        return Metadata._trusted(coords, self._batch_size, self._spatial_shape, self._stride)

    def _family(self) -> tuple[list[Tensor], Family]:
        """Every member's coordinates and then every link's tables, and what ties them together."""
        found: list[tuple[int, tuple[Any, ...], Metadata]] = [(0, (), self)]
        for place, (*_, sites) in enumerate(found):  # It grows on the way.
            found += [(place, *entry) for entry in list(sites._derived.items())]
        places = {id(sites): place for place, (*_, sites) in enumerate(found)}
        tensors, family = [sites._coords for *_, sites in found], Family([], [])
        for place, (parent, origin, sites) in enumerate(found):
            settings = sites._batch_size, sites._spatial_shape, sites._stride
            family.members.append(Member(parent, origin, settings))
            for window, output, (table, reverse, _) in sites._rulebooks:
                if (other := places.get(id(output()))) is not None:
                    family.links.append(Link(place, window, other, reverse is not None))
                    tensors += [table] if reverse is None else [table, reverse]
        return tensors, family

    @classmethod
    def _from_family(cls, tensors: list[Tensor], family: Family) -> "Metadata":
        remaining = iter(tensors)
        members = [cls._trusted(next(remaining), *member.settings) for member in family.members]
        for sites, member in zip(members[1:], family.members[1:], strict=True):
            members[member.parent]._derived[member.origin] = sites
        for source, window, output, has_reverse in family.links:
            rulebook = Rulebook(next(remaining), next(remaining) if has_reverse else None)
            members[source]._rulebooks.append((window, weakref.ref(members[output]), rulebook))
            if len(window.offsets) > members[0].dimensions and is_unobserved(rulebook[:1]):
                note_sites(rulebook.table, members[output]._coords)
        return members[0]

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> "Metadata":
        tensors, family = self._family()
        with torch.inference_mode(False):
            return Metadata._from_family([function(tensor) for tensor in tensors], family)

    def _hash_grid(self) -> Tensor:
        grid = self._grid
        if grid is None:
            grid = _lasting(ops.hash_grid(self._coords, False))
            self._grid = grid if self._may_keep(grid) else None
        return grid

    def _is_distinct(self) -> bool:
        """For sites taken on trust. The grid that tells is the one that layers will search."""
        try:
            self._grid = _lasting(ops.hash_grid(self._coords, True))
        except ValueError:
            return False
        return True

    def _may_keep(self, result: Tensor) -> bool:
        """Not what a tracer made up from real sites, which outlive the trace."""
        return type(result) is type(self._coords)

    def _derive(self, origin: tuple[Any, ...], sites: "Metadata") -> "Metadata":
        """Of two threads that derive the same sites at once, both get the first one's."""
        return self._derived.setdefault(origin, sites) if self._may_keep(sites._coords) else sites

    def _within(self, shape: Shape | None, remedy: str = "") -> "Metadata":
        """The same rows with other bounds, or none. `remedy` is for a site that is outside them."""
        if shape == self._spatial_shape:
            return self
        if (origin := ("_within", shape)) in self._derived:
            return self._derived[origin]
        coords = self._coords
        if shape is not None:
            coords, _ = ops.checked_coords(coords, None, shape, remedy)
        twin = Metadata._trusted(coords, self._batch_size, shape, self._stride)
        twin._grid = self._grid
        return self._derive(origin, twin)

    def _output_sites(self, window: Window | Offsets, sites: str) -> "Metadata":
        """Where a regular layer computes: on all that it can `"reach"`, or on each `"parent"`."""
        if isinstance(window, Window) and window.is_identity:
            return self
        if isinstance(window, Window) and window.is_tiling:
            sites = "parent"  # The same sites, and quicker to find.
        if (origin := ("_output_sites", window, sites)) in self._derived:
            return self._derived[origin]
        shape = self._spatial_shape and window.output_shape(self._spatial_shape)
        if sites == "parent":
            coords = ops.parents(self._coords, window.stride, shape)
        else:
            coords = ops.reach(self._coords, window.stride, window.offsets, False, shape)
        stride = _scaled(self._stride, window.stride, (1,) * self.dimensions)
        return self._derive(origin, Metadata._trusted(coords, self._batch_size, shape, stride))

    def _transposed_sites(self, window: Window, shape: Shape | None) -> "Metadata":
        """Where a transposed layer computes, given its output's bounds."""
        if window.is_identity and shape == self._spatial_shape:
            return self
        if (origin := ("_transposed_sites", window, shape)) in self._derived:
            return self._derived[origin]
        bounds = shape and [min(size, 2**31 - 1) for size in shape]
        coords = ops.reach(self._coords, window.stride, window.offsets, True, bounds)
        stride = _scaled(self._stride, (1,) * self.dimensions, window.stride)
        return self._derive(origin, Metadata._trusted(coords, self._batch_size, shape, stride))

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
        rulebook = Rulebook(_lasting(table), _lasting(reverse))
        if self._may_keep(table):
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


def _lasting(indices: Any) -> Any:
    """As a tensor that can serve after inference mode or a `torch.func` transform has ended."""
    if torch.compiler.is_compiling() or not isinstance(indices, Tensor):
        return indices
    indices = torch.func.debug_unwrap(indices)  # Integers have no derivative to lose.
    if not indices.is_inference():
        return indices
    with torch.inference_mode(False):
        return indices.clone()


def _scaled(stride: Ratios, times: Shape, over: Shape) -> Ratios:
    # `index` pins a stride that a compiled graph took as a symbol.
    axes = zip(stride, times, over, strict=True)
    ratios = [(operator.index(up * a), operator.index(down * b)) for (up, down), a, b in axes]
    return tuple((up // math.gcd(up, down), down // math.gcd(up, down)) for up, down in ratios)
