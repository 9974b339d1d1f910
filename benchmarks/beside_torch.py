"""Single layers beside the plain torch that users would write: float32, forward and backward."""

from collections.abc import Callable
from functools import partial

import torch
from measure import cloud, machine, median_seconds, require_close
from torch import Tensor

import sparseconv as sc

Forward = Callable[[], Tensor]


def step(forward: Forward, leaves: list[Tensor], upstream: Tensor) -> list[Tensor]:
    output = forward()
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]


def compare(
    name: str, ours: Forward, plain: Forward, leaves: list[Tensor], timed: Forward | None = None
) -> None:
    """Checks `ours` against `plain`, then times it beside that or, if given, beside `timed`."""
    upstream = torch.randn_like(ours())
    for actual, expected in zip(*(step(f, leaves, upstream) for f in (ours, plain)), strict=True):
        require_close(f"results of {name}", actual, expected, 1e-5)
    runs = [partial(step, ours, leaves, upstream), timed or partial(step, plain, leaves, upstream)]
    mine, theirs = median_seconds(runs, 21)
    cells = name, f"{mine * 1e3:.1f} ms", f"{theirs * 1e3:.0f} ms", f"**{theirs / mine:.1f}x**"
    print(f"| {' | '.join(cells)} |", flush=True)


def unfolded(x: Tensor, layer: torch.nn.Module) -> Tensor:
    columns = torch.nn.functional.unfold(x, layer.kernel_size, padding=layer.padding)
    output = torch.einsum("bcp,poc->bop", columns, layer.weight.flatten(3).flatten(0, 1))
    return output.unflatten(2, layer.output_size) + layer.bias


def local() -> None:
    dense, layer = torch.randn(32, 16, 32, 32, requires_grad=True), sc.nn.LocalConv2d(16, 16, 32, 3)
    plain, leaves = partial(unfolded, dense, layer), [dense, *layer.parameters()]
    compare("Dense local convolution", partial(layer, dense), plain, leaves)
    baseline = partial(step, plain, leaves, torch.randn_like(plain()))

    coords, same = (
        (torch.rand(32, 32, 32) < 0.05).nonzero(),
        sc.nn.SubmanifoldLocalConv2d(16, 16, 32, 3),
    )
    features = torch.randn(len(coords), 16, requires_grad=True)
    x = sc.SparseTensor(features, coords, batch_size=32, spatial_shape=32)
    compare(
        "Submanifold local convolution",
        lambda: same(x).features,
        lambda: unfolded(x.to_dense(), same).movedim(1, -1)[coords.unbind(1)],
        [features, *same.parameters()],
        baseline,
    )


def tap_pairs(x: sc.SparseTensor, y: sc.SparseTensor, stride: int) -> list[tuple[Tensor, Tensor]]:
    """The input and output rows of each tap of a 3x3x3 window with a padding of one."""
    anchors, steps = y.coords * torch.tensor([1, *[stride] * 3]), torch.arange(-1, 2)
    offsets = torch.cartesian_prod(steps[1:2], steps, steps, steps)
    found = [sc.functional.lookup(x, anchors + offset) for offset in offsets]
    return [(rows[rows >= 0], (rows >= 0).nonzero()[:, 0]) for rows in found]


def channelwise() -> None:
    coords = cloud("indoor")
    features = torch.randn(len(coords), 96, requires_grad=True)
    x = sc.SparseTensor(features, coords)
    depthwise = sc.nn.SubmanifoldConv3d(96, 96, 3, groups=96, bias=False)
    average, maximum = sc.nn.AvgPool3d(3, 2, 1), sc.nn.MaxPool3d(3, 2, 1)
    same, strided, coarse = tap_pairs(x, x, 1), tap_pairs(x, average(x), 2), len(average(x).coords)

    def plain_depthwise() -> Tensor:
        output = torch.zeros(len(coords), 96)
        for (sources, targets), factors in zip(same, depthwise.weight.flatten(1).T, strict=True):
            output.index_add_(0, targets, features.index_select(0, sources) * factors)
        return output

    def plain_average() -> Tensor:
        output = torch.zeros(coarse, 96)
        for sources, targets in strided:
            output.index_add_(0, targets, features.index_select(0, sources))
        return output / 27

    def plain_maximum() -> Tensor:
        output = torch.full((coarse, 96), -torch.inf)
        for sources, targets in strided:
            values, held = features.index_select(0, sources), output.index_select(0, targets)
            output.index_copy_(0, targets, values.where(values > held, held))
        return output

    leaves = [features, depthwise.weight]
    compare("Depthwise convolution", lambda: depthwise(x).features, plain_depthwise, leaves)
    compare("Average pooling", lambda: average(x).features, plain_average, [features])
    baseline = partial(step, plain_average, [features], torch.randn(coarse, 96))
    compare("Max pooling", lambda: maximum(x).features, plain_maximum, [features], baseline)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"{machine()}\n\n| Layer | sparseconv | Plain torch | |\n|---|---|---|---|")
    local()
    channelwise()
