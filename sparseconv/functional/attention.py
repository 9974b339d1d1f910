"""Attention among the sites of a window, or of a run along a space-filling curve."""

from collections.abc import Sequence

from torch import Tensor

from .. import checks, ops
from ..backends.curves import CURVES
from ..backends.placement import constant
from ..checks import PerAxis
from ..derived import RowIndex, row_index
from ..metadata import Metadata
from ..tensor import SparseTensor, check_sparse
from ..window import Shape


def serialize(x: SparseTensor, curve: str = "z", *, axes: Sequence[int] | None = None) -> Tensor:
    """int64 [N]: the rows of `x` by sample, and within each along a curve.

    On each axis the curve starts at zero, or at the sample's lowest coordinate if that is negative.

    Args:
        curve: "z" or "hilbert".
        axes: the spatial axes in the order that the curve is to take them, slowest first.
    """
    check_sparse("the input", x)
    order = row_index(x.metadata, _order, *checked_curve(curve, axes, x.metadata.dimensions))
    return order.values.clone()  # The cached order stays private, since attention layers use it.


def window_attention(
    qkv: SparseTensor, heads: int, window_size: PerAxis, shift: PerAxis | bool = 0
) -> SparseTensor:
    """Attention among each sample's sites that have the same `floor((c + shift) / window_size)`.

    Args:
        qkv: each site's queries, keys and values side by side, each of them head after head.
        shift: in cells, or True for half a window.
    """
    _check_heads(qkv, heads)
    window = checked_window(window_size, shift, qkv.metadata.dimensions)
    return _attend(qkv, heads, row_index(qkv.metadata, _windows, *window))


def serialized_attention(
    qkv: SparseTensor,
    heads: int,
    patch_size: int,
    curve: str = "z",
    *,
    axes: Sequence[int] | None = None,
) -> SparseTensor:
    """Attention within runs of `patch_size` sites in `serialize`'s order.

    Each sample starts a new run, so its last may be shorter. `qkv` is as for `window_attention`.
    """
    _check_heads(qkv, heads)
    patch_size = checks.integer("patch_size", patch_size)
    along = checked_curve(curve, axes, qkv.metadata.dimensions)
    return _attend(qkv, heads, row_index(qkv.metadata, _runs, patch_size, *along))


def checked_curve(curve: str, axes: Sequence[int] | None, dimensions: int) -> tuple[str, Shape]:
    checks.one_of("curve", curve, CURVES)
    usual = tuple(range(dimensions))
    given = usual if axes is None else checks.integers("axes", axes, dimensions, 0)
    if tuple(sorted(given)) != usual:
        raise ValueError(f"axes must list each of the spatial axes {usual} once, but is {axes}")
    return curve, given


def checked_window(size: PerAxis, shift: PerAxis | bool, dimensions: int) -> tuple[Shape, Shape]:
    """The window's size, and a shift that is less than that."""
    sizes = checks.integers("window_size", size, dimensions)
    if isinstance(shift, bool):
        shift = [each // 2 if shift else 0 for each in sizes]
    shifts = checks.integers("shift", shift, dimensions, -checks.MAX_COORDINATE)
    return sizes, tuple(each % size for each, size in zip(shifts, sizes, strict=True))


def _check_heads(qkv: SparseTensor, heads: int) -> None:
    check_sparse("qkv", qkv)
    checks.floating("qkv", qkv.features)
    channels = qkv.features.shape[1]
    if channels == 0 or channels % (3 * checks.integer("heads", heads)):
        raise ValueError(
            f"qkv has {channels} channels, which are not queries, keys and values for {heads} heads"
        )


def _attend(qkv: SparseTensor, heads: int, groups: RowIndex) -> SparseTensor:
    return qkv.with_features(ops.attention(qkv.features, groups.values, heads, groups.cache))


def _order(sites: Metadata, curve: str, axes: Shape) -> Tensor:
    return ops.curve_order(sites.coords, curve, axes)


def _windows(sites: Metadata, sizes: Shape, shifts: Shape) -> Tensor:
    coords = sites.coords
    cells = (coords + constant([0, *shifts], coords)) // constant([1, *sizes], coords)
    return ops.distinct(cells)[1]


def _runs(sites: Metadata, patch_size: int, curve: str, axes: Shape) -> Tensor:
    return ops.runs(sites.coords, row_index(sites, _order, curve, axes).values, patch_size)
