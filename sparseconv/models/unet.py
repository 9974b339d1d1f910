"""Residual U-Nets."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from .. import checks, functional, nn
from ..checks import PerAxis
from ..derived import within_bounds
from ..fusion.builders import Builder, EagerBuilder
from ..fusion.modules import run
from ..fusion.roles import Composite, declare
from ..nn.blocks import Norm, check_norm, mixed_sequence
from ..nn.convolution import Conv, ConvTranspose, SubmanifoldConv
from ..nn.module import ON_FEATURES, Device, member_of, placed
from ..nn.rowwise import call_linear
from ..tensor import SparseTensor, check_sparse
from ..torch_private import UpgradesState, registered
from .checkpointing import run_stage


class UNet(UpgradesState, nn.SparseModule):
    """A residual U-Net. Its output has the input's sites, in their order.

    After the stem, each stage down is a stride-2 convolution that keeps the width, then residual
    blocks. Each stage up is a transposed convolution to the stage's width, the skip joined, then
    blocks. The head is linear. Bounds are set aside within it, so no stage drops a border site.

    Args:
        down_channels: the width of each stage down.
        up_channels: the width of each stage up, coarsest first. By default, those of the skips.
        blocks: residual blocks per stage: one count, or one for each stage down and then up.
        dimensions: 1 to 4.
        norm: makes a norm from a channel count. A plain row-wise torch module will do.
        checkpoint: save memory by computing each stage again in the backward pass.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        stem_channels: int = 32,
        down_channels: Sequence[int] = (32, 64, 128),
        up_channels: Sequence[int] | None = None,
        blocks: int | Sequence[int] = 1,
        stem_kernel_size: PerAxis = 3,
        dimensions: int = 3,
        norm: Norm = nn.BatchNorm,
        checkpoint: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        check_norm(norm)
        checks.instance("down_channels", down_channels, Sequence, "a width per stage")
        checks.integer("stem_channels", stem_channels)
        depth = len(down_channels)
        skips = [stem_channels, *down_channels][-2::-1]
        up_channels = skips if up_channels is None else up_channels
        checks.instance("up_channels", up_channels, Collection, "a width per stage")
        counts = list(blocks) if isinstance(blocks, Sequence) else [blocks] * 2 * depth
        if len(up_channels) != depth or len(counts) != 2 * depth:
            raise ValueError(
                f"with {depth} stages down, up_channels needs {depth} widths and blocks needs one "
                f"count or {2 * depth}, but they are {up_channels} and {blocks}"
            )

        def residual(inputs: int, outputs: int, count: int) -> nn.Sequential:
            widths = [inputs] + [outputs] * (checks.integer("blocks", count) - 1)
            return nn.Sequential(
                *(nn.ResidualBlock(n, outputs, dimensions=dimensions, norm=norm) for n in widths)
            )

        with placed(self, device, dtype):
            width = stem_channels
            stem = member_of(SubmanifoldConv, dimensions)(
                in_channels, width, stem_kernel_size, bias=False
            )
            self.stem = nn.Sequential(stem, norm(width), nn.ReLU())
            self.down, self.up = torch.nn.ModuleList(), torch.nn.ModuleList()
            for channels, count in zip(down_channels, counts[:depth], strict=True):
                conv = member_of(Conv, dimensions)(width, width, 2, stride=2, bias=False)
                self.down.append(_Stage(conv, norm(width), residual(width, channels, count)))
                width = channels
            coarsest = width
            for channels, skip, count in zip(up_channels, skips, counts[depth:], strict=True):
                conv = member_of(ConvTranspose, dimensions)(
                    width, channels, 2, stride=2, bias=False
                )
                self.up.append(
                    _Stage(conv, norm(channels), residual(channels + skip, channels, count))
                )
                width = channels
            self._widths = stem_channels, coarsest, width
            self.head = nn.Linear(width, checks.integer("out_channels", out_channels))

    def forward(self, x: SparseTensor) -> SparseTensor:
        y, levels = self.stem(unbounded(x)), _Levels(len(self.down))
        if self.checkpoint:
            y = levels(_Checkpointing(), (*self.down, *self.up), y)
        else:
            y = run(self, Composite(levels, (*self.down, *self.up)), y)
        return x.with_features(call_linear(self.head, y).features)


class _Levels(NamedTuple):
    """Builds the stages, of which the first `down` go down and the rest go up."""

    down: int

    def __call__(self, graph: Builder, stages: tuple[Any, ...], x: Any) -> Any:
        skips = []
        for stage in stages[: self.down]:
            skips.append(x)
            x = graph.module(stage, x)
        for stage in stages[self.down :]:
            x = graph.module(stage, x, skips.pop())
        return x


class _Checkpointing(EagerBuilder):
    def module(self, module: Any, *inputs: Any) -> Any:
        return run_stage(module, True, *inputs)


class _Stage(nn.SparseModule):
    """A change of resolution, then blocks. Going up, it lands on the skip's sites and joins it."""

    def __init__(self, conv: torch.nn.Module, norm: torch.nn.Module, blocks: nn.Sequential) -> None:
        super().__init__()
        self.conv, self.norm = conv, norm
        self.relu: torch.nn.Module = nn.ReLU()
        self.blocks = blocks

    def forward(self, x: SparseTensor, skip: SparseTensor | None = None) -> SparseTensor:
        return run(self, _as_composite(self), *([x] if skip is None else [x, skip]))


def _as_composite(stage: _Stage) -> Composite:
    return Composite(_build_stage, registered(stage, *_PARTS))


def _build_stage(graph: Builder, layers: tuple[Any, ...], x: Any, skip: Any = None) -> Any:
    if skip is None:
        return mixed_sequence(graph, layers, x, sparse=(0, 3))
    y = graph.sequence_with_target(layers[:-1], x, skip, ON_FEATURES)
    return graph.layer(layers[-1], graph.concatenate(_cat, y, skip, SparseTensor))


def _cat(*tensors: SparseTensor) -> SparseTensor:
    return functional.cat(tensors)


_PARTS = "conv", "norm", "relu", "blocks"
declare([_Stage], _as_composite)


class _MinkUNet(UNet):
    _blocks: int | Sequence[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        stem_kernel_size: PerAxis = 5,
        norm: Norm = nn.BatchNorm,
        checkpoint: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            down_channels=(32, 64, 128, 256),
            up_channels=(256, 128, 96, 96),
            blocks=self._blocks,
            stem_kernel_size=stem_kernel_size,
            norm=norm,
            checkpoint=checkpoint,
            device=device,
            dtype=dtype,
        )


class MinkUNet14(_MinkUNet):
    """The MinkUNet14 of Choy, Gwak and Savarese (2019): 11.6 million parameters."""

    _blocks = 1


class MinkUNet18(_MinkUNet):
    """The MinkUNet18 of Choy, Gwak and Savarese (2019): 21.7 million parameters."""

    _blocks = 2


class MinkUNet34(_MinkUNet):
    """The MinkUNet34 of Choy, Gwak and Savarese (2019): 37.9 million parameters."""

    _blocks = (2, 3, 4, 6, 2, 2, 2, 2)


def unbounded(x: SparseTensor) -> SparseTensor:
    """`x` without its bounds, within which a stride would drop the sites on an odd border."""
    check_sparse("the input", x)
    return SparseTensor(x.features, within_bounds(x.metadata, None))


def joining_widths(unet: UNet) -> tuple[int, int, int]:
    """The channels after the stem, at the coarsest level, and before the head."""
    return unet._widths
