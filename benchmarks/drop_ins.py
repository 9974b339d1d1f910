"""MinkUNet18 through each drop-in, beside the same network on the native layers."""

import argparse
from functools import partial

import drop_in_minkowski
import drop_in_sparseconvnet
import drop_in_torchsparse
import torch
from measure import cloud, machine, median_seconds, require_close
from spconv_unet import CLASSES, Ours, SpconvUNet
from torch import Tensor

import sparseconv as sc

LIBRARIES = "spconv", "SparseConvNet", "MinkowskiEngine", "TorchSparse 2.1", "TorchSparse 1.4"


def step(model: torch.nn.Module, training: bool, features: Tensor, coords: Tensor) -> Tensor:
    model.zero_grad()
    with torch.set_grad_enabled(training):
        scores = model(features, coords)
    if training:
        torch.nn.functional.cross_entropy(scores, coords[:, 1].long() % CLASSES).backward()
    return scores.detach()


def ratios(coords: Tensor, training: bool, repeats: int) -> list[float]:
    """Each drop-in's time over the native layers'. For inference, all are fused."""
    torch.manual_seed(0)
    ours = Ours(sc.nn.BatchNorm)
    models = [ours, SpconvUNet(ours.unet, sc.compat.spconv)]
    models += [drop_in_sparseconvnet.network(ours), drop_in_minkowski.network(ours)]
    versions = sc.compat.torchsparse, sc.compat.torchsparse1
    models += [drop_in_torchsparse.MinkUNet(ours.unet, each) for each in versions]
    models = [model.train() if training else sc.fuse(model) for model in models]
    features = torch.randn(len(coords), 4)
    runs = [partial(step, model, training, features, coords) for model in models]
    expected = runs[0]()
    for run in runs[1:]:
        require_close("outputs", run(), expected, 1e-4)
    native, *others = median_seconds(runs, repeats)
    return [time / native for time in others]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clouds", nargs="*", default=["sweep", "indoor", "aerial"])
    parser.add_argument(
        "--repeats", type=int, default=5, help="and three times as many in inference"
    )
    options = parser.parse_args()
    print(f"{machine()}. Time over the native layers', in fused inference and in training.\n")
    print(f"| | {' | '.join(LIBRARIES)} |\n{'|---' * (1 + len(LIBRARIES))}|")
    for name in options.clouds:
        modes = [ratios(cloud(name), False, 3 * options.repeats)]
        modes += [ratios(cloud(name), True, options.repeats)]
        cells = [f"{a:.2f}, {b:.2f}" for a, b in zip(*modes, strict=True)]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
