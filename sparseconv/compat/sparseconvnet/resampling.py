"""The layers that change the spatial size. Their windows have no padding, and must tile it."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from ...derived import output_sites
from ...metadata import Metadata as Sites
from ...window import Shape, Window, make_window
from ..lost_samples import check_samples
from .metadata import Metadata, per_axis, sites_at, with_level
from .tensor import Layer, SparseConvNetTensor, sites_of


class Resampling(Layer, ABC):
    dimension: int

    @abstractmethod
    def _window(self) -> Window: ...

    @abstractmethod
    def _destination(
        self, metadata: Metadata, sites: Sites, window: Window
    ) -> tuple[Metadata, Shape]:
        """The output's metadata and spatial size."""

    def _resample(self, x: SparseConvNetTensor) -> tuple[Sites, Window, Sites, Metadata]:
        """The input's sites, the window, the output's sites, and metadata that holds them."""
        sites, window = sites_of(x, self.dimension), self._window()
        metadata, size = self._destination(x.metadata, sites, window)
        return sites, window, sites_at(metadata, size, sites.coords.device), metadata


class Down(Resampling):
    """Onto every site whose window holds an active input."""

    def _destination(
        self, metadata: Metadata, sites: Sites, window: Window
    ) -> tuple[Metadata, Shape]:
        size = coarse_size(sites.spatial_shape, window)
        output = output_sites(sites, window, "reach")
        check_samples(sites, window, output.coords)
        return with_level(metadata, output), size

    def input_spatial_size(self, out_size: Tensor) -> Tensor:
        return torch.tensor(fine_size(out_size, self._window()), device="cpu")


class Up(Resampling):
    """Back onto the sites that were last at the larger size."""

    def _destination(
        self, metadata: Metadata, sites: Sites, window: Window
    ) -> tuple[Metadata, Shape]:
        return metadata, fine_size(sites.spatial_shape, window)

    def input_spatial_size(self, out_size: Tensor) -> Tensor:
        return torch.tensor(coarse_size(out_size, self._window()), device="cpu")


def unpadded(size: Tensor, stride: Tensor) -> Window:
    ones = (1,) * len(size)
    return make_window(
        len(size), tuple(size.tolist()), tuple(stride.tolist()), (0,) * len(size), ones
    )


def fine_size(coarse: Any, window: Window) -> Shape:
    size = per_axis("spatial_size", coarse, len(window.stride))
    return window.transposed_shape(size, (0,) * len(size))


def coarse_size(fine: Any, window: Window) -> Shape:
    size = per_axis("spatial_size", fine, len(window.stride))
    if not tiles(size, window):
        raise ValueError(
            f"windows of size {window.kernel_size} and stride {window.stride} do not tile spatial "
            f"size {size}; a network's input_spatial_size gives a size that fits"
        )
    return window.output_shape(size)


def tiles(size: Shape, window: Window) -> bool:
    axes = zip(size, window.kernel_size, window.stride, strict=True)
    return all(n >= k and (n - k) % s == 0 for n, k, s in axes)
