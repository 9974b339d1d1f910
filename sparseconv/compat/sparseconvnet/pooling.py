"""Pooling and unpooling. Each first drops the leading `nFeaturesToDrop` channels."""

from ... import checks, functional
from ...checks import PerAxis
from ...metadata import Metadata as Sites
from ...tensor import SparseTensor
from ...window import Window
from .metadata import checked_dimension, size_tensor
from .resampling import Down, Resampling, Up, unpadded
from .tensor import SparseConvNetTensor, from_native, to_native


class _Pooling(Resampling):
    _shown = "pool_size", "pool_stride", "nFeaturesToDrop"

    def __init__(
        self, dimension: int, pool_size: PerAxis, pool_stride: PerAxis, nFeaturesToDrop: int = 0
    ) -> None:
        super().__init__()
        self.dimension = checked_dimension(dimension)
        self.pool_size = size_tensor("pool_size", pool_size, dimension)
        self.pool_stride = size_tensor("pool_stride", pool_stride, dimension)
        self.nFeaturesToDrop = checks.integer("nFeaturesToDrop", nFeaturesToDrop, 0)

    def forward(self, input: SparseConvNetTensor) -> SparseConvNetTensor:
        x = to_native(input)
        _, window, target, metadata = self._resample(input)
        return from_native(self._compute(x, window, target), metadata)

    def _compute(self, x: SparseTensor, window: Window, target: Sites) -> SparseTensor:
        raise NotImplementedError

    def _window(self) -> Window:
        return unpadded(self.pool_size, self.pool_stride)

    def _kept(self, x: SparseTensor) -> SparseTensor:
        if not self.nFeaturesToDrop:
            return x
        checks.integer("nFeaturesToDrop", self.nFeaturesToDrop, 0, x.features.shape[1] - 1)
        return x.with_features(x.features[:, self.nFeaturesToDrop :])


class AveragePooling(_Pooling, Down):
    """Each window's sum, divided by its volume."""

    def _compute(self, x: SparseTensor, window: Window, target: Sites) -> SparseTensor:
        return functional.avg_pool(self._kept(x), window.kernel_size, window.stride, target=target)


class MaxPooling(_Pooling, Down):
    """Each window's maximum, but never less than zero."""

    def _compute(self, x: SparseTensor, window: Window, target: Sites) -> SparseTensor:
        y = functional.max_pool(self._kept(x), window.kernel_size, window.stride, target=target)
        return y.with_features(y.features.relu_())


class UnPooling(_Pooling, Up):
    """Copies each row back to the sites of its window, summing where windows overlap."""

    def _compute(self, x: SparseTensor, window: Window, target: Sites) -> SparseTensor:
        return functional.unpool(self._kept(x), window.kernel_size, window.stride, target=target)
