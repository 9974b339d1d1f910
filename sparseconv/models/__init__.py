"""Whole networks."""

from .point_transformer import PointTransformerV3
from .point_voxel import PointVoxelUNet
from .resnet import ResNet
from .second import SECONDBackbone
from .unet import MinkUNet14, MinkUNet18, MinkUNet34, UNet

__all__ = [
    "MinkUNet14",
    "MinkUNet18",
    "MinkUNet34",
    "PointTransformerV3",
    "PointVoxelUNet",
    "ResNet",
    "SECONDBackbone",
    "UNet",
]
