"""Layers. Their parameters have the names, shapes and initialisation of their `torch.nn` twins."""

from .blocks import ResidualBlock
from .containers import CAddTable, ConcatTable, JoinTable, Sequential
from .convolution import Conv1d, Conv2d, Conv3d, Conv4d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, ConvTranspose4d, OffsetConv, SubmanifoldConv1d, SubmanifoldConv2d, SubmanifoldConv3d, SubmanifoldConv4d
from .local import LocalConv1d, LocalConv2d, LocalConv3d, LocalConv4d, SubmanifoldLocalConv1d, SubmanifoldLocalConv2d, SubmanifoldLocalConv3d, SubmanifoldLocalConv4d
from .module import SparseModule
from .norm import BatchNorm, GroupNorm, InstanceNorm, LayerNorm
from .pooling import AvgPool1d, AvgPool2d, AvgPool3d, AvgPool4d, GlobalAvgPool, GlobalMaxPool, GlobalSumPool, MaxPool1d, MaxPool2d, MaxPool3d, MaxPool4d, SumPool1d, SumPool2d, SumPool3d, SumPool4d, Unpool1d, Unpool2d, Unpool3d, Unpool4d
from .rowwise import CELU, Dropout, ELU, GELU, Hardswish, Identity, LeakyReLU, Linear, LogSoftmax, Mish, PReLU, ReLU, ReLU6, RowWise, SELU, SiLU, Sigmoid, Softmax, Softplus, Tanh
from .sites import BroadcastAdd, BroadcastMultiply, Crop, Prune, ToDense

__all__ = ['AvgPool1d', 'AvgPool2d', 'AvgPool3d', 'AvgPool4d', 'BatchNorm', 'BroadcastAdd', 'BroadcastMultiply', 'CAddTable', 'CELU', 'ConcatTable', 'Conv1d', 'Conv2d', 'Conv3d', 'Conv4d', 'ConvTranspose1d', 'ConvTranspose2d', 'ConvTranspose3d', 'ConvTranspose4d', 'Crop', 'Dropout', 'ELU', 'GELU', 'GlobalAvgPool', 'GlobalMaxPool', 'GlobalSumPool', 'GroupNorm', 'Hardswish', 'Identity', 'InstanceNorm', 'JoinTable', 'LayerNorm', 'LeakyReLU', 'Linear', 'LocalConv1d', 'LocalConv2d', 'LocalConv3d', 'LocalConv4d', 'LogSoftmax', 'MaxPool1d', 'MaxPool2d', 'MaxPool3d', 'MaxPool4d', 'Mish', 'OffsetConv', 'PReLU', 'Prune', 'ReLU', 'ReLU6', 'ResidualBlock', 'RowWise', 'SELU', 'Sequential', 'SiLU', 'Sigmoid', 'Softmax', 'Softplus', 'SparseModule', 'SubmanifoldConv1d', 'SubmanifoldConv2d', 'SubmanifoldConv3d', 'SubmanifoldConv4d', 'SubmanifoldLocalConv1d', 'SubmanifoldLocalConv2d', 'SubmanifoldLocalConv3d', 'SubmanifoldLocalConv4d', 'SumPool1d', 'SumPool2d', 'SumPool3d', 'SumPool4d', 'Tanh', 'ToDense', 'Unpool1d', 'Unpool2d', 'Unpool3d', 'Unpool4d']
