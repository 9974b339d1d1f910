"""Windows as rows of a matrix (im2col), and back (col2im)."""

import torch

from .. import checks, ops
from ..checks import PerAxis
from ..derived import transposed_sites
from ..tensor import SparseTensor, check_sparse
from ..window import make_window
from .windowed import Target, regular_rules, transposed_rules


def unfold(
    x: SparseTensor,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
    *,
    sites: str = "reach",
    target: Target = None,
) -> SparseTensor:
    """A row for each output site of `conv`, with its window's values as `(channel, *tap)`.

    Convolution is then `unfold(x, ...).features @ weight.flatten(1).T`.
    """
    check_sparse("the input", x)
    window = make_window(x.metadata.dimensions, kernel_size, stride, padding, dilation)
    output, rulebook = regular_rules(x, window, sites, target)
    taps, rows = rulebook.table.shape
    if not torch.compiler.is_compiling():
        needed = 2 * rows * taps * x.features.shape[1] * x.dtype.itemsize
        checks.fits_in_memory(f"{rows} windows of {taps} taps", needed, checks.SMALLER, x.device)
    values = ops.take_rows_or_zero(x.features, rulebook.table.T.flatten())
    return SparseTensor(values.view(rows, taps, values.shape[1]).mT.flatten(1), output)


def fold(
    x: SparseTensor,
    output_size: PerAxis | None = None,
    kernel_size: PerAxis | None = None,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
    *,
    target: Target = None,
) -> SparseTensor:
    """The adjoint of `unfold`: sums each window's values back onto the sites that they came from.

    Args:
        output_size: the result's bounds. By default, those that `conv_transpose` would give.
        kernel_size: required; it comes after `output_size` as in torch.
        target: sites to sum onto, in place of all that the windows cover.
    """
    check_sparse("the input", x)
    checks.floating("features", x.features)
    if kernel_size is None:
        raise TypeError("fold needs kernel_size, its third argument")
    window = make_window(x.metadata.dimensions, kernel_size, stride, padding, dilation)
    if output_size is not None:
        if target is not None:
            raise ValueError("give fold output_size or target, but not both")
        shape = checks.integers("output_size", output_size, x.metadata.dimensions)
        if x.spatial_shape not in (None, window.output_shape(shape)):
            raise ValueError(
                f"output_size {shape} has {window.output_shape(shape)} windows, but the input's "
                f"spatial_shape is {x.spatial_shape}"
            )
        target = transposed_sites(x.metadata, window, shape)
    output, rulebook = transposed_rules(x, window, 0, target)
    table, columns = rulebook.reversed().table, x.features.shape[1]
    if columns % len(table):
        raise ValueError(
            f"the input has {columns} columns, which is no multiple of the {len(table)} taps of "
            f"kernel_size {window.kernel_size}"
        )
    values = x.features.unflatten(1, (columns // len(table), len(table))).mT.flatten(0, 1)
    sums = ops.sum_some_rows(values, table.T.flatten().long(), output.coords.shape[0])
    return SparseTensor(sums, output)
