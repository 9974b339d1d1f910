"""spconv's formulas for output shapes. Its pair tables and kernels have no counterpart."""

from collections.abc import Sequence

from ...window import make_window
from ..unsupported import leaving_out
from .core import ConvAlgo

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size"]
__getattr__ = leaving_out(
    "spconv.ops",
    "get_indice_pairs",
    "get_indice_pairs_implicit_gemm",
    "implicit_gemm",
    "implicit_gemm_backward",
    "indice_conv",
    "indice_conv_backward",
    "indice_maxpool",
    "indice_maxpool_backward",
)

Sizes = Sequence[int]


def get_conv_output_size(
    input_size: Sizes, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[int]:
    window = make_window(len(input_size), kernel_size, stride, padding, dilation)
    return list(window.output_shape(tuple(input_size)))


def get_deconv_output_size(
    input_size: Sizes,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_padding: Sizes,
) -> list[int]:
    """As in spconv, and unlike in torch, `dilation` plays no part."""
    window = make_window(len(input_size), kernel_size, stride, padding, 1)
    return list(window.transposed_shape(tuple(input_size), tuple(output_padding)))
