"""What is worked out from a set of sites: its hash grid, other sites, and rulebooks.

Each is made once and kept in the caches of the `Metadata` that it came from.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks, ops
from .backends import placement
from .cache import Cache
from .grid_transform import after_window
from .metadata import (
    Metadata,
    caches_of,
    lasting,
    new_rulebook,
    transform_of,
    trusted_metadata,
)
from .rulebook import Rulebook
from .torch_private import is_ordinary_call
from .window import Offsets, Shape, Window

_MAX_BOUND = 2**31 - 1  # The kernels take bounds as int32.
_LEVELS = 4  # that a GPU finds at once, as most networks go so deep
_MAX_LISTED = 2**26  # rows for all those levels. So many take far longer than a wait does.


def check_dimensions(sites: Metadata, dimensions: int) -> None:
    if sites.dimensions != dimensions:
        raise ValueError(
            f"this layer is {dimensions}-dimensional, so coords needs {1 + dimensions} columns, "
            f"the sample index first, but has {1 + sites.dimensions}"
        )


def hash_grid_of(sites: Metadata) -> Tensor:
    caches = caches_of(sites)
    grid = caches.grid
    if grid is None:
        grid = lasting(ops.hash_grid(sites.coords, False))
        caches.grid = grid if _may_keep(sites, grid) else None
    return grid


def is_distinct(sites: Metadata) -> bool:
    """Whether sites that were taken on trust have no repeats. It builds their hash grid to tell.

    An exported graph takes it that they have none, and fails if it finds some.
    """
    try:
        caches_of(sites).grid = lasting(ops.hash_grid(sites.coords, True))
    except ValueError:
        return False
    return True


def rows_at(sites: Metadata, coords: Tensor, offsets: list[int]) -> Tensor:
    """int32 [taps, len(coords)]: the row at each of int32 `coords` plus each offset, or -1."""
    stride = [1] * sites.dimensions
    return ops.neighbours(sites.coords, hash_grid_of(sites), coords, stride, offsets)


def within_bounds(sites: Metadata, shape: Shape | None, remedy: str = "") -> Metadata:
    """The same rows with other bounds, or none. `remedy` is for a site that is outside them."""
    if shape == sites.spatial_shape:
        return sites
    caches, origin = caches_of(sites), ("_within", shape)
    if origin in caches.derived:
        return caches.derived[origin]
    coords = sites.coords
    if shape is not None:
        coords, _ = ops.checked_coords(coords, None, shape, remedy)
    twin = trusted_metadata(coords, sites.batch_size, shape, transform_of(sites))
    caches_of(twin).grid = caches.grid
    return _keep(sites, origin, twin)


def output_sites(sites: Metadata, window: Window | Offsets, rule: str) -> Metadata:
    """Where a regular layer computes: on all that it can `"reach"`, or on each `"parent"`."""
    caches, origin = caches_of(sites), ("_output_sites", window, rule)
    if origin in caches.derived:
        return caches.derived[origin]
    check_dimensions(sites, len(window.stride))
    if isinstance(window, Window) and window.is_identity:
        return sites
    is_tiling = isinstance(window, Window) and window.is_tiling
    if is_tiling and rule == "parent":  # The two rules give the same sites, which are cached once.
        return output_sites(sites, window, "reach")
    shape = sites.spatial_shape and window.output_shape(sites.spatial_shape)
    if shape is not None:
        checks.integers("this layer's output spatial_shape", shape, len(shape), 1, _MAX_BOUND)
    if is_tiling or rule == "parent":
        coords, *further = _levels_below(sites, window, shape)
    else:
        coords, further = ops.reach(sites.coords, window.stride, window.offsets, False, shape), []
    transform = after_window(transform_of(sites), window)
    output = trusted_metadata(coords, sites.batch_size, shape, transform)
    if further:
        caches_of(output).levels_ahead[window] = further
    return _keep(sites, origin, output)


def _levels_below(sites: Metadata, window: Window | Offsets, shape: Shape | None) -> list[Tensor]:
    """The parents' coordinates and, on a GPU, those that the same window would give next.

    Finding new sites waits for a GPU, and a network that strides once mostly does so again.
    """
    coords = sites.coords
    if not is_ordinary_call(coords) or placement.on_host(coords) or max(window.stride) == 1:
        return [ops.parents(coords, window.stride, shape)]
    if found := caches_of(sites).levels_ahead.pop(window, None):
        return found
    shapes: list[Any] = [shape]
    with contextlib.suppress(ValueError):  # The bounds have shrunk to nothing.
        while len(shapes) < _LEVELS and len(coords) * (len(shapes) + 1) <= _MAX_LISTED:
            shapes.append(shapes[-1] and window.output_shape(shapes[-1]))
    return ops.ancestors(coords, window.stride, shapes)


def transposed_sites(sites: Metadata, window: Window, shape: Shape | None) -> Metadata:
    """Where a transposed layer computes, given its output's bounds."""
    if window.is_identity and shape == sites.spatial_shape:
        return sites
    caches, origin = caches_of(sites), ("_transposed_sites", window, shape)
    if origin in caches.derived:
        return caches.derived[origin]
    bounds = shape and [min(size, _MAX_BOUND) for size in shape]
    coords = ops.reach(sites.coords, window.stride, window.offsets, True, bounds)
    transform = after_window(transform_of(sites), window, transposed=True)
    return _keep(sites, origin, trusted_metadata(coords, sites.batch_size, shape, transform))


