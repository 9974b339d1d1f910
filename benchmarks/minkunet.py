"""The CPU figures, beside spconv where it has a counterpart. float32, with rulebooks timed."""

import argparse
import copy
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import spconv.pytorch as spconv
import torch
from measure import (
    calibrate,
    cloud,
    data,
    machine,
    median_seconds,
    multiply_adds,
    on_threads,
    peak_mebibytes,
    require_close,
)
from spconv_unet import CLASSES, Normed, Ours, SpconvUNet
from torch import Tensor

import sparseconv as sc
from sparseconv.backends import cpu
from sparseconv.derived import rulebook_between
from sparseconv.window import submanifold_window

# spconv's CPU backward pass asks for a CUDA stream that it does not use.
spconv.ops.get_current_stream = lambda: 0

Row = tuple[str, str]  # what was measured, and the figure
CHARTED = "Inference, fused", "Training step"


class Case:
    """One cloud, and the networks with equal weights.

    Setting the norms' statistics takes a pass, whose memory a later one would reuse unseen. So a
    case for measuring memory is not `calibrated`.
    """

    def __init__(self, coords: Tensor, narrowing: int = 1, calibrated: bool = True) -> None:
        torch.manual_seed(0)
        self.ours = Ours(sc.nn.BatchNorm, narrowing)
        self.coords, self.features = coords, torch.randn(len(coords), 4)
        self.density = calibrate(self.ours, self.features, coords) if calibrated else None
        self.theirs = SpconvUNet(self.ours.unet, spconv)
        self.labels = torch.randint(CLASSES, (len(coords),))

    @torch.no_grad()
    def infer(self, model: torch.nn.Module) -> Tensor:
        return model.eval()(self.features, self.coords)

    def train(self, model: torch.nn.Module) -> Tensor:
        """Forward, loss and backward. An optimiser would add the same time to both sides."""
        model.train().zero_grad()
        scores = model(self.features, self.coords)
        torch.nn.functional.cross_entropy(scores, self.labels).backward()
        return scores.detach()

    def check(self, gradients: bool = True) -> None:
        """Both sides must agree in float64, and each must be near that in float32."""
        exact = copy.copy(self)
        exact.features = self.features.double()
        exact.ours, exact.theirs = (copy.deepcopy(m).double() for m in (self.ours, self.theirs))
        expected = exact.results(exact.ours)
        # The gradient has passed through every layer, and rounding flips a few ReLUs on the way.
        in_float32 = 1e-4, 1e-4, 2e-2
        for side, results, tolerances in [
            ("spconv's float64", on_threads(1, partial(exact.results, exact.theirs)), [1e-9] * 3),
            ("our float32", self.results(self.ours), in_float32),
            ("spconv's float32", on_threads(1, partial(self.results, self.theirs)), in_float32),
        ]:
            for (what, values), tolerance in zip(results.items(), tolerances, strict=True):
                if gradients or what != "gradients":
                    require_close(
                        f"{side} {what} and our float64", values, expected[what], tolerance
                    )
        fused = self.infer(sc.fuse(self.ours))
        require_close("fused outputs", fused, expected["inference outputs"], 1e-4)

    def results(self, model: torch.nn.Module) -> dict[str, Tensor]:
        """On more than one thread, spconv's vary from run to run."""
        results = {"training outputs": self.train(model), "inference outputs": self.infer(model)}
        if isinstance(model, Ours):
            return results | {"gradients": model.unet.stem[0].weight.grad}
        return results | {"gradients": model.stem.conv.weight.grad.movedim(-1, 1)}


def versus(ours: float, theirs: float) -> str:
    return f"**{theirs / ours:.2f}x** ({1e3 * ours:,.0f} / {1e3 * theirs:,.0f} ms)"


def in_new_processes(function: Callable[..., float], *arguments: object, count: int = 3) -> float:
    """The median, since the heap fragments differently in each."""
    results = []
    for _ in range(count):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(function, *arguments).result())
    return statistics.median(results)


