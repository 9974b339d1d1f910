"""Labelling clouds and files."""

import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...io.files import destination, identity
from ...notices import notice, notice_once_each
from ..classes import UNLABELLED
from ..data.clouds import Cloud, CloudReader
from ..model.network import Segmenter
from ..tiling.neighbours import Neighbours
from .code_mapping import CodeMapping
from .inference import Predictor, Report, no_report
from .job import Job, open_for, raster_path
from .options import FIELDS, FOR_A_CLOUD, PredictOptions, with_keywords


@with_keywords(*FOR_A_CLOUD)
def predict(model: Segmenter, cloud: Cloud, *, options: PredictOptions) -> NDArray[np.int64]:
    """Each point's position among the model's classes, or -1 if it is hidden or not finite.

    Points that are withheld, classed as noise or excluded are hidden.

    Args:
        cloud: a `PointCloud`, or a file's path.
    """
    opened = CloudReader(cloud, model.attributes, reading=options.reading(model))
    notice_once_each(opened.remarks())
    parts = Predictor(model, options).label(opened)
    found = [(part.records["row"].copy(), part.labels) for part in parts]
    result = np.full(opened.rows, UNLABELLED)
    for rows, labels in found:
        result[rows] = labels
    return result


@with_keywords(*FIELDS)
def predict_file(
    model: Segmenter,
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    report: Report = no_report,
    neighbours: Iterable[str | os.PathLike[str]] = (),
    options: PredictOptions,
) -> int:
    """Writes `source` again as `target`, with each point's class code. Returns the points' count.

    Hidden points keep their codes, and so do points with a code that the model cannot write,
    but for 0 and 1. If the file has a field `confidence` that cannot hold a probability, the new
    field is `class_confidence`.

    Args:
        neighbours: other files of the survey. Those around `source` give it a buffer.
    """
    target = destination(target)
    raster = raster_path(options, Path(target.name))
    for path in filter(None, (target, raster)):
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} already exists; pass overwrite=True to replace it")
    job = Job(model, Path(source), target, CodeMapping(model, options), raster)
    paths = [path for path in map(Path, neighbours) if identity(path) != identity(Path(source))]
    others = [open_for(model, path, options) for path in paths]
    notice_once_each(job.reader.remarks())
    target.parent.mkdir(parents=True, exist_ok=True)
    predictor, clouds = Predictor(model, options, target.parent), [job.reader, *others]
    survey = Neighbours(predictor.tiling, clouds, [0], target.parent, options.one_survey)
    with closing(survey):
        summary = job.run(predictor, survey.buffer_of(0, job.reach), report)
    summary.notice_unknown_codes()
    if warning := summary.implausibility():
        notice(f"{source}: {warning}")
    return job.reader.rows
