"""As much of `cumm.tensorview` as the voxel generators need: NumPy arrays in and out."""

from typing import Any

from numpy.typing import NDArray

from ...unsupported import leaving_out

__all__ = ["Tensor", "from_numpy"]
__getattr__ = leaving_out("cumm.tensorview", "empty", "from_blob", "full", "gemm", "zeros")


class Tensor:
    """A view of a NumPy array."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    @property
    def shape(self) -> list[int]:
        return list(self._array.shape)

    def dim(self, axis: int) -> int:
        return self._array.shape[axis]

    def cpu(self) -> "Tensor":
        return self

    def numpy(self) -> NDArray[Any]:
        """A copy."""
        return self._array.copy()

    def numpy_view(self) -> NDArray[Any]:
        return self._array


def from_numpy(arr: NDArray[Any]) -> Tensor:
    return Tensor(arr)
