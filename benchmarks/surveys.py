"""The survey figures: accuracy over three seeds, and prediction's speed and memory."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import laspy
import numpy as np
from measure import data, machine

import sparseconv as sc
from sparseconv import segmentation
from sparseconv.segmentation import tiles

COMMAND = sys.executable, "-m", "sparseconv"
CLASSES = Path(__file__).parents[1] / "data" / "ign.toml"


def accuracy(folder: Path, seeds: list[int]) -> None:
    results = []
    for seed in seeds:
        model = folder / f"seed-{seed}"
        options = "--config", CLASSES, "--seed", str(seed), "--out", model, "--resume"
        subprocess.run(
            [*COMMAND, "train", data("lidar/train"), *options],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        steps = len((model / "metrics.csv").read_text().splitlines()) - 1
        scores = json.loads(
            subprocess.check_output([*COMMAND, "evaluate", model, data("lidar/test"), "--json"])
        )
        results.append([steps, scores["mean_iou"], scores["accuracy"], *scores["iou"].values()])
        print(f"| {seed} | {steps:,} |", *(f"{each:.4f} |" for each in results[-1][1:]), flush=True)
    medians = [statistics.median(column) for column in zip(*results, strict=True)]
    print("| Median | |", *(f"{each:.4f} |" for each in medians[1:]), flush=True)


def write_copies(path: Path, count: int) -> int:
    """Shifted copies of the four urban training tiles, which adjoin, in a square."""
    parts = [laspy.read(tile) for tile in sorted(data("lidar/train").glob("test_data*"))]
    side = int(np.ceil(np.sqrt(copies := round(count / sum(map(len, parts))))))
    with laspy.open(path, "w", header=parts[0].header) as writer:
        for copy in range(copies):
            for part in parts:
                points = laspy.ScaleAwarePointRecord.zeros(len(part), header=writer.header)
                points.array[:] = part.points.array
                points.x, points.y = part.x + 100 * (copy % side), part.y + 100 * (copy // side)
                writer.write_points(points)
    return copies * sum(map(len, parts))


def speed(model: Path, folder: Path, count: int) -> None:
    source, target = folder / f"{count}.laz", folder / "labelled.laz"
    count, start = write_copies(source, count), time.perf_counter()
    command = [*COMMAND, "predict", model, source, "--out", target, "--overwrite"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds = time.perf_counter() - start
    if status or laspy.open(target).header.point_count != count:
        raise SystemExit("predict failed")
    rate, memory = count / seconds, usage.ru_maxrss / 2**20
    print(
        f"| {count:,} points | {seconds:.0f} s | {rate:,.0f} a second | {memory:.2f} GiB |",
        flush=True,
    )


def agreement(model: Path, folder: Path) -> None:
    write_copies(folder / "agreement.laz", 3_000_000)
    segmenter, cloud = segmentation.load(model), sc.io.read(folder / "agreement.laz")
    tiled = segmentation.predict(segmenter, cloud)
    tiles.TILE_POINTS = len(tiled)
    same = (tiled == segmentation.predict(segmenter, cloud)).mean()
    print(f"Tiled and whole labels agree on {same:.3%} of {len(tiled):,} points")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--millions", type=int, nargs="*", default=[5, 50])
    parser.add_argument("--models", type=Path, help="a folder to keep the models in, and reuse")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        models = options.models or Path(scratch)
        if options.seeds:
            accuracy(models, options.seeds)
        for millions in options.millions:
            speed(models / "seed-0", Path(scratch), millions * 10**6)
        if options.millions:
            agreement(models / "seed-0", Path(scratch))


if __name__ == "__main__":
    main()
