"""Times tile shapes on this GPU, and writes the fastest into the tile table.

It starts from the table and changes one number at a time, since each shape must be compiled.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import triton
from measure import cloud, require_close
from torch import Tensor

import sparseconv as sc
from sparseconv.backends import cuda
from sparseconv.backends.cuda import convolution, programs, tiles
from sparseconv.cache import TableCache
from sparseconv.derived import rulebook_between
from sparseconv.window import submanifold_window

CONSUMER_SHARED_MEMORY = 99 * 1024
CHOICES = {
    "rows": (16, 32, 64, 128),
    "outputs": (32, 64, 128),
    "inputs": (16, 32, 64, 128),
    "warps": (4, 8),
    "stages": (3, 5, 7),
}
GAIN = 0.97  # What a shape must beat the best so far by, so that noise changes nothing.


def workload(key: str, tables: list[Tensor]) -> list[Callable[[], Tensor]]:
    """The layers that an entry serves, on each rulebook."""
    kernel, arithmetic, width = key.split()
    torch.backends.cuda.matmul.fp32_precision = "tf32" if arithmetic == "tf32" else "ieee"
    options = {"dtype": torch.half if arithmetic == "half" else torch.float, "device": "cuda"}
    calls = []
    for channels in (128, 256) if width == "128" else (int(width),):
        for table in tables:
            x = torch.randn(table.shape[1], channels, **options)
            weight = torch.randn(1, channels, channels, len(table), **options)
            calls.append(
                partial(cuda.gather_multiply, x, weight, None, table, False, TableCache())
                if kernel == "multiply"
                else partial(cuda.weight_gradient, x, x / 16, table, 1, None, TableCache())
            )
    return calls


def variations(tile: tiles.Tile, field: str, width: int) -> Iterator[tiles.Tile]:
    for value in CHOICES[field]:
        if value != getattr(tile, field) and (field not in ("outputs", "inputs") or value <= width):
            yield tile._replace(**{field: value})


def cost(calls: list[Callable[[], Tensor]], expected: list[Tensor]) -> float:
    """The geometric mean of the times. Infinite if a kernel spills or outgrows small cards."""
    compiled = []

    def recording(function: triton.JITFunction, count: int, *given: object, **named: int) -> None:
        compiled.append(function[count,](*given, **named))

    convolution.run = recording
    try:
        for call, values in zip(calls, expected, strict=True):
            require_close("two tile shapes' results", call().float(), values.float(), 1e-2)
    except triton.OutOfResources:
        return math.inf
    finally:
        convolution.run = programs.run
    if any(k.n_spills or k.metadata.shared > CONSUMER_SHARED_MEMORY for k in compiled):
        return math.inf
    times = [
        triton.testing.do_bench(call, warmup=2, rep=10, return_mode="median") for call in calls
    ]
    return math.prod(times) ** (1 / len(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="tune only the entries with all of these words")
    words = set(parser.parse_args().words)
    sites = [sc.Metadata(cloud(name).cuda()) for name in ("sweep", "aerial", "dense")]
    tables = [rulebook_between(each, submanifold_window(3, 3, 1), each).table for each in sites]
    for key in [key for key in tiles.TABLE if words <= set(key.split())]:
        calls, best = workload(key, tables), tiles.TABLE[key]
        expected = [call() for call in calls]
        lowest = before = cost(calls, expected)
        for field in CHOICES:
            for tile in list(variations(best, field, int(key.split()[-1]))):
                tiles.TABLE[key] = tile
                if (time := cost(calls, expected)) < GAIN * lowest:
                    best, lowest = tile, time
        tiles.TABLE[key] = best
        print(f"{key}: {before:.3f} ms to {lowest:.3f} ms, {best}", flush=True)
        lines = [f'  "{name}": {json.dumps(tile)}' for name, tile in tiles.TABLE.items()]
        tiles.PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
