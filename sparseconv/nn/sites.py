"""Layers that choose sites, or pass between sites and samples."""

from torch import Tensor

from .. import functional
from ..checks import PerAxis
from ..tensor import SparseTensor, check_sparse
from .module import SparseModule


class Prune(SparseModule):
    """Keeps the rows where a boolean mask is true."""

    def forward(self, x: SparseTensor, mask: Tensor) -> SparseTensor:
        return functional.prune(x, mask)


class Crop(SparseModule):
    """Keeps the sites from `start` up to but not including `stop`."""

    def __init__(self, start: PerAxis, stop: PerAxis) -> None:
        super().__init__()
        self.start, self.stop = start, stop

    def forward(self, x: SparseTensor) -> SparseTensor:
        return functional.crop(x, self.start, self.stop)

    def extra_repr(self) -> str:
        return f"start={self.start}, stop={self.stop}"


class BroadcastAdd(SparseModule):
    """Adds each sample's row of [batch_size, C] values to its sites."""

    def forward(self, x: SparseTensor, values: Tensor) -> SparseTensor:
        return functional.broadcast_add(x, values)


class BroadcastMultiply(SparseModule):
    """Multiplies each sample's sites by its row of [batch_size, C] values."""

    def forward(self, x: SparseTensor, values: Tensor) -> SparseTensor:
        return functional.broadcast_multiply(x, values)


class ToDense(SparseModule):
    """`SparseTensor.to_dense`, for a `Sequential` that goes on with dense layers."""

    def forward(self, x: SparseTensor) -> Tensor:
        check_sparse("the input", x)
        return x.to_dense()