def training_memory(name: str, side: str) -> float:
    case = Case(cloud(name), calibrated=False)
    return peak_mebibytes(lambda: [case.train(getattr(case, side)) for _ in range(2)])


def network_rows(name: str, repeats: int) -> Iterator[Row]:
    case, shuffled = Case(cloud(name)), Case(cloud(name))
    case.check()
    fused, order = sc.fuse(case.ours), torch.randperm(len(case.coords))
    shuffled.coords, shuffled.features = case.coords[order], case.features[order]
    require_close("shuffled outputs", shuffled.infer(fused), case.infer(fused)[order], 1e-5)
    runs = [partial(case.infer, model) for model in (fused, case.ours, case.theirs)]
    runs += [partial(shuffled.infer, fused), partial(on_threads, 1, runs[0])]
    ours, unfused, theirs, disordered, alone = median_seconds(runs, repeats)
    yield "Density of the activations", f"{case.density:.2f}"
    yield "Inference, fused", versus(ours, theirs)
    yield "Inference, not fused", versus(unfused, theirs)
    yield "Time with shuffled rows, fused", f"{disordered / ours:.2f}"
    yield "All threads against one, fused", f"{alone / ours:.2f}x"
    runs = [partial(case.train, model) for model in (case.ours, case.theirs)]
    ours, theirs = median_seconds(runs, (repeats + 1) // 2)
    yield "Training step", versus(ours, theirs)


def memory_rows(name: str, _: int) -> Iterator[Row]:
    ours, theirs = (in_new_processes(training_memory, name, s, count=1) for s in ("ours", "theirs"))
    yield "Training memory", f"{ours / theirs:.2f} ({ours:.0f} / {theirs:.0f} MiB)"


def narrow_rows(name: str, repeats: int) -> Iterator[Row]:
    case = Case(cloud(name), 4)
    case.check(gradients=False)  # Only inference is timed.
    runs = [partial(case.infer, model) for model in (sc.fuse(case.ours), case.theirs)]
    yield "Inference at a quarter of the width, fused", versus(*median_seconds(runs, repeats))

    layer, shape = (
        sc.nn.SubmanifoldConv3d(4, 4, 3, bias=False),
        (case.coords[:, 1:].amax(0) + 1).tolist(),
    )
    peer = Normed(layer, sc.nn.BatchNorm(4), spconv.SubMConv3d, "key").conv
    runs = [
        lambda: layer(sc.SparseTensor(case.features, case.coords)).features,
        lambda: peer(spconv.SparseConvTensor(case.features, case.coords, shape, 1)).features,
    ]
    with torch.no_grad():
        require_close("a layer's outputs", runs[0](), on_threads(1, runs[1]), 1e-5)
        figure = versus(*median_seconds(runs, 4 * repeats))
    yield "A new tensor, its rulebook and a 4 to 4 layer", figure


def peak_rows(name: str, repeats: int) -> Iterator[Row]:
    sites, (burn, operations) = sc.Metadata(cloud(name)), multiply_adds()
    rulebook = rulebook_between(sites, submanifold_window(3, 3, 1), sites)
    table, cache = rulebook.table, rulebook.cache
    for width in (64, 128, 256):
        x, grad = torch.randn(2, table.shape[1], width)
        weight = torch.randn(1, width, width, 27)
        passes = [
            partial(cpu.gather_multiply, x, weight, None, table, False, cache),
            partial(cpu.gather_multiply, grad, weight.transpose(1, 2), None, table, True, cache),
            partial(cpu.weight_gradient, x, grad, table, 1, None, False, cache),
        ]
        pairs = int((table >= 0).sum())
        dense = partial(torch.mm, x, weight[0, ..., 0].contiguous(), out=torch.empty_like(x))
        *times, multiplying, burning = median_seconds([*passes, dense, burn], repeats)
        least = 2 * pairs * width**2 / (operations / burning)
        shares = ", ".join(f"{100 * least / time:.0f}" for time in times)
        figure = f"{shares}% of {operations / burning / 1e9:.0f} GFLOP/s"
        figure += f" (`torch.mm` {100 * least * len(x) / pairs / multiplying:.0f}%)"
        yield f"{width} channels: forward, input and weight gradients", figure


def voxelize_rows(repeats: int) -> Iterator[Row]:
    scan = sc.io.read(data("scans/lone-star.copc.laz"))
    points, values = scan.points, scan.field("intensity").astype(np.float32)

    def with_numpy() -> Tensor:
        x, y, z = np.floor(points / 0.05 + 1e-6).astype(np.int64).T
        keys = (x - x.min()) << 42 | (y - y.min()) << 21 | z - z.min()
        _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        return np.bincount(inverse, values) / counts, inverse

    runs = [partial(sc.voxelize, points, values[:, None], 0.05), with_numpy]
    (x, index), (means, inverse) = (run() for run in runs)
    require_close("voxel means", x.features[index, 0], torch.from_numpy(means[inverse]), 1e-6)
    yield "`voxelize` against NumPy", versus(*median_seconds(runs, 3 * repeats))


def tiled(copies: int, calibrated: bool = True) -> tuple[Case, torch.nn.Module]:
    one = cloud("dense")
    step = one.new_tensor([0, (int(one[:, 1].max()) // 16 + 2) * 16, 0, 0])
    case = Case(torch.cat([one + place * step for place in range(copies)]), 4, calibrated)
    return case, sc.fuse(case.ours)


def tiled_memory(copies: int) -> float:
    case, fused = tiled(copies, calibrated=False)
    return peak_mebibytes(partial(case.infer, fused))


def scaling_rows(repeats: int) -> Iterator[Row]:
    runs = [partial(case.infer, fused) for case, fused in map(tiled, (1, 10))]
    one, ten = median_seconds(runs, (repeats + 1) // 2)
    small, large = (in_new_processes(tiled_memory, copies, count=1) for copies in (1, 10))
    yield "Ten times the sites: time, memory", f"{ten / one:.1f}, {large / small:.1f}"


def draw_chart(path: Path, clouds: list[str], figures: dict[str, list[str]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.4), dpi=110, layout="constrained")
    for axes, what in zip(figure.subplots(1, 2, sharex=True, sharey=True), CHARTED, strict=True):
        ratios = [float(cell.split("**")[1][:-1]) for cell in figures[what]]
        axes.bar_label(axes.barh(clouds, ratios, 0.6, color="#2456c4"), fmt="%.1fx", padding=3)
        axes.axvline(1, color="#c8452d")
        axes.set(title=what, xlabel="speed, with spconv 2.3.8 at 1", xmargin=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.suptitle(f"MinkUNet18 on {torch.get_num_threads()} CPU cores")
    figure.savefig(path)


def main() -> None:
    per_cloud = {
        "network": network_rows,
        "memory": memory_rows,
        "narrow": narrow_rows,
        "peak": peak_rows,
    }
    once = {"voxelize": voxelize_rows, "scaling": scaling_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clouds", nargs="*", default=["sweep", "indoor", "aerial"])
    parser.add_argument(
        "--only", nargs="+", choices=[*per_cloud, *once], default=[*per_cloud, *once]
    )
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--chart", type=Path, help="where to draw the README's chart")
    options = parser.parse_args()

    print(f"{machine()}. Times in brackets are ours / the other's.\n")
    print(f"| | {' | '.join(f'`{name}`' for name in options.clouds)} |")
    print("|---" * (1 + len(options.clouds)) + "|")
    figures = {}
    for rows in [rows for name, rows in per_cloud.items() if name in options.only]:
        for line in zip(
            *(list(rows(name, options.repeats)) for name in options.clouds), strict=True
        ):
            what, _ = line[0]
            figures[what] = [figure for *_, figure in line]
            print(f"| {what} | {' | '.join(figures[what])} |", flush=True)
    print("\n| | `dense` |\n|---|---|")
    for rows in [rows for name, rows in once.items() if name in options.only]:
        for row in rows(options.repeats):
            print(f"| {' | '.join(row)} |", flush=True)
    if options.chart:
        draw_chart(options.chart, options.clouds, figures)


if __name__ == "__main__":
    main()
