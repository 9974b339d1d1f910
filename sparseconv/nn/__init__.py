"""Layers. Their parameters have the names, shapes and initialisation of their `torch.nn` twins."""

from .blocks import ResidualBlock
from .containers import CAddTable, ConcatTable, JoinTable, Sequential
from .convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    Conv4d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    ConvTranspose4d,
    SubmanifoldConv1d,
    SubmanifoldConv2d,
    SubmanifoldConv3d,
    SubmanifoldConv4d,
)
from .module import SparseModule
from .norm import BatchNorm
from .rowwise import Linear, ReLU

__all__ = [
    "BatchNorm",
    "CAddTable",
    "ConcatTable",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "Conv4d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "ConvTranspose4d",
    "JoinTable",
    "Linear",
    "ReLU",
    "ResidualBlock",
    "Sequential",
    "SparseModule",
    "SubmanifoldConv1d",
    "SubmanifoldConv2d",
    "SubmanifoldConv3d",
    "SubmanifoldConv4d",
]
