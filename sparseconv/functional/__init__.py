"""The layers as functions, in 1 to 6 dimensions."""

from .combine import add, add_table, batch, cat
from .convolution import conv, conv_transpose, submanifold_conv
from .norm import batch_norm
from .voxels import voxelize

__all__ = [
    "add",
    "add_table",
    "batch",
    "batch_norm",
    "cat",
    "conv",
    "conv_transpose",
    "submanifold_conv",
    "voxelize",
]
