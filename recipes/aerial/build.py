"""Rebuilds the aerial model. If it is stopped, run it again: it goes on where it was.

It learns from simulated scenes, and then from those and the real sites together. The second stage
is also run without each fold of sites, so that `benchmarks/aerial.py` can score them as unseen.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sites import FOLDS, SITES, Site

import sparseconv as sc
from sparseconv import segmentation
from sparseconv.segmentation import synthetic
from sparseconv.segmentation.model import store
from sparseconv.segmentation.training import settings

SETTINGS = Path(__file__).with_name("settings.toml")
SCENES, SCENES_BESIDE_REAL = 900, 170
FIRST = "--voxel-size", 0.75, "--steps", 6000
SECOND = "--learning-rate", 0.002, "--frozen-norms", 0.9, "--steps", 1200
PROCESSES = 2  # They share each step, so their number is part of the recipe.
DENSITY = [0.5, 100.0]  # of the simulated scenes


def write_scene(seed: int, path: Path) -> None:
    if path.exists():
        return
    if seed % 20 != 1:
        return sc.io.write(path, synthetic.simulate(seed, surround=seed % 2 == 0))
    # A rock face as a drone sees it, from the side: a scan from above, tipped over.
    random = np.random.default_rng(seed)
    terrain, covers = str(random.choice(["mountains", "cliffs"])), ["bare", "bare", "scrub"]
    cloud = synthetic.simulate(seed, terrain=terrain, covers=covers)
    tilt = random.uniform(0.4, 1.3)
    cos, sin = np.cos(tilt), np.sin(tilt)
    tipped = cloud.points @ [[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]]
    sc.io.write(path, sc.io.PointCloud(tipped, cloud.attributes))


def simulated(work: Path) -> list[Path]:
    work.mkdir(parents=True, exist_ok=True)
    paths = [work / f"{seed:04}.laz" for seed in range(SCENES)]
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.starmap(write_scene, enumerate(paths), chunksize=4)
    return paths


def copies(sites: Sequence[Site], work: Path) -> list[Path]:
    """Training takes each file once, so a file that is to count for more is copied."""
    work.mkdir(parents=True, exist_ok=True)
    return [
        shutil.copyfile(path, work / f"{site.name}-{copy}-{path.name}")
        for site in sites
        for path in site.paths()
        for copy in range(site.copies)
    ]


def train(out: Path, files: Sequence[Path], *options: object) -> None:
    launch = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", PROCESSES
    command = "-m", "sparseconv", "train", *files, "--config", SETTINGS, "--out", out, "--resume"
    subprocess.run([sys.executable, *map(str, (*launch, *command, *options))], check=True)


def adapt(work: Path, name: str, scenes: Sequence[Path], sites: Sequence[Site]) -> None:
    """The second stage, on these real sites and as many scenes as keep their share."""
    meanings = [f"{site.name}-*:{meaning}" for site in sites for meaning in site.any_of]
    any_of = "--any-of", *settings.read_values(SETTINGS)["any_of"], *meanings
    count = SCENES_BESIDE_REAL * len(sites) // len(SITES)
    files = [*scenes[:count], *copies(sites, work / "real")]
    train(work / name, files, "--init", work / "first", *SECOND, *any_of)


def ship(trained: Path, out: Path) -> None:
    model = segmentation.load(trained).half()
    model.density = DENSITY
    segmentation.save(model, out, overwrite=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/aerial"), help="needs 2 GB")
    parser.add_argument("--out", type=Path, default=store.READY["aerial"])
    options = parser.parse_args()
    for site in SITES:  # A missing one is better met now than after the first stage.
        site.paths()
    os.environ["OMP_NUM_THREADS"] = str(max(1, (os.cpu_count() or 1) // PROCESSES))

    work, scenes = options.work, simulated(options.work / "simulated")
    train(work / "first", scenes, *FIRST)
    for fold in FOLDS:
        adapt(work, f"without-{fold}", scenes, [site for site in SITES if site.fold != fold])
    adapt(work, "whole", scenes, SITES)
    ship(work / "whole", options.out)


if __name__ == "__main__":
    main()
