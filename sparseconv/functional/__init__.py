"""The layers as functions, in 1 to 6 dimensions."""

from .attention import serialize, serialized_attention, window_attention
from .columns import fold, unfold
from .combine import add, add_table, batch, cat, collate
from .convert import from_scipy, from_sparse_coo, to_scipy, to_sparse_coo
from .convolution import (
    ball_offsets,
    conv,
    conv_transpose,
    cross_offsets,
    offset_conv,
    submanifold_conv,
)
from .interpolation import interpolate, splat
from .local import local_conv, submanifold_local_conv
from .norm import batch_norm, group_norm, instance_norm
from .pooling import (
    avg_pool,
    broadcast_add,
    broadcast_multiply,
    global_avg_pool,
    global_max_pool,
    global_sum_pool,
    max_pool,
    sum_pool,
    unpool,
)
from .sites import crop, lookup, neighbours, prune
from .voxels import majority_labels, voxelize, voxelize_capped

__all__ = [
    "add",
    "add_table",
    "avg_pool",
    "ball_offsets",
    "batch",
    "batch_norm",
    "broadcast_add",
    "broadcast_multiply",
    "cat",
    "collate",
    "conv",
    "conv_transpose",
    "crop",
    "cross_offsets",
    "fold",
    "from_scipy",
    "from_sparse_coo",
    "global_avg_pool",
    "global_max_pool",
    "global_sum_pool",
    "group_norm",
    "instance_norm",
    "interpolate",
    "local_conv",
    "lookup",
    "majority_labels",
    "max_pool",
    "neighbours",
    "offset_conv",
    "prune",
    "serialize",
    "serialized_attention",
    "splat",
    "submanifold_conv",
    "submanifold_local_conv",
    "sum_pool",
    "to_scipy",
    "to_sparse_coo",
    "unfold",
    "unpool",
    "voxelize",
    "voxelize_capped",
    "window_attention",
]
