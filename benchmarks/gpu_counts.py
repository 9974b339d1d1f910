"""The calls and waits that MinkUNet18 asks of a GPU, each within a budget. It needs no GPU.

The GPU backend runs on the emulator of tests/backends/cuda. Sites and rulebooks are really built,
since their sizes decide what is launched. Triton's kernels are counted and not run.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from counting import Tally
from emulator import Emulator, take_gpu_branches
from measure import cloud
from spconv_unet import CLASSES, SpconvUNet, bounds, in_containers

import sparseconv as sc

DROP_IN = 1.2  # times the native layers' calls and waits


class Row(NamedTuple):
    name: str
    tally: Tally
    calls: float  # at most
    waits: float


def rows(coords: torch.Tensor) -> Iterator[Row]:
    model = sc.models.MinkUNet18(4, CLASSES, stem_kernel_size=3)
    features, labels = torch.randn(len(coords), 4), torch.randint(CLASSES, (len(coords),))
    halves, shape = features.half(), bounds(coords)
    fused = sc.fuse(model).half()
    plain = sc.models.MinkUNet18(4, CLASSES, stem_kernel_size=3, dtype=torch.half).eval()
    drop_in = sc.fuse(in_containers(SpconvUNet(model, sc.compat.spconv))).half()
    known = sc.SparseTensor(halves, coords)

    def fresh(part: slice) -> object:
        return fused(sc.SparseTensor(halves[part], coords[part]))

    def unfused(part: slice) -> object:
        return plain(sc.SparseTensor(halves[part], coords[part]))

    @torch.enable_grad()
    def train(part: slice) -> None:
        model.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scores = model(sc.SparseTensor(features[part], coords[part])).features
        torch.nn.functional.cross_entropy(scores.float(), labels[part]).backward()

    yield Row("Fused inference, rulebooks cached", counted(lambda _: fused(known)), 60, 0)
    yield Row("Fused inference, fresh tensor", native := counted(fresh), 150, 2)
    yield Row("Inference, not fused", counted(unfused), 260, 2)
    yield Row("Training step under autocast", counted(train), 600, 2)
    budget = DROP_IN * native.calls.total(), DROP_IN * native.waits.total()
    tally = counted(lambda part: drop_in(halves[part], coords[part], shape))
    yield Row("The spconv drop-in, fused, fresh", tally, *budget)


def counted(run: Callable[[slice], object]) -> Tally:
    """Of a call on all the rows. One before it, on a few, packs weights and uploads constants."""
    for part in (slice(500), slice(None)):
        with Tally(runs_triton=False) as tally:
            run(part)
    return tally


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloud", nargs="?", default="aerial")
    parser.add_argument("--each", action="store_true", help="list the calls by name")
    options, over = parser.parse_args(), []
    print("| | Calls | At most | Waits | At most |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        Emulator(Path(folder)).install(patch)
        take_gpu_branches(patch)
        for row in rows(cloud(options.cloud)):
            tally = row.tally
            calls, waits = tally.calls.total(), tally.waits.total()
            print(f"| {row.name} | {calls} | {int(row.calls)} | {waits} | {int(row.waits)} |")
            if options.each:
                print(dict((+tally.calls + tally.waits).most_common()))
            over += [row.name] * (calls > row.calls or waits > row.waits)
    if over:
        sys.exit(f"Over budget: {'; '.join(over)}")


if __name__ == "__main__":
    main()
