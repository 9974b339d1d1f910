"""spconv's pooling."""

from collections.abc import Hashable

from torch import Tensor

from ... import functional
from ...checks import PerAxis, widened
from ...metadata import Metadata
from ...tensor import SparseTensor
from ...window import Window
from .core import ConvAlgo, SparseConvTensor, check_tensor, sites_of
from .modules import SparseModule
from .sites import Sites
from .windowed import Windowed

__all__ = [
    "SparseAvgPool",
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
]


class _Pool(Windowed):
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        check_tensor(input)
        sites = sites_of(input)
        window, out_sites, output = self._route_sites(input, sites)
        output.features = self._compute(input.features, sites, window, out_sites.metadata)
        return output

    def _compute(self, features: Tensor, sites: Sites, window: Window, target: Metadata) -> Tensor:
        """A row for each of the target's sites or, if submanifold, for each row of the input."""
        raise NotImplementedError


class SparseMaxPool(_Pool):
    """The maximum of zero and each window's rows."""

    def _compute(self, features: Tensor, sites: Sites, window: Window, target: Metadata) -> Tensor:
        if sites.inverse is not None:
            features = features.gather(0, sites.greatest(features))
        y = functional.max_pool(SparseTensor(features, sites.metadata), *window, target=target)
        return (sites.spread(y.features) if self.subm else y.features).clamp(min=0)


class SparseAvgPool(_Pool):
    """The mean of each window's rows."""

    def _compute(self, features: Tensor, sites: Sites, window: Window, target: Metadata) -> Tensor:
        wide = widened(features)  # A sum may overflow float16 where the mean does not.
        sums, counts = (
            functional.sum_pool(sites.summed(rows), *window, target=target)
            for rows in (wide, wide.new_ones(wide.shape[0], 1))
        )
        y = sums.with_features((sums.features / counts.features).to(features.dtype))
        return sites.spread(y.features) if self.subm else y.features


class _OfFixedDimensions(Windowed):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: Hashable = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(self.ndim, *window, indice_key, False, algo, record_voxel_count, name)


class SparseGlobalMaxPool(SparseModule):
    """[batch_size, C]: each sample's maximum, or zero if it is empty."""

    def forward(self, input: SparseConvTensor) -> Tensor:
        return functional.global_max_pool(_by_sample(input))


class SparseGlobalAvgPool(SparseModule):
    """[batch_size, C]: each sample's mean, or zero if it is empty."""

    def forward(self, input: SparseConvTensor) -> Tensor:
        return functional.global_avg_pool(_by_sample(input))


def _by_sample(x: SparseConvTensor) -> SparseTensor:
    check_tensor(x)
    return sites_of(x).by_sample(x.features)


class SparseMaxPool1d(SparseMaxPool, _OfFixedDimensions, ndim=1): ...


class SparseMaxPool2d(SparseMaxPool, _OfFixedDimensions, ndim=2): ...


class SparseMaxPool3d(SparseMaxPool, _OfFixedDimensions, ndim=3): ...


class SparseMaxPool4d(SparseMaxPool, _OfFixedDimensions, ndim=4): ...


class SparseAvgPool1d(SparseAvgPool, _OfFixedDimensions, ndim=1): ...


class SparseAvgPool2d(SparseAvgPool, _OfFixedDimensions, ndim=2): ...


class SparseAvgPool3d(SparseAvgPool, _OfFixedDimensions, ndim=3): ...
