"""One of our U-Nets rebuilt on spconv's layers, with the same weights and the same torch norms."""

import copy
import logging
from typing import Any

import spconv.pytorch as spconv
import torch
from torch import Tensor

import sparseconv as sc

# spconv's CPU backward pass asks for a CUDA stream that it does not use.
spconv.ops.get_current_stream = lambda: 0
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)  # It calls a deprecated name.


def convolution(ours: Any, kind: Any, key: str, **options: int) -> torch.nn.Module:
    layer = kind(
        ours.in_channels, ours.out_channels, ours.kernel_size, bias=False, indice_key=key, **options
    )
    weight = ours.weight.transpose(0, 1) if ours.transposed else ours.weight
    if ours.kernel_size == (1, 1, 1):  # spconv reads this buffer as [in, out], whatever its shape.
        weight = weight.flatten(1).T.reshape(layer.weight.shape)
    else:
        weight = weight.movedim(1, -1)
    layer.weight.data.copy_(weight)
    return layer


def normed(layer: torch.nn.Module, norm: torch.nn.Module, relu: bool) -> torch.nn.Module:
    activation = [torch.nn.ReLU(inplace=True)] if relu else []
    return spconv.SparseSequential(layer, copy.deepcopy(norm), *activation)


class Block(spconv.SparseModule):
    def __init__(self, ours: Any, level: int) -> None:
        super().__init__()
        key = f"level {level}"  # One rulebook per level, shared by all its layers, as ours is.
        self.first = normed(convolution(ours.conv1, spconv.SubMConv3d, key), ours.norm1, True)
        self.second = normed(convolution(ours.conv2, spconv.SubMConv3d, key), ours.norm2, False)
        self.shortcut: torch.nn.Module = torch.nn.Identity()
        if len(ours.shortcut):
            layer = convolution(ours.shortcut[0], spconv.SubMConv3d, key)
            self.shortcut = normed(layer, ours.shortcut[1], False)

    def forward(self, x: Any) -> Any:
        y = self.second(self.first(x))
        return y.replace_feature(y.features.add_(self.shortcut(x).features).relu_())


class SpconvUNet(torch.nn.Module):
    def __init__(self, ours: sc.models.UNet) -> None:
        super().__init__()
        stem = convolution(ours.stem[0], spconv.SubMConv3d, "level 0")
        self.stem = normed(stem, ours.stem[1], True)
        self.down, self.up, self.up_blocks = (torch.nn.ModuleList() for _ in range(3))
        for level, stage in enumerate(ours.down, 1):
            layer = convolution(stage.conv, spconv.SparseConv3d, f"down {level}", stride=2)
            blocks = (Block(block, level) for block in stage.blocks)
            self.down.append(spconv.SparseSequential(normed(layer, stage.norm, True), *blocks))
        for level, stage in zip(range(len(ours.up), 0, -1), ours.up, strict=True):
            layer = convolution(stage.conv, spconv.SparseInverseConv3d, f"down {level}")
            self.up.append(normed(layer, stage.norm, True))
            blocks = (Block(block, level - 1) for block in stage.blocks)
            self.up_blocks.append(spconv.SparseSequential(*blocks))
        self.head = torch.nn.Linear(ours.head.in_features, ours.head.out_features)
        self.head.load_state_dict(ours.head.state_dict())

    def forward(self, features: Tensor, coords: Tensor) -> Tensor:
        cell = 2 ** len(self.down)  # Whole coarse cells, or spconv would drop the border's sites.
        shape = ((coords[:, 1:].amax(0) // cell + 1) * cell).tolist()
        x = self.stem(spconv.SparseConvTensor(features, coords, shape, 1))
        skips = []
        for stage in self.down:
            skips.append(x)
            x = stage(x)
        for stage, blocks in zip(self.up, self.up_blocks, strict=True):
            x = stage(x)
            x = x.replace_feature(torch.cat([x.features, skips.pop().features], 1))
            x = blocks(x)
        return self.head(x.features)
