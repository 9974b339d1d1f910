"""Time must not depend on how regular the sites are, nor memory on how long a run has gone on."""

import gc
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from measure import cloud, machine, median_seconds
from torch import Tensor

import sparseconv as sc
from sparseconv.backends import cpu

SHAPES = (1, 64, 64, 64), (1, 1, 512, 512), (1, 2**18, 1, 1), (1, 1, 1, 2**18), (2**18, 1, 1, 1)
STEPS, MOST_RATIO, MOST_GROWTH = 2000, 3, 1.05


def regular_sites() -> Iterator[tuple[str, Tensor]]:
    for shape in SHAPES:
        cells = torch.ones(shape).nonzero()
        for step in (1, 3, 4, 1000, 2**12, 2**16, 2**18 + 1):
            if max(shape) * step <= 2**30:
                yield f"{shape} in steps of {step}", (cells * step).int()
    steep = torch.arange(2**12)[:, None] * torch.tensor([0, 0, 1, -(2**18)])
    yield "steep lines", torch.cat([steep + torch.tensor([0, x, 0, 0]) for x in range(64)]).int()
    yield "a diagonal", (torch.arange(2**18)[:, None] * torch.tensor([0, 4, 4, -4])).int()


def hash_and_look_up(coords: Tensor) -> None:
    cpu.neighbours(coords, cpu.hash_grid(coords)[0], coords, [1, 1, 1], [0, 0, 0, 0, 0, 4])


def worst_ratios() -> Iterator[tuple[str, float, str]]:
    random = torch.nn.functional.pad(torch.randint(2**30, (2**18, 3)), (1, 0)).int()
    for what, run in ("Hashing and look-ups", hash_and_look_up), ("Merging", cpu.distinct):
        ratios = {}
        for name, coords in regular_sites():
            ours, usual = median_seconds([partial(run, coords), partial(run, random)], 5)
            ratios[name] = ours / usual
        worst = max(ratios, key=ratios.get)
        yield what, ratios[worst], worst


def resident_mebibytes() -> Iterator[float]:
    """After each training step on a random stretch of a scan."""
    model = sc.models.UNet(4, 8, stem_channels=16, down_channels=[16, 32])
    optimiser, scan = torch.optim.SGD(model.parameters(), 1e-3), cloud("indoor")
    gc.disable()
    for start, count in torch.randint(20_000, (STEPS, 2)).tolist():
        optimiser.zero_grad()
        x = sc.SparseTensor(torch.randn(count, 4), scan[start : start + count])
        model(x).features.square().sum().div(count + 1).backward()
        optimiser.step()
        yield int(re.findall(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> int:
    torch.manual_seed(0)
    print(machine())
    ratios = list(worst_ratios())
    for what, ratio, name in ratios:
        print(f"{what}: at worst {ratio:.2f} of the time of random sites, for {name}")
    peaks = torch.tensor(list(resident_mebibytes())).view(4, -1).amax(1).tolist()
    print(f"Most resident memory in each quarter of {STEPS} steps:", *map(round, peaks), "MiB")
    return max(ratio for _, ratio, _ in ratios) > MOST_RATIO or peaks[3] > MOST_GROWTH * peaks[1]


if __name__ == "__main__":
    sys.exit(main())
