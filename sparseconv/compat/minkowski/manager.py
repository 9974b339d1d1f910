"""How the library finds earlier sites: a dictionary, by tensor stride and name."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import checks
from ...checks import PerAxis
from ...rulebook import Rulebook
from ...window import Shape
from ..unsupported import left_out
from .kernels import KernelGenerator
from .options import RegionType, SparseTensorOperationMode
from .sites import Points, Sites, distinct_sites, floored, lasting, over

Name = tuple[Shape, str]


class CoordinateMapKey:
    """A tensor stride and a string. Given only a number of columns, it waits to be set."""

    def __init__(self, tensor_stride: int | Sequence[int], string_id: str = "") -> None:
        self._name: Name | None = None
        if isinstance(tensor_stride, int):
            self._columns = tensor_stride
        else:
            self.set_key(tensor_stride, string_id)

    def set_key(self, tensor_stride: Any, string_id: str | None = None) -> None:
        stride, string = tensor_stride if string_id is None else (tensor_stride, string_id)
        self._name, self._columns = (tuple(map(int, stride)), string), 1 + len(stride)

    def is_key_set(self) -> bool:
        return self._name is not None

    def get_key(self) -> tuple[list[int], str]:
        if self._name is None:
            raise ValueError("this CoordinateMapKey has not been set")
        return list(self._name[0]), self._name[1]

    def get_tensor_stride(self) -> list[int]:
        return self.get_key()[0]

    def get_coordinate_size(self) -> int:
        return self._columns

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self._name == other._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return f"CoordinateMapKey{self.get_key() if self._name else f'({self._columns})'}"


Key = CoordinateMapKey


class CoordinateManager:
    """The sites of related tensors. They, and their rulebooks, last as long as it does.

    Args:
        D: the number of spatial axes. The other arguments only choose the original's algorithms.
    """

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: object = None,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
    ) -> None:
        self.D = checks.integer("D", D, 1, checks.MAX_DIMENSIONS)
        self._sites: dict[Key, Sites] = {}
        self._fields: dict[Key, Points] = {}
        self._cell_rows: dict[tuple[Sites | Points, Sites], Tensor] = {}
        self._given: list[Sites | Points] = []  # All other sites derive from these.
        self._origin: tuple[Key, int] | None = None  # with how many had been given by then

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> tuple[Key, tuple[Tensor, Tensor]]:
        """A key for the distinct sites, the first row on each, and the site of each row."""
        stride = checks.integers("tensor_stride", tensor_stride, self.D, 0)
        sites, first, inverse = distinct_sites(self._checked(coordinates), stride)
        self._given.append(sites)
        return self._add(sites, string_id), (first, inverse)

    @lasting
    def insert_field(
        self, coordinates: Tensor, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> Key:
        stride = checks.integers("tensor_stride", tensor_stride, self.D, 0)
        key = _unused_key(self._fields, stride, string_id)
        self._fields[key] = Points(self._checked(coordinates))
        self._given.append(self._fields[key])
        return key

    def get_coordinates(self, coords_key_or_tensor_strides: Key | PerAxis) -> Tensor:
        return self._find(coords_key_or_tensor_strides).coordinates()

    def get_coordinate_field(self, coords_key_or_tensor_strides: Key | PerAxis) -> Tensor:
        return self._find_field(coords_key_or_tensor_strides).coordinates()

    def size(self, coordinate_map_key: Key) -> int:
        return len(self._find(coordinate_map_key))

    def stride(self, coordinate_map_key: Key, stride: PerAxis, string_id: str = "") -> Key:
        """The sites of the same name at a coarser stride: the parents, unless some are there."""
        sites = self._find(coordinate_map_key)
        coarser = _times(sites.stride, checks.integers("stride", stride, self.D))
        key = Key(coarser, string_id or coordinate_map_key.get_key()[1])
        if key not in self._sites:
            self._sites[key] = sites.parents(coarser)
        return key

    @lasting
    def origin(self) -> Key:
        """A site at zero, of tensor stride zero, for each sample index in use, ascending."""
        if not self._given:
            raise ValueError("the coordinate manager holds no coordinates yet")
        if self._origin is None or self._origin[1] < len(self._given):
            samples = torch.cat([floored(given.coordinates())[0][:, 0] for given in self._given])
            coords = torch.nn.functional.pad(samples.unique()[:, None], (0, self.D))
            if self._origin is None or self.size(self._origin[0]) < len(coords):
                self._origin = self._add(distinct_sites(coords, (0,) * self.D)[0]), 0
            self._origin = self._origin[0], len(self._given)
        return self._origin[0]

    def number_of_unique_batch_indices(self) -> int:
        return self.size(self.origin())

    def origin_map(self, key: Key) -> tuple[Tensor, list[Tensor]]:
        """The sample indices in use, and the rows of every sample up to the last of them."""
        return self._rows_by_sample(self._find(key))

    def stride_map(self, in_key: Key, stride_key: Key) -> tuple[Tensor, Tensor]:
        """The rows of `in_key`, and that of the cell of `stride_key` that holds each."""
        rows, cells = _pairs(self._rows_in(self._find(in_key), self._find(stride_key)))
        return rows, cells

    def union_map(self, in_keys: Sequence[Key], out_key: Key) -> list[Tensor]:
        """Sets `out_key` to the union. Each [2, N] result is an input's rows over the union's."""
        parts = [self._find(key) for key in in_keys]
        stride = tuple(map(min, zip(*(part.stride for part in parts), strict=True)))
        union, _, rows = distinct_sites(torch.cat([part.coordinates() for part in parts]), stride)
        out_key.set_key(self._add(union, "merge").get_key())
        return [_pairs(own) for own in rows.split([len(part) for part in parts])]

    def kernel_map(
        self,
        in_key: Key | PerAxis,
        out_key: Key | PerAxis,
        stride: PerAxis = 1,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each tap in use, int32 [2, pairs]: input rows over output rows.

        Pooling by cells, with a kernel equal to the stride, lists all its pairs under tap 0.
        """
        window = kernel_size, stride, dilation, is_transpose, region_type, region_offset
        kernel = KernelGenerator(*window, dimension=self.D)
        source, output = self._find(in_key), self._find(out_key)
        if not (is_pool and kernel.kernel_size == kernel.kernel_stride):
            table, _, is_mirrored = self._rulebook(source, output, kernel, is_transpose, is_pool)
            taps = [_pairs(rows).flip(0) for rows in (table.flip(0) if is_mirrored else table)]
        elif is_transpose:
            taps = [_pairs(self._rows_in(output, source)).flip(0)]
        else:
            taps = [_pairs(self._rows_in(source, output))]
        return {tap: pairs.int() for tap, pairs in enumerate(taps) if pairs.numel()}

    get_kernel_map = kernel_map
    interpolation_map_weight = left_out("CoordinateManager.interpolation_map_weight")
    field_to_sparse_map = left_out("CoordinateManager.field_to_sparse_map")
    field_to_sparse_insert_and_map = left_out("CoordinateManager.field_to_sparse_insert_and_map")

    def __repr__(self) -> str:
        sizes = ", ".join(f"{key.get_key()}: {len(sites)}" for key, sites in self._sites.items())
        return f"CoordinateManager(D={self.D}, sites={{{sizes}}})"

    # What follows is for the rest of the package.

    def _find(self, key: Key | PerAxis) -> Sites:
        return self._entry(self._sites, key)

    def _find_field(self, key: Key | PerAxis) -> Points:
        return self._entry(self._fields, key)

    def _entry(self, entries: Mapping[Key, Any], key: Key | PerAxis) -> Any:
        """The entry for a key, or the first at a tensor stride."""
        if not isinstance(key, Key):
            stride = list(checks.integers("tensor_stride", key, self.D, 0))
            key = next((k for k in entries if k.get_tensor_stride() == stride), Key(stride))
        if key not in entries:
            raise ValueError(f"{key} is not in this coordinate manager, which has {list(entries)}")
        return entries[key]

    def _add(self, sites: Sites, string_id: str = "") -> Key:
        key = _unused_key(self._sites, sites.stride, string_id)
        self._sites[key] = sites
        return key

    def _checked(self, coordinates: Tensor) -> Tensor:
        coordinates = checks.tensor("coordinates", coordinates, "N", "1 + D")
        if coordinates.shape[1] != 1 + self.D:
            raise ValueError(
                f"coordinates need {1 + self.D} columns, the sample index first, "
                f"but have shape {list(coordinates.shape)}"
            )
        return coordinates

    def _output_stride(self, key: Key, kernel: KernelGenerator, is_transpose: bool) -> Shape:
        given, steps = self._find(key).stride, tuple(kernel.kernel_stride)
        if is_transpose and _times(over(given, steps), steps) != given:
            raise ValueError(
                f"a transposed layer of stride {list(steps)} needs a tensor stride that is a "
                f"multiple of it, but the input's is {list(given)}"
            )
        return over(given, steps) if is_transpose else _times(given, steps)

    def _output_key(self, key: Key, kernel: KernelGenerator, is_transpose: bool) -> Key:
        """Where a layer computes. Going up, that is the unnamed sites of its stride, if any."""
        if not (is_transpose or kernel.expand_coordinates):
            return self.stride(key, kernel.kernel_stride)
        stride, sites = self._output_stride(key, kernel, is_transpose), self._find(key)
        if not kernel.expand_coordinates and Key(stride) in self._sites:
            return Key(stride)
        return self._add((sites.generated if is_transpose else sites.expanded)(kernel, stride))

    @staticmethod
    def _rulebook(
        source: Sites, output: Sites, kernel: KernelGenerator, is_transpose: bool, is_pool: bool
    ) -> Rulebook:
        """Pooling with a kernel equal to its stride goes by cells, even if the kernel is odd."""
        window = None if is_pool and kernel.kernel_size == kernel.kernel_stride else kernel
        if is_transpose:
            return output.rulebook(window, source).reversed()
        return source.rulebook(window, output)

    @lasting
    def _rows_in(self, places: Sites | Points, cells: Sites) -> Tensor:
        """The row of the cell that holds each place, or -1."""
        if (places, cells) not in self._cell_rows:
            self._cell_rows[places, cells] = cells.cell_rows(places.coordinates())
        return self._cell_rows[places, cells]

    @lasting
    def _rows_by_sample(self, places: Sites | Points) -> tuple[Tensor, list[Tensor]]:
        in_use = self.get_coordinates(self.origin())[:, 0].long()
        samples = places.coordinates()[:, 0].long()
        sizes = samples.bincount(minlength=int(in_use[-1]) + 1 if len(in_use) else 0).tolist()
        return in_use, list(samples.argsort(stable=True).split(sizes))


def _unused_key(entries: Mapping[Key, Any], stride: Shape, string_id: str) -> Key:
    numbered = (f"{string_id}-{number}" for number in itertools.count(len(entries)))
    keys = (Key(stride, name) for name in itertools.chain([string_id], numbered))
    return next(key for key in keys if key not in entries)


def _times(stride: Shape, steps: Shape) -> Shape:
    return tuple(a * b for a, b in zip(stride, steps, strict=True))


def _pairs(rows: Tensor) -> Tensor:
    """int64 [2, pairs]: each position that names a row, over that row."""
    positions = (rows >= 0).nonzero()[:, 0]
    return torch.stack([positions, rows[positions].long()])


_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_shared: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    """Whether tensors that are given no manager make their own, or share the global one."""
    global _mode
    _mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _mode


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    global _shared
    _shared = coordinate_manager


def global_coordinate_manager() -> CoordinateManager | None:
    return _shared


def clear_global_coordinate_manager() -> None:
    set_global_coordinate_manager(None)


def default_manager(dimensions: int) -> CoordinateManager:
    if _mode is SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(dimensions)
    manager = _shared or CoordinateManager(dimensions)
    set_global_coordinate_manager(manager)
    return manager
