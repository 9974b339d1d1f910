"""`sparseconv view`."""

import argparse
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..io import fields
from ..io.open3d import import_open3d
from ..io.source import open_cloud
from ..notices import notice_once_each, printable
from ..segmentation.classes import MAX_CLASSES, MAX_CODE, Class, classes_found, to_labels
from ..segmentation.data.clouds import CloudReader, ReadOptions
from ..segmentation.evaluation.comparison import Pair
from ..segmentation.plot.sampling import PlotSample
from . import console, flags
from .console import say
from .evaluate import named_classes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--out", type=Path, metavar="PNG", help="(default: the file's name, here)")
    where.add_argument("--window", action="store_true", help="open Open3D's window instead")
    summary = "the true labels of the same points: draws truth, prediction and errors"
    parser.add_argument("--reference", type=Path, metavar="FILE", help=summary)
    flags.add_truth(parser)
    parser.add_argument("--model", type=Path, metavar="MODEL", help="use this model's classes")
    summary = "the ends of the cross-section (default: along x, through the most errors)"
    parser.add_argument("--section", type=flags.line, metavar="X,Y,X,Y", help=summary)
    flags.add_options(parser, ["label_field", "units", "crs", "columns"])
    flags.add_overwrite(parser, "a picture")


def view(
    file: Path,
    out: Path | None,
    window: bool,
    model: Path | None,
    classes: list[str] | None,
    config: Path | None,
    label_field: str | None,
    reference: Path | None,
    reference_field: str | None,
    section: list[float] | None,
    units: str | None,
    crs: str | None,
    columns: list[str] | None,
    overwrite: bool,
) -> None:
    from ..segmentation.plot import plots

    out, title = out or Path(f"{file.stem}.png"), printable(file.name)
    reference = reference or (file if reference_field else None)
    if window and (reference or section):
        raise ValueError("a reference and a section are drawn in a picture; leave out --window")
    if window:
        open3d = import_open3d()
    else:
        console.check_picture(out)
        if out.exists() and not overwrite:
            raise FileExistsError(f"{out} already exists; pass --overwrite to replace it")
    known = named_classes(classes, config, model)
    if reference:
        pair = Pair(file, reference, known, label_field, reference_field, columns, (), units, crs)
        cloud, sample = (
            pair.reference,
            pair.gathered(lambda found: PlotSample(pair.reference, found)),
        )
    else:
        source = open_cloud(file, columns)
        labelled = bool(label_field or fields.label_fields(source.fields))
        everything = ReadOptions(units=units, noise=(), hides_withheld=False, crs=crs)
        cloud = CloudReader(source, (), labelled, label_field, everything)
        sample = PlotSample(cloud, ((records, records["code"]) for records in cloud.chunks()))
    notice_once_each(cloud.guesses())

    with closing(sample):
        known = known or _classes_of(file, sample.codes, cloud.is_las)
        names = [each.name for each in known] if reference or sample.codes != {0} else []
        points, labels = sample.shown["points"], to_labels(known, sample.shown["codes"])
        if window:
            paint = plots.palette(names)[labels[:, 1]] if names else plots.by_height(points)
            return _open_window(open3d, title, points, paint)
        is_wrong = (labels[:, 0] != labels[:, 1]) & (labels[:, 0] >= 0)
        line, cut = sample.section(section, is_wrong)
    slab = plots.Section(line, cut["points"], to_labels(known, cut["codes"]))
    draw = plots.save_errors if reference else plots.save_views
    draw(out, title, points, labels, slab, names)
    what = "truth, prediction and errors" if reference else "top and side views"
    say(f"Saved {what} of {len(points):,} of {cloud.rows:,} points, and a section, in {out}")


def _classes_of(file: Path, codes: set[int], is_las: bool) -> Sequence[Class]:
    classes = classes_found((code for code in codes if 0 <= code <= MAX_CODE), is_las)
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"{file} has {len(classes)} codes, and a legend holds {MAX_CLASSES}")
    return classes


def _open_window(open3d: Any, title: str, points: NDArray[Any], paint: NDArray[Any]) -> None:
    vectors = open3d.utility.Vector3dVector
    geometry = open3d.geometry.PointCloud(vectors(points - points.mean(0)))  # It draws in float32.
    geometry.colors = vectors(np.ascontiguousarray(paint))
    viewer = open3d.visualization.Visualizer()
    if not viewer.create_window(title):
        raise OSError("Open3D cannot open a window here; leave out --window to save a picture")
    viewer.add_geometry(geometry)
    viewer.run()
    viewer.destroy_window()
