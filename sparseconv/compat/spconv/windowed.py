"""What convolution and pooling share: a window, its output sites, and the rules of `indice_key`."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ... import checks
from ...checks import PerAxis
from ...derived import output_sites
from ...functional.windowed import check_dimensions
from ...metadata import Metadata
from ...tensor import trusted_tensor
from ...torch_private import UpgradesState, is_exporting
from ...window import Window, make_window, submanifold_window
from ..lost_samples import check_samples
from .core import ConvAlgo, SparseConvTensor, moved_to
from .modules import SparseModule
from .sites import IndiceData, Sites

_COUNT = "max_num_voxels_during_training"


class Windowed(UpgradesState, SparseModule):
    """A family of layers. `class SubMConv3d(_SubMConv, ndim=3)` makes one member of it."""

    ndim: int
    transposed = False

    def __init_subclass__(cls, ndim: int | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if ndim is not None:
            cls.ndim, cls.__doc__ = ndim, cls.__mro__[1].__doc__

    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis | None = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: Hashable = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.ndim = checks.integer("ndim", ndim, 1, checks.MAX_DIMENSIONS)
        stride = kernel_size if stride is None else stride
        window = make_window(ndim, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = map(list, window)
        if subm and not all(size % 2 for size in self.kernel_size):
            raise ValueError(f"a submanifold kernel_size must be odd, but is {self.kernel_size}")
        self.indice_key, self.subm, self.algo = indice_key, subm, algo or ConvAlgo.Native
        self.record_voxel_count = record_voxel_count
        if record_voxel_count and not subm:
            self.register_buffer(_COUNT, torch.zeros(1, dtype=torch.int32))

    def get_max_num_voxels(self) -> Tensor | None:
        """With `record_voxel_count`, the most rows that the layer has given."""
        return getattr(self, _COUNT, None) if self.record_voxel_count else None

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "indice_key"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _route_sites(
        self, x: SparseConvTensor, sites: Sites
    ) -> tuple[Window, Sites, SparseConvTensor]:
        """From the input's sites: the window, the output's sites, and a new tensor on those."""
        key = self.indice_key
        if x.indices.shape[1] != 1 + self.ndim:
            check_dimensions(trusted_tensor(x.features, sites.metadata), self.ndim)
        window = self._window(sites)
        saved = x.indice_dict[key] if key is not None and key in x.indice_dict else None
        if saved is not None:
            self._check_reuse(saved, x, sites, window)
        if self.subm:
            out_sites, indices = sites, x.indices
        else:
            out_sites = Sites(self._output_sites(sites.metadata, window))
            indices = out_sites.new_indices()
        output = moved_to(x, out_sites, indices)
        if key is not None and saved is None:
            shapes = list(sites.grid[1]), list(out_sites.grid[1])
            output.indice_dict[key] = IndiceData(
                x.indices, indices, *shapes, self.subm, self.transposed, window, sites, out_sites
            )
        if self.record_voxel_count and not self.subm and not is_exporting():
            getattr(self, _COUNT).clamp_(min=len(indices))
        return window, out_sites, output

    def _window(self, sites: Sites | None = None) -> Window:
        """As its attributes now stand. In spconv 1 it also depends on the input's `sites`."""
        kernel_size, dilation = tuple(self.kernel_size), tuple(self.dilation)
        if self.subm:  # It is centred, whatever its stride and padding say.
            return submanifold_window(self.ndim, kernel_size, dilation)
        return make_window(
            self.ndim, kernel_size, tuple(self.stride), tuple(self.padding), dilation
        )

    def _output_sites(self, metadata: Metadata, window: Window) -> Metadata:
        output = output_sites(metadata, window, "reach")
        check_samples(metadata, window, output.coords)
        return output

    def _check_reuse(
        self, saved: IndiceData, x: SparseConvTensor, sites: Sites, window: Window
    ) -> None:
        if not (self.subm and saved.is_subm):
            raise ValueError(
                f"indice_key {self.indice_key!r} is taken, and only submanifold layers may share "
                "one; give this layer another"
            )
        if saved.window != window:
            self._check_same("kernel_size", saved.window.kernel_size, window.kernel_size)
            self._check_same("dilation", saved.window.dilation, window.dilation)
        if saved.out_sites is not sites:
            self._check_rows(saved, x)

    def _check_rows(self, saved: IndiceData, x: SparseConvTensor) -> None:
        self._check_same("spatial_shape", saved.out_spatial_shape, list(x.spatial_shape))
        rows = saved.out_sites.coords.shape[0], x.features.shape[0]
        if checks.differ(*rows):
            self._check_same("a row count of", *rows)

    def _check_same(self, what: str, saved: object, given: object) -> None:
        if saved != given:
            raise ValueError(
                f"indice_key {self.indice_key!r} was saved with {what} {saved}, but is now used "
                f"with {given}; layers that share a key must agree"
            )

    def _upgrade_state(self, state: dict[str, Any], prefix: str) -> None:
        if (count := self.get_max_num_voxels()) is not None:  # It may be on only for deployment.
            state.setdefault(prefix + _COUNT, torch.zeros_like(count))
