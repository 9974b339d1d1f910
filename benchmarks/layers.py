"""Every public layer, function and model, beside a bound on its time and beside spconv. float32.

The bound is the longer of two times: that of its multiplications at the processor's peak, and that
of reading its arguments and rulebook once and writing its results once, at the speed of a copy.
"""

import argparse
import copy
import logging
import math
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import spconv.pytorch as spconv
import torch
from layer_cases import (
    CASES,
    WIDTH,
    Call,
    OnNewSites,
    Scene,
    inference,
    tensors_in,
    training,
    untimed_names,
)
from measure import (
    calibrate,
    cloud,
    machine,
    median_seconds,
    multiply_adds,
    on_threads,
    require_close,
)
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import sparseconv as sc

# spconv's CPU backward pass asks for a CUDA stream that it does not use.
spconv.ops.get_current_stream = lambda: 0
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)  # spconv calls an old name.

SECONDS = 0.1  # of repeats for each figure, though there are always three
PEERS = {
    getattr(sc.nn, f"{ours}{d}d"): getattr(spconv, f"{theirs}{d}d", None)
    for ours, theirs in [
        ("SubmanifoldConv", "SubMConv"),
        ("Conv", "SparseConv"),
        ("ConvTranspose", "SparseConvTranspose"),
        ("MaxPool", "SparseMaxPool"),
    ]
    for d in (1, 2, 3, 4)
}


class Machine(NamedTuple):
    operations: float  # a second
    bytes: float  # read or written in a second, by a copy of the scene's features

    def least_seconds(self, call: Call, run: Callable[[], Any], passes: int) -> float:
        with FlopCounterMode(display=False) as counter:
            results = tensors_in(run())
        moved = sum(each.nbytes for each in tensors_in(call[:2]) + results)
        moved += 4 * call.taps * len(results[0])
        return max(counter.get_total_flops() / self.operations, passes * moved / self.bytes)


def measured_machine(scene: Scene) -> Machine:
    (burn, operations), source = multiply_adds(), torch.randn(scene.count, WIDTH)
    copy_source = partial(source.clone().copy_, source)
    burning, copying = (median_seconds([run], 31)[0] for run in (burn, copy_source))
    return Machine(operations / burning, 2 * source.nbytes / copying)


def scene_of(count: int) -> Scene:
    """Two samples, which are the first sites of two scans."""
    first = cloud("sweep")[: count // 2]
    second = cloud("aerial")[: count - len(first)] + torch.tensor([1, 0, 0, 0]).int()
    return Scene(torch.cat([first, second]))


class Peer(torch.nn.Module):
    """spconv's counterpart of a layer that is given new sites, with its weights."""

    def __init__(self, ours: Any, shape: list[int]) -> None:
        super().__init__()
        self.shape = shape
        if not hasattr(ours, "weight"):
            self.layer = PEERS[type(ours)](ours.kernel_size, ours.stride)
            return
        sizes = ours.in_channels, ours.out_channels, ours.kernel_size, ours.stride, ours.padding
        self.layer = PEERS[type(ours)](*sizes, bias=False)
        weight = ours.weight.transpose(0, 1) if ours.transposed else ours.weight
        self.layer.weight.data.copy_(weight.movedim(1, -1))
        self.bias = copy.deepcopy(ours.bias)  # Its layers take none in inference on a CPU.

    def forward(self, features: Tensor, coords: Tensor) -> Any:
        y = self.layer(spconv.SparseConvTensor(features, coords, self.shape, 2))
        return y.replace_feature(y.features + self.bias) if hasattr(self, "bias") else y


def peer_of(call: Call) -> Call | None:
    """The same call of spconv, once it has given the same values."""
    layer = call.function.layer if isinstance(call.function, OnNewSites) else None
    if not PEERS.get(type(layer)):
        return None
    features, coords = call.arguments
    shape = call.function.shape or (coords[:, 1:].amax(0) + 1).tolist()
    if 2 * math.prod(shape) >= 2**31:  # spconv numbers the cells of both samples in 32 bits.
        return None
    peer = Call(Peer(layer, shape), call.arguments)
    with torch.no_grad():  # spconv's maximum is never below zero.
        ours = call.function(features.abs(), coords)
        theirs = on_threads(1, partial(peer.function, features.abs(), coords))
    rows = sc.functional.lookup(ours, theirs.indices)
    if len(rows) != len(ours.coords) or (rows < 0).any():
        raise SystemExit(f"{layer} and spconv's give different sites, so nothing was timed")
    require_close(f"the outputs of {layer}", ours.features[rows], theirs.features, 1e-5)
    return peer


def calibrated_density(call: Call) -> float | None:
    """Gives a network realistic activations. For anything else it is None."""
    parts = list(call.function.modules()) if isinstance(call.function, torch.nn.Module) else []
    has_norms = any(isinstance(part, torch.nn.BatchNorm1d) for part in parts[1:])
    return calibrate(call.function, *call.arguments) if has_norms else None


def cell(call: Call, peer: Call | None, passes: int, bounds: Machine) -> tuple[str, float]:
    """The figures for inference or, with two passes, for training; and the time over the bound."""
    mode = inference if passes == 1 else training
    runs = [mode(each) for each in (call, peer) if each is not None]
    if runs[0] is None:
        return "", 0
    least, start = bounds.least_seconds(call, runs[0], passes), time.perf_counter()
    runs[0]()
    repeats = min(max(3, int(SECONDS / (time.perf_counter() - start))), 200)
    ours, *theirs = median_seconds(runs, repeats)
    notes = [f"{ours / least:.1f}", *(f"**{each / ours:.1f}x**" for each in theirs)]
    return f"{1e3 * ours:,.{2 if ours < 0.01 else 0}f} ({', '.join(notes)})", ours / least


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="times the names that it matches")
    parser.add_argument("--sites", nargs="+", type=int, default=[1000, 100_000])
    options = parser.parse_args()
    if untimed := untimed_names():
        raise SystemExit(f"layer_cases.py has no case for {', '.join(sorted(untimed))}")

    scenes = [scene_of(count) for count in options.sites]
    machines = [measured_machine(scene) for scene in scenes]
    speeds = " and ".join(f"{each.bytes / 1e9:.0f}" for each in machines)
    print(f"{machine()}: {machines[0].operations / 1e9:.0f} GFLOP/s, and {speeds} GB/s.")
    print("Each cell is milliseconds (their ratio to the bound, **the speed over spconv**).\n")
    titles = [f"{count:,} sites, {job}" for count in options.sites for job in ("forward", "both")]
    print(f"| | {' | '.join(titles)} |\n{'|---' * (1 + len(titles))}|")
    gaps = {}
    for name in filter(partial(re.search, options.pattern), CASES):
        cells = []
        for scene, bounds in zip(scenes, machines, strict=True):
            torch.manual_seed(0)
            call = CASES[name](scene)
            peer, density = peer_of(call), calibrated_density(call)
            cells += [cell(call, peer, passes, bounds) for passes in (1, 2)]
        gaps[name] = max(gap for _, gap in cells[-2:])
        title = name if density is None else f"{name}, density {density:.2f}"
        print(f"| {title} | {' | '.join(text for text, _ in cells)} |", flush=True)
    worst = sorted((name for name in gaps if gaps[name] > 3), key=gaps.get, reverse=True)
    print(f"\nOver three times the bound on {options.sites[-1]:,} sites, from the worst:")
    print("; ".join(f"{name} {gaps[name]:.1f}" for name in worst) or "none")


if __name__ == "__main__":
    main()
