"""MinkUNet18 as a user of SparseConvNet would write it, on the drop-in layers."""

from typing import Any

import torch
from torch import Tensor

import sparseconv.compat.sparseconvnet as scn

SPATIAL_SIZE = 2**16


def network(ours: Any) -> torch.nn.Module:
    """The same network with the same weights as a `spconv_unet.Ours`, or as its `unet`."""
    return _UNet(getattr(ours, "unet", ours))


class _UNet(torch.nn.Module):
    def __init__(self, ours: Any) -> None:
        super().__init__()
        self.input = scn.InputLayer(3, SPATIAL_SIZE, mode=0)
        self.body = _normed(ours.stem[0], ours.stem[1]) + _level(list(ours.down), list(ours.up))
        self.head = torch.nn.Linear(ours.head.in_features, ours.head.out_features)
        self.head.load_state_dict(ours.head.state_dict())

    def forward(self, features: Tensor, coords: Tensor) -> Tensor:
        return self.head(self.body(self.input([coords.roll(-1, 1), features])).features)


def _level(down: list[Any], up: list[Any]) -> scn.Sequential:
    """Down a stage, through all that is coarser, and up again to join the skip."""
    if not down:
        return scn.Sequential()
    first, last = down[0], up[-1]
    detour = _normed(first.conv, first.norm) + _blocks(first) + _level(down[1:], up[:-1])
    table = scn.ConcatTable().add(detour + _normed(last.conv, last.norm)).add(scn.Identity())
    return scn.Sequential().add(table).add(scn.JoinTable()) + _blocks(last)


def _blocks(stage: Any) -> scn.Sequential:
    layers = scn.Sequential()
    for block in stage.blocks:
        body = _normed(block.conv1, block.norm1) + _normed(block.conv2, block.norm2, relu=False)
        shortcut = _normed(*block.shortcut, relu=False) if len(block.shortcut) else scn.Identity()
        layers.add(scn.ConcatTable().add(body).add(shortcut)).add(scn.AddTable()).add(scn.ReLU())
    return layers


def _normed(conv: Any, norm: Any, relu: bool = True) -> scn.Sequential:
    widths, size = (conv.in_channels, conv.out_channels), conv.kernel_size[0]
    if size == 1:
        layer = scn.NetworkInNetwork(*widths, False)
    elif size == 2:
        layer = (scn.Deconvolution if conv.transposed else scn.Convolution)(3, *widths, 2, 2, False)
    else:
        layer = scn.SubmanifoldConvolution(3, *widths, size, False)
    weight = conv.weight.flatten(2).permute((2, 0, 1) if conv.transposed else (2, 1, 0))
    layer.load_state_dict({"weight": weight.reshape(layer.weight.shape)})

    kind = scn.BatchNormReLU if relu else scn.BatchNormalization
    normed = kind(conv.out_channels, norm.eps, 1 - norm.momentum)
    normed.load_state_dict({key: getattr(norm, key) for key in normed.state_dict()})
    return scn.Sequential(layer, normed)
