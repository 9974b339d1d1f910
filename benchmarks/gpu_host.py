"""The host's time for layers on known sites, beside another build's. It needs no GPU.

The GPU backend runs on CPU tensors, through Triton's real compiler and launcher, on a driver that
does nothing. So no values are computed, and a real launch's few microseconds are not counted.
Run it with `make gpu-host`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from idle_gpu import build_driver, pretend_to_have_a_gpu

import sparseconv as sc


def cases() -> dict[str, Callable[[], object]]:
    coords = torch.cartesian_prod(*(torch.arange(size) for size in (1, 80, 80, 1)))
    x = sc.SparseTensor(torch.zeros(len(coords), 64).half(), coords)
    layer = sc.nn.SubmanifoldConv3d(64, 64, 3, bias=False, dtype=torch.half)
    layer(x)  # The CPU builds the rulebook.
    pretend_to_have_a_gpu()
    fused, backend = sc.fuse(layer), sc.backends.for_device(x.device)
    with mock.patch.object(backend, "fused_multiply", wraps=backend.fused_multiply) as watched:
        fused(x)
    return {
        "A fused convolution": partial(fused, x),
        "Its call of the backend": partial(backend.fused_multiply, *watched.call_args.args),
    }


@torch.no_grad()
def serve() -> None:
    """Times every case once for each line of input."""
    runs = cases()
    for _ in sys.stdin:
        times = {name: timeit.timeit(run, number=200) / 200 for name, run in runs.items()}
        print(json.dumps(times), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", help="a Python that has the other build, and Triton")
    other = parser.parse_args().python
    with tempfile.TemporaryDirectory() as folder:
        environment = build_driver(folder) | {"SPARSECONV_SERVE": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        builds = [
            subprocess.Popen([python, __file__], env=environment, **pipes)
            for python in filter(None, (sys.executable, other))
        ]
        rounds = [[one_round(build) for build in builds] for _ in range(51)]
    for name in rounds[0][0]:
        times = [statistics.median(r[name] for r in build) for build in zip(*rounds, strict=True)]
        ratio = f", against {1e6 * times[1]:.1f}: {times[0] / times[1]:.2f}" if other else ""
        print(f"{name}: {1e6 * times[0]:.1f} µs{ratio}")


def one_round(build: subprocess.Popen) -> dict[str, float]:
    print(file=build.stdin, flush=True)
    return json.loads(build.stdout.readline())


if __name__ == "__main__":
    serve() if os.environ.get("SPARSECONV_SERVE") else main()
