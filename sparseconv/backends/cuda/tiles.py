"""The tile shapes of the matrix kernels. `make gpu-tune` rewrites the table in tiles.json.

Nothing is tuned at run time, so a first call is quick and every process gives the same bits.
"""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .programs import block_for, vector_for

PATH = Path(__file__).with_suffix(".json")
PROGRAMS = 512  # Enough to fill a large GPU. Smaller layers are split until they have so many.


class Tile(NamedTuple):
    rows: int  # output rows or, for the weight gradient, the pairs of one step
    outputs: int
    inputs: int
    warps: int
    stages: int


# By "<kernel> <arithmetic> <width>", for layers up to that many channels wide and the last beyond.
TABLE = {key: Tile(*tile) for key, tile in json.loads(PATH.read_text()).items()}


def arithmetic(dtype: torch.dtype) -> str:
    if dtype != torch.float32:
        return "half"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def choose(kernel: str, arithmetic: str, outputs: int, inputs: int) -> Tile:
    width = block_for(outputs if kernel == "multiply" else max(outputs, inputs), 32, 128)
    # Channels that must be loaded one by one take many registers, as do plain float32 products.
    most = 256 if vector_for(outputs, inputs) > 1 else 32 if arithmetic == "ieee" else 64
    tile = TABLE[f"{kernel} {arithmetic} {width}"]
    return _trimmed(tile, kernel == "multiply", outputs, inputs, most)


def options(tile: Tile, arithmetic: str) -> dict[str, Any]:
    """Triton's. Given no limit, the assembler spills plain float32 tiles to fit in more."""
    limit = 255 if arithmetic == "ieee" else None
    return {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": limit}


@functools.cache
def _trimmed(tile: Tile, steps_over_inputs: bool, outputs: int, inputs: int, most: int) -> Tile:
    """No wider than the layer, down to the 16 that a tensor core needs."""
    across = block_for(inputs, 16, min(tile.inputs, most))
    if steps_over_inputs and across > 32 and 0 < inputs % across <= across // 2:
        across //= 2  # 96 inputs are three steps of 32, not two of 64.
    return tile._replace(outputs=block_for(outputs, 16, min(tile.outputs, most)), inputs=across)
