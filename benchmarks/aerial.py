"""The aerial model's figures: scores on sites left out, beside PDAL; fine-tuning; DTMs; speed."""

import argparse
import json
import logging
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import laspy
import numpy as np
from measure import data, machine
from numpy.typing import NDArray
from surveys import CLASSES, command, show, speed

from sparseconv import io, segmentation
from sparseconv.segmentation.data.clouds import CloudReader, ReadOptions

SITES = runpy.run_path(str(Path(__file__).parents[1] / "recipes/aerial/sites.py"))["SITES"]
SCORED = {"Ground": [2], "Vegetation": [4, 5], "Building": [6]}
NOT_GROUND = {"hexbin", "us_crop", "canada_hills"}  # Their code 1 is whatever is not ground.
NEVER_SEEN = "delft", "canada_hills"
PYTHON = Path(sys.executable)

Codes = NDArray[np.uint8]


def ious(truth: Codes, given: Codes) -> list[float]:
    """Of each scored class, over the points that truly are in one. NaN if the site has none."""
    is_scored = np.isin(truth, [code for codes in SCORED.values() for code in codes])
    pairs = [[np.isin(each[is_scored], c) for each in (truth, given)] for c in SCORED.values()]
    return [(a & b).sum() / (a | b).sum() if a.any() else np.nan for a, b in pairs]


def codes_in(paths: Sequence[Path]) -> Codes:
    return np.concatenate([laspy.read(path).classification for path in paths])


def unlabelled(paths: Sequence[Path], folder: Path, xyz_only: bool = False) -> list[Path]:
    """Copies with no codes, so that the publisher's noise flags are no help."""
    folder.mkdir(exist_ok=True)
    for path in paths:
        tile = laspy.read(path)
        tile.classification[:] = tile.withheld[:] = 0
        if xyz_only:
            tile.return_number[:] = tile.number_of_returns[:] = 0
        tile.write(folder / path.name)
    return [folder / path.name for path in paths]


def labelled(model: object, paths: Sequence[Path], folder: Path, xyz_only: bool = False) -> Codes:
    raw = unlabelled(paths, folder / "raw", xyz_only)
    labelling = command(PYTHON, "predict", model, *raw, "--out", folder / "out", "--overwrite")
    subprocess.run(labelling, check=True, capture_output=True)
    return codes_in([folder / "out" / path.name for path in paths])


def filtered(paths: Sequence[Path], folder: Path) -> Codes:
    """By PDAL's elm and smrf as they come. They assume metres, so they are given those, merged."""
    reading = ReadOptions(is_metric=True, noise=(), hides_withheld=False)
    clouds = [CloudReader(path, (), reading=reading) for path in paths]
    points = np.concatenate([records["points"] for each in clouds for records in each.chunks()])
    tiles = [laspy.read(path) for path in paths]
    returns = {
        name: np.concatenate([tile[name] for tile in tiles]).clip(min=1)
        for name in ("return_number", "number_of_returns")
    }
    source, target = folder / "metres.las", folder / "filtered.las"
    order = {"gps_time": np.arange(len(points), dtype=float)}  # smrf reorders the points.
    io.write(source, io.PointCloud(points, returns | order), overwrite=True)
    smrf = {"type": "filters.smrf", "where": "Classification != 7"}
    stages = json.dumps([str(source), {"type": "filters.elm"}, smrf, str(target)])
    pdal = [os.environ.get("PDAL", "pdal"), "pipeline", "--stdin"]
    subprocess.run(pdal, input=stages, text=True, check=True)
    result = laspy.read(target)
    return np.asarray(result.classification)[np.argsort(result.gps_time)]


def unseen(work: Path | None) -> Iterator[tuple[str, object, list[Path]]]:
    """Each site's name, a model that never saw it, and its files."""
    if work:
        yield from ((site.name, work / f"without-{site.fold}", site.paths()) for site in SITES)
    yield from ((name, "aerial", [data("sites/check") / f"{name}.laz"]) for name in NEVER_SEEN)


