"""Where MinkUNet18's time goes on a GPU: in each kernel, and on the host."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from gpu import CLOUDS, MODES, Batch, Side
from measure import cloud, median_seconds
from spconv_unet import Ours

import sparseconv as sc


def describe(name: str, finish: Callable[[], None], listed: int) -> None:
    (seconds,) = median_seconds([finish], 9)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        finish()
    kernels = [each for each in profile.key_averages() if each.device_time_total]
    busy, count = sum(k.device_time_total for k in kernels), sum(k.count for k in kernels)
    print(
        f"{name}: {1e3 * seconds:.2f} ms, with the GPU busy for {busy / 1e3:.2f} in {count} kernels"
    )
    for each in sorted(kernels, key=lambda k: -k.device_time_total)[:listed]:
        print(f"{each.device_time_total:10.0f} µs{each.count:5}  {each.key:.100}")


@torch.no_grad()
def describe_known_sites(name: str, side: Side) -> None:
    x, graph = sc.SparseTensor(side.batch.halves, side.batch.coords), torch.cuda.CUDAGraph()
    run = partial(side.fused.unet, x)
    run()
    with torch.cuda.graph(graph):
        run()
    for how, call in ("rulebooks cached", run), ("in a CUDA graph", graph.replay):
        describe(f"{name}, {how}", lambda call=call: (call(), torch.cuda.synchronize()), 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clouds", nargs="*", default=CLOUDS)
    for name in parser.parse_args().clouds:
        side = Side("sparseconv", Ours(sc.nn.BatchNorm), Batch(cloud(name), 1, "cuda"))
        for mode in MODES:
            describe(f"{name}, {mode}", partial(side.finish, mode), 14)
        describe_known_sites(name, side)


if __name__ == "__main__":
    main()
