"""Rebuilds the aerial model. If it is stopped, run it again: it goes on where it was.

The coarse branch and then the U-Net learn from simulated scenes and real sites together. Some sites
are held out of the first stage, so that `compare.py` and `benchmarks/aerial.py` can score them.
The third stage has new scenes, on which the coarse branch errs as it will for a user.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import coarse_branch
import safetensors.torch
import scenes
import torch
from sites import SITES

from sparseconv import segmentation
from sparseconv.segmentation.classes import ExtraClass
from sparseconv.segmentation.data.clouds import RETURNS
from sparseconv.segmentation.model import store

SETTINGS = Path(__file__).with_name("settings.toml")
SEEDS = range(1600), range(900), range(1600, 2600)  # of each stage's simulated scenes
PARTS_PER_WEIGHT, NEW_PARTS_PER_WEIGHT = 8, 6  # of a real site
VOXEL_SIZE, CHANNELS = 1.0, (32, 32, 48, 64, 64)
COARSE_STEPS = 4500
FIRST = "--learning-rate 0.006 --frozen-norms 0.3 --steps 9900"
SECOND = "--learning-rate 0.0025 --frozen-norms 0.4 --steps 4300 --coarse-errors 0.6 --seed 1"
THIRD = "--learning-rate 0.004 --frozen-norms 0.3 --steps 9000 --coarse-errors 0.3 --seed 2"
THIRD += " --class-weighting 0.2"
PROCESSES = 2  # They share each step, so their number is part of the recipe.
DENSITY = [0.1, 100.0]  # of the simulated scenes
# None is yet reliable enough on real sites to be written unasked. docs/aerial.md has the figures.
EXTRA_CLASSES = {
    "water": ExtraClass("ground", by_default=False),
    "wire": ExtraClass("other", by_default=False),
    "pylon": ExtraClass("other", by_default=False),
    "bridge": ExtraClass("other", by_default=False),
    "low noise": ExtraClass("other", by_default=False),
    "high noise": ExtraClass("other", by_default=False),
}


def first_files(work: Path) -> list[Path]:
    """What the coarse branch and the first stage learn from."""
    sites = [site for site in SITES if not site.is_held_out]
    real = scenes.real(work / "real", sites, PARTS_PER_WEIGHT)
    return [*scenes.simulated(work / "simulated", SEEDS[0]), *real]


def initialise(
    work: Path, out: Path, voxel_size: float, channels: Sequence[int], version: int = 5
) -> None:
    """Saves a model whose weights are random, but for those of any coarse branch."""
    settings, weights = segmentation.Settings.read(SETTINGS), work / "coarse.safetensors"
    torch.manual_seed(0)
    shape = settings.classes, voxel_size, channels, RETURNS
    model = segmentation.Segmenter(*shape, format_version=version)
    if model.spec.coarse_branch:
        coarse_branch.train(first_files(work), settings, COARSE_STEPS, weights)
        model.coarse.load_state_dict(safetensors.torch.load_file(weights))
    segmentation.save(model, out, overwrite=True)


def train(
    start: Path, out: Path, files: Sequence[Path], *options: object, processes: int = PROCESSES
) -> None:
    launch = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", processes
    command = "-m", "sparseconv", "train", *files, "--config", SETTINGS, "--init", start
    arguments = *launch, *command, "--out", out, "--resume", *options
    environment = os.environ | {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // PROCESSES))}
    subprocess.run([sys.executable, *map(str, arguments)], check=True, env=environment)


def finished(trained: Path) -> segmentation.Segmenter:
    model = segmentation.load(trained)
    model.density = DENSITY
    if model.spec.coarse_branch:
        model.extra_classes = EXTRA_CLASSES
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/aerial"), help="needs 3 GB")
    parser.add_argument("--out", type=Path, default=store.READY["aerial"])
    options = parser.parse_args()
    work = options.work
    initialise(work, work / "initial", VOXEL_SIZE, CHANNELS)
    train(work / "initial", work / "first", first_files(work), *FIRST.split())
    segmentation.save(finished(work / "first"), work / "held-out", overwrite=True)
    files = scenes.simulated(work / "simulated", SEEDS[1])
    files += scenes.real(work / "real", SITES, PARTS_PER_WEIGHT)
    train(work / "first", work / "second", files, *SECOND.split())
    files = scenes.simulated(work / "simulated", SEEDS[2])
    files += scenes.real(work / "real", SITES, NEW_PARTS_PER_WEIGHT, first=100)
    train(work / "second", work / "third", files, *THIRD.split())
    segmentation.save(finished(work / "third").half(), options.out, overwrite=True)


if __name__ == "__main__":
    main()
