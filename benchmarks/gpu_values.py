"""Every primitive at full size and in every type, beside the reference in float64 on the GPU."""

import argparse
import itertools
import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
from measure import cloud, gpu_processes

from sparseconv.selfcheck.cases import Case, Cloud, compare

TYPES = {
    "float16": torch.half,
    "bfloat16": torch.bfloat16,
    "tf32": torch.float,
    "ieee": torch.float,
}
PARTS = "narrow", "wide", "others"


def cases(coords: torch.Tensor, dtype: torch.dtype, part: str) -> Iterator[Case]:
    """The widths of MinkUNet18, on the levels where it has them."""
    levels = [Cloud(coords)]
    while len(levels) < 5:
        levels.append(Cloud(levels[-1].coarse))
    if part == "narrow":
        yield from levels[0].convolutions(dtype, 4, 32)
        yield from levels[0].convolutions(dtype, 32, 32, "down")
        yield from levels[0].convolutions(dtype, 96, 96, "up")
        yield from levels[0].convolutions(dtype, 128, 96)
    elif part == "wide":
        yield from levels[2].convolutions(dtype, 64, 64)
        yield from levels[2].convolutions(dtype, 192, 128)
        yield from levels[3].convolutions(dtype, 384, 256)
        yield from levels[4].convolutions(dtype, 256, 256)
    else:
        yield from levels[0].sites()
        yield from levels[0].norms(dtype, 96)
        yield from levels[1].channelwise(dtype, 32)


def count_wrong(name: str, gradients: bool, kind: str, part: str) -> int:
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if kind == "tf32" else "ieee"
    gpu, wrong = torch.device("cuda", 0), 0
    for case in cases(cloud(name), TYPES[kind], part):
        if case.is_gradient == gradients:
            print(f"{(outcome := compare(case, gpu, gpu))}\n", end="", flush=True)
            wrong += not outcome.passed
    return wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloud", nargs="?", default="dense")
    parser.add_argument("--gradients", action="store_true", help="and not the forward passes")
    options = parser.parse_args()
    jobs = [job for job in itertools.product(TYPES, PARTS) if job != ("tf32", "others")]
    with ProcessPoolExecutor(gpu_processes(), multiprocessing.get_context("spawn")) as pool:
        counts = [pool.submit(count_wrong, options.cloud, options.gradients, *job) for job in jobs]
    if wrong := sum(count.result() for count in counts):
        sys.exit(f"{wrong} wrong")


if __name__ == "__main__":
    main()
