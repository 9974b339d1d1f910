"""The backbones, on this version's convolution."""

from typing import Any

from ..torchsparse_common import networks
from .convolution import Conv3d


class SparseConvBlock(networks.ConvBlock):
    Conv3d = Conv3d


class SparseConvTransposeBlock(networks.ConvTransposeBlock):
    Conv3d = Conv3d


class SparseResBlock(networks.ResBlock):
    Conv3d = Conv3d


class SparseResNet(networks.ResNet):
    Block, Residual = SparseConvBlock, SparseResBlock


class SparseResUNet(networks.ResUNet):
    Conv3d, Down, Up, Residual = Conv3d, SparseConvBlock, SparseConvTransposeBlock, SparseResBlock


class SparseResNet21D(SparseResNet):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(networks.RESNET_21D, **kwargs)


class SparseResUNet42(SparseResUNet):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(*networks.RESUNET_42, **kwargs)
