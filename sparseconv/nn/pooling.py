"""Pooling layers."""

from torch import Tensor

from .. import checks, functional
from ..checks import PerAxis
from ..functional.pooling import OVERLAP_GRADS
from ..functional.windowed import SITES, Target, check_dimensions
from ..tensor import SparseTensor, check_sparse
from ..window import Shape, make_window
from .module import SparseModule, Windowed


class _Pool(Windowed):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
    ) -> None:
        super().__init__()
        stride = kernel_size if stride is None else stride
        window = make_window(self.dimensions, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = window

    def forward(self, x: SparseTensor, target: Target = None) -> SparseTensor:
        check_sparse("the input", x)
        check_dimensions(x, self.dimensions)
        return self._pool(x, target)

    def _pool(self, x: SparseTensor, target: Target) -> SparseTensor:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return self._settings()


class _Downward(_Pool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        sites: str = "reach",
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation)
        checks.one_of("sites", sites, SITES)
        self.sites = sites


class _MaxPool(_Downward):
    """The maximum of each window's active sites, or zero. A tie goes to the lowest tap."""

    def _pool(self, x: SparseTensor, target: Target) -> SparseTensor:
        return functional.max_pool(x, *self._window(), sites=self.sites, target=target)


class _SumPool(_Downward):
    """The sum of each window."""

    def _pool(self, x: SparseTensor, target: Target) -> SparseTensor:
        return functional.sum_pool(x, *self._window(), sites=self.sites, target=target)


class _AvgPool(_Downward):
    """The mean of each window. See `functional.avg_pool` for the options."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        *,
        sites: str = "reach",
        count_inactive: bool = True,
        overlap_grad: str = "sum",
    ) -> None:
        super().__init__(kernel_size, stride, padding, sites=sites)
        checks.one_of("overlap_grad", overlap_grad, OVERLAP_GRADS)
        self.count_inactive, self.overlap_grad = count_inactive, overlap_grad

    def _pool(self, x: SparseTensor, target: Target) -> SparseTensor:
        return functional.avg_pool(
            x,
            *self._window()[:3],
            sites=self.sites,
            count_inactive=self.count_inactive,
            overlap_grad=self.overlap_grad,
            target=target,
        )


class _Unpool(_Pool):
    """The adjoint of sum pooling: copies each row to the sites of its window, or the target's."""

    def _pool(self, x: SparseTensor, target: Target) -> SparseTensor:
        return functional.unpool(x, *self._window(), target=target)

    def _output_shape(self, input_shape: Shape) -> Shape:
        return self._window().transposed_shape(input_shape, (0,) * self.dimensions)


class GlobalAvgPool(SparseModule):
    """[batch_size, C]: each sample's mean over its active sites, or zero."""

    def forward(self, x: SparseTensor) -> Tensor:
        return functional.global_avg_pool(x)


class GlobalMaxPool(SparseModule):
    """[batch_size, C]: each sample's maximum over its active sites, or zero."""

    def forward(self, x: SparseTensor) -> Tensor:
        return functional.global_max_pool(x)


class GlobalSumPool(SparseModule):
    """[batch_size, C]: each sample's sum."""

    def forward(self, x: SparseTensor) -> Tensor:
        return functional.global_sum_pool(x)


class MaxPool1d(_MaxPool, dimensions=1): ...


class MaxPool2d(_MaxPool, dimensions=2): ...


class MaxPool3d(_MaxPool, dimensions=3): ...


class MaxPool4d(_MaxPool, dimensions=4): ...


class SumPool1d(_SumPool, dimensions=1): ...


class SumPool2d(_SumPool, dimensions=2): ...


class SumPool3d(_SumPool, dimensions=3): ...


class SumPool4d(_SumPool, dimensions=4): ...


class AvgPool1d(_AvgPool, dimensions=1): ...


class AvgPool2d(_AvgPool, dimensions=2): ...


class AvgPool3d(_AvgPool, dimensions=3): ...


class AvgPool4d(_AvgPool, dimensions=4): ...


class Unpool1d(_Unpool, dimensions=1): ...


class Unpool2d(_Unpool, dimensions=2): ...


class Unpool3d(_Unpool, dimensions=3): ...


class Unpool4d(_Unpool, dimensions=4): ...