# The function that each origin names. A pickled `RulebookPlan` holds these keys.
DERIVATIONS: dict[str, Callable[..., Metadata]] = {
    "_within": within_bounds,
    "_output_sites": output_sites,
    "_transposed_sites": transposed_sites,
}


def rulebook_between(sites: Metadata, window: Window | Offsets, output: Metadata) -> Rulebook:
    """The rules by which `output` reads `sites`. A transposed layer reverses them."""
    caches = caches_of(sites)
    if output is not sites:
        caches_of(output)  # It checks them for edits.
    for known_window, known_output, rulebook in caches.rulebooks:
        if known_output() is output and known_window == window:
            return rulebook
    check_dimensions(sites, len(window.stride))
    offsets, is_own_mirror = window.offsets, output is sites and window.is_centred
    if is_own_mirror and len(offsets) == sites.dimensions:
        table = ops.own_rows(sites.coords)
    else:
        grid = hash_grid_of(sites)
        table = ops.neighbours(sites.coords, grid, output.coords, window.stride, offsets)
    reverse = None if is_own_mirror else ops.reverse(table, 0, sites.coords)
    rulebook = new_rulebook(lasting(table), lasting(reverse), output)
    if _may_keep(sites, table):
        alive = [entry for entry in caches.rulebooks if entry[1]() is not None]
        caches.rulebooks = [*alive, (window, weakref.ref(output), rulebook)]
    return rulebook


class RowIndex(NamedTuple):
    """A number for each row of some sites, and what a backend has worked out from those."""

    values: Tensor
    cache: Cache | None


def row_index(sites: Metadata, make: Callable[..., Tensor], *arguments: Any) -> RowIndex:
    """`make(sites, *arguments)`, worked out once. A compiled graph drops its repeats itself."""
    if torch.compiler.is_compiling():
        return RowIndex(make(sites, *arguments), None)
    known, key = caches_of(sites).row_indices, (make, *arguments)
    if key in known:
        return known[key]
    index = RowIndex(lasting(make(sites, *arguments)), Cache(is_fixed=True))
    return known.setdefault(key, index) if _may_keep(sites, index.values) else index


def _keep(sites: Metadata, origin: tuple[Any, ...], new: Metadata) -> Metadata:
    """Caches new sites. Of two threads that make the same ones at once, both get the first's."""
    return caches_of(sites).derived.setdefault(origin, new) if _may_keep(sites, new.coords) else new


def _may_keep(sites: Metadata, result: Tensor) -> bool:
    """Whether a result may be cached on the sites that it came from.

    While a model is exported, results are stand-ins with no values, even those of real sites. The
    real sites are used again afterwards, and must not then find a stand-in in their caches.
    """
    return type(result) is type(sites.coords)
