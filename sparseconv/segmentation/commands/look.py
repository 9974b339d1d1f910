"""`sparseconv view` and `sparseconv download`."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...io import fields
from ...io.geometry import import_open3d
from ...io.source import open_cloud
from .. import samples
from ..classes import MAX_CLASSES, MAX_CODE, classes_found, to_labels
from ..clouds import Columns
from ..folder import load
from . import console
from .console import printable, say

_DRAWN_POINTS = 400_000


def view(
    file: Path,
    out: Path | None,
    window: bool,
    model: Path | None,
    label_field: str | None,
    overwrite: bool,
) -> None:
    from .. import picture  # matplotlib takes a second to import.

    out = out or Path(f"{file.stem}.png")
    if window:
        open3d = import_open3d()
    else:
        console.check_picture(out)
        if out.exists() and not overwrite:
            raise FileExistsError(f"{out} already exists; pass --overwrite to replace it")
    source, classes = open_cloud(file), load(model).classes if model else None
    labelled = bool(label_field or fields.label_fields(source.fields))
    columns, codes = Columns(source, (), labelled, label_field), set()
    for records in columns.chunks():
        codes |= set(np.unique(records["code"]).tolist())
    if not codes:
        raise ValueError(f"{file} has no points to show")
    if classes is None:
        classes = classes_found((c for c in codes if 0 <= c <= MAX_CODE), columns.is_las)
        if len(classes) > MAX_CLASSES:
            raise ValueError(f"{file} has {len(classes)} codes, and a legend holds {MAX_CLASSES}")

    shown = (
        columns.sample if window else columns.sample[:: len(columns.sample) // _DRAWN_POINTS + 1]
    )
    low, high = np.percentile(shown["points"], [1, 99], axis=0)
    # A few strays would shrink the rest to a dot.
    shown = shown[(abs(shown["points"] - (low + high) / 2) <= 5 * (high - low).max()).all(1)]
    points, has_classes = shown["points"], codes != {0}
    labels = to_labels(classes, shown["code"]) if has_classes else None
    names = [known.name for known in classes] if has_classes else []
    if window:
        paint = picture.by_height(points) if labels is None else picture.palette(names)[labels]
        return _open_window(open3d, printable(file.name), points, paint)
    picture.save_views(out, printable(file.name), points, labels, names)
    say(f"Saved top and side views of {len(points):,} of {columns.rows:,} points in {out}")


def download(out: Path, address: str, overwrite: bool) -> None:
    console.check_writable(out)
    for sample in samples.SAMPLES:
        target = out / sample.name
        if target.exists() and sample.matches(target.read_bytes()):
            say(f"{target} is already there")
            continue
        if target.exists() and not overwrite:
            raise FileExistsError(f"{target} is not the sample; pass --overwrite to replace it")
        samples.fetch(sample, target, address)
        say(f"Downloaded {target}")
    say("The points and their labels are published by IGN, the French mapping agency (MIT licence)")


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
