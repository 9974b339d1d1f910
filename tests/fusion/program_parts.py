"""The parts of random programs: each library's layers as source, and the names that they use."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import sparseconv as sc
import sparseconv.compat.minkowski as ME
import sparseconv.compat.sparseconvnet as scn
import sparseconv.compat.spconv as spconv
from sparseconv.compat import torchsparse as ts2
from sparseconv.compat import torchsparse1 as ts1

__all__ = ["ME", "Cube", "F", "checkpoint", "doubling", "like", "on_features", "partial", "rows"]
__all__ += ["sc", "scn", "spconv", "subclass", "torch", "ts1", "ts2"]

SIDE, SAMPLES = 4, 2


def rows(x):
    """The features of any library's tensor."""
    if isinstance(x, torch.Tensor):
        return x
    return x.F if isinstance(x, (ts1.SparseTensor, ts2.SparseTensor)) else x.features


def like(x, features):
    """Other features on the sites of `x`, made as that library's users make them."""
    match x:
        case sc.SparseTensor():
            return x.with_features(features)
        case spconv.SparseConvTensor():
            return x.replace_feature(features)
        case scn.SparseConvNetTensor():
            return scn.SparseConvNetTensor(features, x.metadata, x.spatial_size)
        case ME.SparseTensor():
            key, manager = x.coordinate_map_key, x.coordinate_manager
            return ME.SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)
        case ts1.SparseTensor() | ts2.SparseTensor():
            return ts1.nn.utils.fapply(x, lambda _: features)
    return features


def subclass(base):
    return type(f"My{base.__name__}", (base,), {})


def doubling(base):
    class Doubling(base):
        def forward(self, *inputs):
            y = super().forward(*inputs)
            return like(y, 2 * rows(y))

    return Doubling


def on_features(base):
    """A torch layer that takes a sparse tensor, as OpenPCSeg's norms do."""

    class OnFeatures(base):
        def forward(self, x):
            return like(x, super().forward(rows(x)))

    return OnFeatures


class Cube(torch.autograd.Function):
    """Its derivative is not the true one, so a gradient shows whether it was used."""

    @staticmethod
    def forward(ctx, features):
        ctx.save_for_backward(features)
        return features.tanh() ** 3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class Dialect(NamedTuple):
    """A library's spelling. C is the width, and other names in capitals are drawn at random."""

    tensor: object  # makes one from features and coords, in which sites may repeat
    features: str
    convolutions: list[str]  # They keep the sites.
    resamplers: list[tuple[str, str]]  # down a level, and up again
    wide: str  # a convolution from twice the width
    norms: list[str]
    activations: list[str]
    linear: str
    sequential: str
    add: str = "{0} + {1}"
    cat: str = "like({0}, torch.cat([rows({0}), rows({1})], 1))"
    up: str = "{0}({1})"  # the layer, its input, and the tensor that went down
    blocks: tuple[str, ...] = ()


NORM = "C, 0.1, 0.3, AFFINE, TRACK"
ACTIVATIONS = ["ReLU(IN_PLACE)"] * 4 + ["LeakyReLU(SLOPE, IN_PLACE)", "SiLU(IN_PLACE)"]


def _torchsparse(name, tensor):
    conv = f"{name}.nn.Conv3d"
    return Dialect(
        tensor,
        "F",
        [f"{conv}(C, C, {size}, bias=BIAS)" for size in (3, 3, 1, (1, 3, 3))],
        [(f"{conv}(C, C, {k}, 2)", f"{conv}(C, C, {k}, 2, transposed=True)") for k in (2, 3)],
        f"{conv}(2 * C, C, 3)",
        [f"{name}.nn.BatchNorm({NORM})"],
        [f"{name}.nn.{each}" for each in ACTIVATIONS[:-1]],
        "on_features(torch.nn.Linear)(C, C)",
        "torch.nn.Sequential",
        cat=name + ".cat([{0}, {1}])",
    )


