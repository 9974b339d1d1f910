"""One small network in each library, with how to make its input and read its output."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from oracle import random_coords

import sparseconv as sc
import sparseconv.compat.minkowski as ME
import sparseconv.compat.sparseconvnet as scn
import sparseconv.compat.spconv as spconv
from sparseconv.compat import torchsparse, torchsparse1

SIDE = 8


class Library(NamedTuple):
    layers: Callable  # They go down a level and up again, which needs what the tensor has cached.
    tensor: Callable
    features: Callable

    def network(self):
        torch.manual_seed(0)
        return torch.nn.Sequential(*self.layers())

    def cloud(self, seed=0, dtype=torch.float32, requires_grad=False):
        torch.manual_seed(seed)
        features = torch.randn(50, 2).to(dtype).requires_grad_(requires_grad)
        return self.tensor(features, random_coords(50, (SIDE,) * 3).int())

    def loss(self, y):
        return self.features(y).float().sin().mean()


def _torchsparse_layers(nn):
    return nn.Conv3d(2, 4, 2, 2), nn.BatchNorm(4), nn.Conv3d(4, 3, 2, 2, transposed=True)


LIBRARIES = {
    "native": Library(
        lambda: (
            sc.nn.SubmanifoldConv3d(2, 4, 3),
            sc.nn.BatchNorm(4),
            sc.models.UNet(4, 3, stem_channels=4, down_channels=[4], blocks=1),
        ),
        sc.SparseTensor,
        lambda y: y.features,
    ),
    "spconv": Library(
        lambda: (
            spconv.SparseConv3d(2, 4, 2, 2, indice_key="down"),
            spconv.SparseBatchNorm(4),
            spconv.SparseInverseConv3d(4, 3, 2, indice_key="down"),
        ),
        lambda features, coords: spconv.SparseConvTensor(features, coords, [SIDE] * 3, 1),
        lambda y: y.features,
    ),
    "sparseconvnet": Library(
        lambda: (
            scn.Convolution(3, 2, 4, 2, 2, False),
            scn.BatchNormReLU(4),
            scn.Deconvolution(3, 4, 3, 2, 2, False),
        ),
        lambda features, coords: scn.InputLayer(3, SIDE)([coords.roll(-1, 1), features]),
        lambda y: y.features,
    ),
    "minkowski": Library(
        lambda: (
            ME.MinkowskiConvolution(2, 4, 2, 2, dimension=3),
            ME.MinkowskiBatchNorm(4),
            ME.MinkowskiConvolutionTranspose(4, 3, 2, 2, dimension=3),
        ),
        ME.SparseTensor,
        lambda y: y.F,
    ),
    "torchsparse": Library(
        lambda: _torchsparse_layers(torchsparse.nn), torchsparse.SparseTensor, lambda y: y.F
    ),
    "torchsparse1": Library(
        lambda: _torchsparse_layers(torchsparse1.nn),
        lambda features, coords: torchsparse1.SparseTensor(features, coords.roll(-1, 1)),
        lambda y: y.F,
    ),
}


def gradients(model):
    found = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    assert found and all(each is not None for each in found)
    return found
