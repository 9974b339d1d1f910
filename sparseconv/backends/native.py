"""The native module, and how tensors pass into it and out."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from .. import checks

try:
    from . import _native
except ImportError as error:
    raise ImportError(
        "sparseconv's native module is missing or does not load. Install the package with "
        "`pip install .` and import it from outside the checkout, or build in place with "
        "`pip install -e .`"
    ) from error

module = _native
_DEVICE = torch.device("cpu")
WIDE = torch.float32, torch.float64
# The types that the matrix kernels and the norms read and write, by the native module's names.
STORED = {torch.float32: "float32", torch.float64: "float64", torch.bfloat16: "bfloat16"}
_POOLED = *STORED, torch.int32, torch.int64


def call(kernel: Any, *arguments: Any) -> Any:
    """Runs a native function on torch's number of threads. None stands for an absent tensor."""
    return kernel(*arguments, torch.get_num_threads())


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`. A large tensor gets memory that is reused, and so cannot be resized."""
    dtype = dtype or like.dtype
    size = dtype.itemsize
    for length in shape:
        size *= length
    if size < module.large_bytes or dtype not in _POOLED:
        return torch.empty(size=shape, dtype=dtype, device=_DEVICE)
    checks.fits_in_memory(f"a result of shape {list(shape)}", size, "use fewer sites or channels")
    return from_dlpack(module.allocate(shape, dtype.is_floating_point, dtype.itemsize))


def wide(values: Tensor) -> Tensor:
    """float32 in place of a half type."""
    return values if values.dtype in WIDE else values.float()


def wide_rows(values: Tensor) -> Tensor:
    """`wide`, and contiguous."""
    return wide(values).contiguous()


def contiguous(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The values as a contiguous tensor of this type, which is a copy only if it must be."""
    if values.dtype == dtype and values.is_contiguous():
        return values
    return empty(values, *values.shape, dtype=dtype).copy_(values)
