"""The Python calls in one pass of MinkUNet18, as cProfile counts them: builtins count too.

A fresh tensor is made within the pass, with its rulebooks. A cached one has them from an earlier
pass. The count hardly depends on the number of sites, so the cloud is small and needs no data.
"""

import argparse
import cProfile
import pstats
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from spconv_unet import CLASSES, Ours, SpconvUNet, bounds
from torch import Tensor

import sparseconv as sc

Pass = Callable[[], Tensor]


def profile(run: Callable[[], object]) -> cProfile.Profile:
    for _ in range(3):  # The first passes plan, pack weights and import.
        run()
    with cProfile.Profile() as profiler:
        run()
    return profiler


def count(profiler: cProfile.Profile) -> int:
    """`pstats` would count too few, since it keeps one of the functions that share a label."""
    return sum(entry.callcount for entry in profiler.getstats())


def native_passes(model: Any, features: Tensor, coords: Tensor) -> tuple[Pass, Pass]:
    """On a fresh tensor, and on a cached one."""
    x = sc.SparseTensor(features, coords)
    return partial(model, features, coords), lambda: model.unet(x).features


def spconv_passes(ours: Ours, training: bool, features: Tensor, coords: Tensor) -> list[Pass]:
    """The same for the hand-written model, compiled if this build can."""
    shape = bounds(coords)
    fresh, cached = (SpconvUNet(ours.unet, sc.compat.spconv).train(training) for _ in range(2))
    x = cached.tensor(features, coords, shape, 1)
    cached.tensor = lambda *_: x
    optimise = getattr(sc, "compile", lambda model: model if training else sc.fuse(model))
    return [partial(optimise(model), features, coords, shape) for model in (fresh, cached)]


def train(forward: Pass, labels: Tensor) -> None:
    torch.nn.functional.cross_entropy(forward(), labels).backward()


def rows() -> Iterator[tuple[str, list[cProfile.Profile]]]:
    torch.manual_seed(0)
    inputs = torch.randn(1000, 4), (torch.rand(1, 32, 32, 8) < 0.2).nonzero()[:1000].int()
    ours, labels = Ours(sc.nn.BatchNorm), torch.randint(CLASSES, (1000,))
    how = "compiled" if hasattr(sc, "compile") else "not compiled"
    for title, passes in [
        ("Inference, native, fused", native_passes(sc.fuse(ours), *inputs)),
        (f"Inference, spconv by hand, {how}", spconv_passes(ours, False, *inputs)),
    ]:
        with torch.no_grad():
            profiles = [profile(each) for each in passes]
        yield title, profiles
    for title, passes in [
        ("Training step, native", native_passes(ours, *inputs)),
        (f"Training step, spconv by hand, {how}", spconv_passes(ours, True, *inputs)),
    ]:
        yield title, [profile(partial(train, each, labels)) for each in passes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--top", type=int, help="list so many functions of each fresh pass")
    options = parser.parse_args()
    results = list(rows())
    print("| Python calls | Fresh tensor | Cached |\n|---|---|---|")
    for title, profiles in results:
        print(f"| {title} | {' | '.join(f'{count(each):,}' for each in profiles)} |")
    for title, (fresh, _) in results if options.top else ():
        print(f"\n{title}")
        pstats.Stats(fresh).strip_dirs().sort_stats("calls").print_stats(options.top)


if __name__ == "__main__":
    main()
