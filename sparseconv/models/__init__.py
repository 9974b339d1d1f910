"""Whole networks."""

from .unet import MinkUNet18, UNet

__all__ = ["MinkUNet18", "UNet"]
