"""The coordinate primitives, on the kernels of csrc/cuda. Each waits once at most."""

from collections import Counter

import torch
from torch import Tensor

from ... import checks
from .driver import constants, launch
from .operands import plain, require


def hash_grid(coords: Tensor) -> tuple[Tensor, Tensor]:
    """The count stays on the device, so only a caller that reads it waits."""
    coords, status = _sites(coords), _new_status(coords)
    return _build(coords, status)[0], status[0]


def distinct(coords: Tensor) -> tuple[Tensor, Tensor]:
    return _number(_sites(coords), _new_status(coords))


def neighbours(
    coords: Tensor, grid: Tensor, queries: Tensor, stride: list[int], offsets: list[int]
) -> Tensor:
    coords, queries, rows = _sites(coords, stride, offsets), _sites(queries, stride), len(coords)
    grid = plain("grid", grid, coords, torch.int64, 3 * rows + 1)
    require(queries.device == coords.device, "queries is on another device")
    table = coords.new_empty(len(offsets) // len(stride), len(queries))
    window = constants([*stride, *offsets], torch.int32, coords.device)
    arguments = coords, rows, grid, queries, len(queries), window, table
    launch("find_neighbours", len(stride), table.numel(), *arguments)
    return table


def reach(
    coords: Tensor, stride: list[int], offsets: list[int], transposed: bool, shape: list[int] | None
) -> Tensor:
    coords, dimensions = _sites(coords, stride, offsets), len(stride)
    divided = [divmod(offset, stride[at % dimensions]) for at, offset in enumerate(offsets)]
    taps = [divided[at : at + dimensions] for at in range(0, len(divided), dimensions)]
    # A site is read only through the taps whose offsets leave its own remainders.
    alike = Counter(tuple(remainder for _, remainder in tap) for tap in taps)
    room = len(taps) if transposed else max(alike.values())
    if len(coords) * room > checks.MAX_ROWS:
        raise ValueError(
            f"this layer may link {len(coords) * room} pairs of sites, and the limit is 2^31 - 1; "
            "use a smaller kernel, fewer sites or target="
        )
    listed, status = coords.new_empty(len(coords) * room, 1 + dimensions), _new_status(coords)
    window = _window(coords, stride, shape, [part for pair in divided for part in pair])
    arguments = coords, window, len(taps), transposed, shape is not None, listed, room, status
    launch("list_reached", dimensions, len(coords), *arguments)
    return listed.index_select(0, _number(listed, status)[0])


def parents(coords: Tensor, stride: list[int], shape: list[int] | None) -> Tensor:
    coords = _sites(coords, stride)
    listed, window = torch.empty_like(coords), _window(coords, stride, shape, [])
    launch("list_parents", len(stride), len(coords), coords, window, shape is not None, listed)
    return listed.index_select(0, _number(listed, _new_status(coords))[0])


def reverse(table: Tensor, rows: int) -> Tensor:
    table = plain("table", table, table, torch.int32, None, None)
    result = table.new_full((len(table), rows), -1)
    # Any dimension's module has this kernel, and the usual one is likely to be loaded.
    launch("reverse_table", 3, table.numel(), table, table.shape[1], result, rows)
    return result


def quantize(points: Tensor, origin: list[float], size: list[float]) -> tuple[Tensor, int]:
    require(1 <= len(size) == len(origin) <= checks.MAX_DIMENSIONS, "origin needs a value per axis")
    wide = points.dtype == torch.float64
    points = plain("points", points if wide else points.float(), points, None, None, len(size))
    coords = points.new_empty(len(points), 1 + len(size), dtype=torch.int32)
    lattice, status = constants([*origin, *size], torch.float64, points.device), _new_status(coords)
    name = "quantize_double" if wide else "quantize_float"
    launch(name, len(size), len(points), points, lattice, coords, status)
    return coords, status.tolist()[1]


def _build(coords: Tensor, status: Tensor) -> tuple[Tensor, Tensor]:
    """The grid, and each row's place in it."""
    rows, dimensions = len(coords), coords.shape[1] - 1
    grid, places = coords.new_empty(3 * rows + 1, dtype=torch.int64), coords.new_empty(rows)
    launch("clear_grid", dimensions, rows + 1, grid)
    launch("insert_rows", dimensions, rows, coords, grid, places)
    launch("reserve_bricks", dimensions, rows, grid, status)
    launch("place_rows", dimensions, rows, coords, grid, places)
    return grid, places


def _number(coords: Tensor, status: Tensor) -> tuple[Tensor, Tensor]:
    """`distinct`, over a list that may hold padding."""
    rows, dimensions = len(coords), coords.shape[1] - 1
    grid, places = _build(coords, status)
    marks = torch.empty_like(places)
    launch("mark_first_rows", dimensions, rows, grid, places, marks)
    sums = marks.cumsum(0, dtype=torch.int32)
    count, failures = status.tolist()
    if failures:
        raise ValueError(checks.SITE_OUT_OF_RANGE)
    first, inverse = grid.new_empty(count), grid.new_empty(rows)
    launch("number_sites", dimensions, rows, grid, places, sums, first, inverse)
    return first, inverse


def _sites(
    coords: Tensor, stride: list[int] | None = None, offsets: list[int] | None = None
) -> Tensor:
    columns = None if stride is None else 1 + len(stride)
    coords = plain("coords", coords, coords, torch.int32, None, columns)
    require(2 <= coords.shape[1] <= 1 + checks.MAX_DIMENSIONS, "coords needs 2 to 7 columns")
    require(stride is None or min(stride) > 0, "stride is not positive")
    if offsets is not None:
        whole = offsets and len(offsets) % (coords.shape[1] - 1) == 0
        require(bool(whole), "offsets needs one value per tap and axis")
    return coords


def _window(like: Tensor, stride: list[int], shape: list[int] | None, rest: list[int]) -> Tensor:
    require(shape is None or len(shape) == len(stride), "shape needs one value per axis")
    return constants([*stride, *(shape or stride), *rest], torch.int32, like.device)


def _new_status(like: Tensor) -> Tensor:
    return like.new_zeros(2, dtype=torch.int32)