def scores(work: Path | None, folder: Path) -> None:
    """Where only ground is labelled its IoU is a recall, so those sites are listed apart."""
    show("Site", "Score", *SCORED, "PDAL's ground", "Score from x, y and z alone")
    rows, ground_only = [], []
    for name, model, paths in unseen(work):
        truth, ours, pdals = (
            codes_in(paths),
            labelled(model, paths, folder),
            filtered(paths, folder),
        )
        own, bare = ious(truth, ours), ious(truth, labelled(model, paths, folder, xyz_only=True))
        theirs = ious(truth, pdals)[0]
        if np.isnan(own[1:]).all():
            strict = [np.nan, np.nan]
            if name in NOT_GROUND:
                strict = [ious(np.where(truth == 1, 5, truth), each)[0] for each in (ours, pdals)]
            ground_only.append([name, *cells([own[0], theirs, bare[0], *strict])])
            continue
        rows.append([np.nanmean(own), *own, theirs, np.nanmean(bare)])
        show(name, *cells(rows[-1]))
    show("Mean", *cells(np.nanmean(rows, 0)))
    show("Median", *cells(np.nanmedian(rows, 0)))
    show("Site", "Ground recall", "PDAL's", "From x, y and z alone", "Ground IoU", "PDAL's")
    for row in ground_only:
        show(*row)


def cells(values: Sequence[float]) -> list[str]:
    return ["" if np.isnan(value) else f"{value:.3f}" for value in values]


def fine_tuning(work: Path, name: str, folder: Path) -> None:
    """Trains on a site's first tile and scores its others, from a model that never saw the site."""
    (site,) = (site for site in SITES if site.name == name)
    (first, *others), start = site.paths(), work / f"without-{site.fold}"
    runs = {
        "Two minutes from the aerial model": ("--minutes", 2, "--init", start),
        "Ten minutes from nothing": ("--minutes", 10),
    }
    show(name, "Score", *SCORED, "mIoU of four classes")
    for number, (title, options) in enumerate([("No training", None), *runs.items()]):
        model = folder / f"{name}-{number}" if options else start
        if options:
            training = "train", first, "--config", CLASSES, "--out", model, *options
            subprocess.run(command(PYTHON, *training), check=True, capture_output=True)
        own = ious(codes_in(others), labelled(model, others, folder))
        scoring = command(PYTHON, "evaluate", model, *others, "--json")
        mean_iou = json.loads(subprocess.check_output(scoring))["mean_iou"]
        show(title, *cells([np.nanmean(own), *own, mean_iou]))


def dtm_errors() -> None:
    """The RMSE of each labelled file's DTM, without the clean-up and with it."""
    model = segmentation.load("aerial")
    show("Folder", "Files", "Mean, raw", "Cleaned up", "Median, raw", "Cleaned up", "Made worse")
    for folder in "lidar/train", "lidar/test", "sites/train", "sites/check", "sites/isprs":
        errors = np.array(
            [
                [
                    segmentation.evaluate(model, [path], raw_ground=raw).dtm.rmse
                    for raw in (True, False)
                ]
                for path in sorted(data(folder).glob("*.la[sz]"))
            ]
        )
        worse = int((errors[:, 1] > 1.05 * errors[:, 0]).sum())
        show(folder, len(errors), *cells([*errors.mean(0), *np.median(errors, 0)]), worse)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["scores", "fine-tuning", "dtm", "speed"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--work", type=Path, help="the recipe's, which holds the folds' models")
    parser.add_argument("--site", default="ign_urban", help="of several tiles, to fine-tune on")
    parser.add_argument("--town", type=float, nargs="*", default=[5], help="millions of points")
    summary = "the town's points to a square metre"
    parser.add_argument("--density", type=float, nargs="+", default=[4, 60], help=summary)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--country", type=float, nargs="*", default=[1])
    summary = "another build's Python and a model of it, to time beside this one"
    parser.add_argument("--against", type=Path, nargs=2, metavar="PATH", help=summary)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        if "scores" in options.parts:
            scores(options.work, Path(scratch))
        if "fine-tuning" in options.parts and options.work:
            fine_tuning(options.work, options.site, Path(scratch))
        if "dtm" in options.parts:
            dtm_errors()
        labellers = {"this": (PYTHON, Path("aerial"))}
        labellers |= {"other": options.against} if options.against else {}
        clouds = [("town", int(n * 1e6), each) for n in options.town for each in options.density]
        clouds += [("country", int(millions * 1e6)) for millions in options.country]
        for cloud in clouds if "speed" in options.parts else ():
            speed(labellers, Path(scratch), *cloud, repeats=options.repeats)


if __name__ == "__main__":
    main()
