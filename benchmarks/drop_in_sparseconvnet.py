"""MinkUNet18 on SparseConvNet's layers, which its own `forward` calls one by one."""

from typing import Any

import torch
from torch import Tensor

import sparseconv.compat.sparseconvnet as scn

SPATIAL_SIZE = 2**16


def network(ours: Any) -> torch.nn.Module:
    """The same network with the same weights as a `spconv_unet.Ours`, or as its `unet`."""
    return MinkUNet(getattr(ours, "unet", ours))


class MinkUNet(torch.nn.Module):
    def __init__(self, ours: Any) -> None:
        super().__init__()
        self.input = scn.InputLayer(3, SPATIAL_SIZE, mode=0)
        self.stem = Normed(ours.stem[0], ours.stem[1])
        self.down = torch.nn.ModuleList(
            torch.nn.Sequential(Normed(stage.conv, stage.norm), *map(Block, stage.blocks))
            for stage in ours.down
        )
        self.up = torch.nn.ModuleList(Normed(stage.conv, stage.norm) for stage in ours.up)
        self.up_blocks = torch.nn.ModuleList(
            torch.nn.Sequential(*map(Block, stage.blocks)) for stage in ours.up
        )
        self.head = torch.nn.Linear(ours.head.in_features, ours.head.out_features)
        self.head.load_state_dict(ours.head.state_dict())

    def forward(self, features: Tensor, coords: Tensor) -> Tensor:
        x, skips = self.stem(self.input([coords.roll(-1, 1), features])), []
        for stage in self.down:
            skips.append(x)
            x = stage(x)
        for stage, blocks in zip(self.up, self.up_blocks, strict=True):
            x = scn.concatenate_feature_planes([stage(x), skips.pop()])
            x = blocks(x)
        return self.head(x.features)


class Block(torch.nn.Module):
    def __init__(self, ours: Any) -> None:
        super().__init__()
        self.first = Normed(ours.conv1, ours.norm1)
        self.second, self.relu = Normed(ours.conv2, ours.norm2, relu=False), scn.ReLU()
        self.shortcut = Normed(*ours.shortcut, relu=False) if len(ours.shortcut) else scn.Identity()

    def forward(self, x: Any) -> Any:
        return self.relu(scn.add_feature_planes([self.second(self.first(x)), self.shortcut(x)]))


class Normed(torch.nn.Module):
    """A convolution, and a norm that may include the ReLU."""

    def __init__(self, conv: Any, norm: Any, relu: bool = True) -> None:
        super().__init__()
        widths, size = (conv.in_channels, conv.out_channels), conv.kernel_size[0]
        if size == 1:
            self.conv = scn.NetworkInNetwork(*widths, False)
        elif size == 2:
            kind = scn.Deconvolution if conv.transposed else scn.Convolution
            self.conv = kind(3, *widths, 2, 2, False)
        else:
            self.conv = scn.SubmanifoldConvolution(3, *widths, size, False)
        weight = conv.weight.flatten(2).permute((2, 0, 1) if conv.transposed else (2, 1, 0))
        self.conv.load_state_dict({"weight": weight.reshape(self.conv.weight.shape)})

        kind = scn.BatchNormReLU if relu else scn.BatchNormalization
        self.norm = kind(conv.out_channels, norm.eps, 1 - norm.momentum)
        self.norm.load_state_dict({key: getattr(norm, key) for key in self.norm.state_dict()})

    def forward(self, x: Any) -> Any:
        return self.norm(self.conv(x))
