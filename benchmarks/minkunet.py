"""MinkUNet18 beside spconv: float32, plain torch norms on both sides, rulebooks in the timing."""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import spconv.pytorch as spconv
import torch
from measure import cloud, machine, median_seconds, peak_mebibytes, require_close
from spconv_unet import CLASSES, Ours, SpconvUNet
from torch import Tensor

# spconv's CPU backward pass asks for a CUDA stream that it does not use.
spconv.ops.get_current_stream = lambda: 0


class Case:
    """Both networks, with equal weights, and one cloud."""

    def __init__(self, name: str) -> None:
        torch.manual_seed(0)
        ours = Ours()
        self.models = [ours, SpconvUNet(ours.unet, spconv)]
        self.coords = cloud(name)
        self.features = torch.randn(len(self.coords), 4)
        self.labels = torch.randint(CLASSES, (len(self.coords),))

    @torch.no_grad()
    def infer(self, model: torch.nn.Module) -> Tensor:
        return model.eval()(self.features, self.coords)

    def train(self, model: torch.nn.Module) -> Tensor:
        """Forward, loss and backward. An optimiser would add the same time to both sides."""
        model.train().zero_grad()
        scores = model(self.features, self.coords)
        torch.nn.functional.cross_entropy(scores, self.labels).backward()
        return scores.detach()

    def check(self) -> None:
        threads = torch.get_num_threads()
        ours, theirs = self.models
        expected = [self.train(ours), self.infer(ours), ours.unet.stem[0].weight.grad]
        torch.set_num_threads(1)  # On more, spconv's results vary from run to run.
        require_close("training outputs", expected[0], self.train(theirs), 1e-4)
        require_close("inference outputs", expected[1], self.infer(theirs), 1e-4)
        # This gradient has passed through every layer. Rounding flips a few ReLUs on the way.
        require_close("gradients", expected[2], theirs.stem[0].weight.grad.movedim(-1, 1), 2e-2)
        torch.set_num_threads(threads)


def training_memory(name: str, side: int) -> float:
    case = Case(name)
    return peak_mebibytes(lambda: [case.train(case.models[side]) for _ in range(2)])


def median_memory(name: str, side: int) -> float:
    """Over new processes, since the heap fragments differently in each."""
    peaks = []
    for _ in range(3):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks.append(pool.submit(training_memory, name, side).result())
    return statistics.median(peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clouds", nargs="*", default=["sweep", "indoor", "aerial"])
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()

    print(f"{machine()}. Each cell is sparseconv / spconv.\n")
    print("| Cloud | Sites | Inference | Training step | Training memory |\n|---|---|---|---|---|")
    for name in options.clouds:
        case = Case(name)
        case.check()
        cells = [f"`{name}`", f"{len(case.coords):,}"]
        for step in (case.infer, case.train):
            ours, theirs = median_seconds([partial(step, m) for m in case.models], options.repeats)
            cells.append(f"{ours:.2f} / {theirs:.2f} s, **{theirs / ours:.2f}x**")
        ours, theirs = (median_memory(name, side) for side in range(2))
        cells.append(f"{ours:.0f} / {theirs:.0f} MiB, {ours / theirs:.2f}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