DIALECTS = {
    "native": Dialect(
        lambda f, coords: sc.SparseTensor(f, coords, batch_size=SAMPLES, reduce="sum"),
        "features",
        [
            f"sc.nn.SubmanifoldConv3d(C, C, {options}, bias=BIAS)"
            for options in ("3", "3", "1", "3, groups=2", "3, groups=C", "3, dilation=2")
        ]
        + ["sc.nn.OffsetConv(C, C, [[0, 0, 0], [1, 0, -1]], bias=BIAS)"],
        [
            (f"sc.nn.Conv3d(C, C, {window})", f"sc.nn.ConvTranspose3d(C, C, {window}, bias=BIAS)")
            for window in ("2, 2", "3, 2, 1", "2, 2, groups=2")
        ],
        "sc.nn.SubmanifoldConv3d(2 * C, C, 3)",
        [f"sc.nn.BatchNorm({NORM})"] * 3 + [f"sc.nn.SyncBatchNorm({NORM})"],
        [f"sc.nn.{each}" for each in (*ACTIVATIONS, "GELU()")],
        "sc.nn.Linear(C, C, BIAS)",
        "sc.nn.Sequential",
        cat="sc.functional.cat([{0}, {1}])",
        up="{0}({1}, {2})",
        blocks=("sc.nn.ResidualBlock(C, C)",),
    ),
    "spconv": Dialect(
        lambda f, coords: spconv.SparseConvTensor(f, coords, [SIDE] * 3, SAMPLES),
        "features",
        [
            f"spconv.SubMConv3d(C, C, {options}, bias=BIAS)"
            for options in ("3", "3, indice_key=KEY", "1", "3, dilation=2")
        ],
        [
            (
                f"spconv.SparseConv3d(C, C, {size}, 2, {size - 2}, bias=BIAS, indice_key=KEY)",
                f"spconv.SparseInverseConv3d(C, C, {size}, bias=BIAS, indice_key=KEY)",
            )
            for size in (2, 3)
        ],
        "spconv.SubMConv3d(2 * C, C, 3)",
        [f"spconv.SparseBatchNorm({NORM})"],
        ["spconv.SparseReLU(IN_PLACE)"],
        "spconv.SparseSequential(torch.nn.Linear(C, C))",
        "spconv.SparseSequential",
    ),
    "minkowski": Dialect(
        ME.SparseTensor,
        "F",
        [f"ME.MinkowskiConvolution(C, C, {size}, bias=BIAS, dimension=3)" for size in (3, 3, 1, 2)]
        + ["ME.MinkowskiChannelwiseConvolution(C, 3, bias=BIAS, dimension=3)"],
        [
            (
                f"ME.MinkowskiConvolution(C, C, {size}, 2, dimension=3)",
                f"ME.MinkowskiConvolutionTranspose(C, C, {size}, 2, bias=BIAS, dimension=3)",
            )
            for size in (2, 3)
        ],
        "ME.MinkowskiConvolution(2 * C, C, 3, dimension=3)",
        [f"ME.MinkowskiBatchNorm({NORM})"] * 3 + [f"ME.MinkowskiSyncBatchNorm({NORM})"],
        [f"ME.Minkowski{each}" for each in (*ACTIVATIONS, "GELU()")],
        "ME.MinkowskiLinear(C, C, BIAS)",
        "torch.nn.Sequential",
        cat="ME.cat({0}, {1})",
        blocks=("ME.modules.resnet_block.BasicBlock(C, C, dimension=3)",),
    ),
    "sparseconvnet": Dialect(
        lambda f, coords: scn.InputLayer(3, SIDE)([coords.roll(-1, 1), f, SAMPLES]),
        "features",
        ["scn.SubmanifoldConvolution(3, C, C, 3, BIAS)"] * 2 + ["scn.NetworkInNetwork(C, C, BIAS)"],
        [("scn.Convolution(3, C, C, 2, 2, BIAS)", "scn.Deconvolution(3, C, C, 2, 2, BIAS)")],
        "scn.SubmanifoldConvolution(3, 2 * C, C, 3, False)",
        [f"scn.BatchNormalization(C, 0.1, 0.7, AFFINE, {slope})" for slope in (1, 1, 0, 0.3)],
        ["scn.ReLU()", "scn.LeakyReLU(0.2)"],
        "on_features(torch.nn.Linear)(C, C)",
        "scn.Sequential",
        add="scn.add_feature_planes([{0}, {1}])",
        cat="scn.concatenate_feature_planes([{0}, {1}])",
    ),
    "torchsparse": _torchsparse(
        "ts2", lambda f, coords: ts2.SparseTensor(f, coords, spatial_range=[SAMPLES, 8, 8, 8])
    ),
    "torchsparse1": _torchsparse("ts1", lambda f, coords: ts1.SparseTensor(f, coords.roll(-1, 1))),
}
