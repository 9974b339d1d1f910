"""Scoring a model on labelled clouds."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from ...notices import notice_once_each
from ..data.clouds import Cloud, CloudReader, ReadOptions
from ..data.failures import OnError, successes
from ..model.network import Segmenter, tiling_of
from ..prediction.inference import Predictor, Report, no_report
from ..tiling.neighbours import Neighbours
from .labels import Labels
from .metrics import Scores

if TYPE_CHECKING:
    from pyproj import CRS


def evaluate(
    model: Segmenter,
    clouds: Iterable[Cloud],
    *,
    votes: int = 1,
    label_field: str | None = None,
    report: Report = no_report,
    units: str | None = None,
    columns: Sequence[str] | None = None,
    exclude: Sequence[int] = (),
    neighbours: bool = True,
    any_of: Sequence[str] = (),
    precision: str = "float32",
    on_error: OnError | None = None,
    crs: "str | int | CRS | None" = None,
    one_survey: bool = False,
) -> Scores:
    """Scores the model on every point that is not hidden and whose code is in one of its classes.

    `votes`, `units`, `columns`, `exclude`, `precision` and `crs` are as in `predict`.

    Args:
        neighbours: whether clouds that adjoin give each other a buffer.
        any_of: codes that may be any of several classes, as in the training setting.
        on_error: is given the error of each cloud that fails, while the others are scored.
            By default, or if all fail, an error is raised.
        one_survey: take the clouds for parts of one cloud, even with no evidence of it.
    """
    reading = model.spec.reading(model.classes, units, columns, exclude, crs)
    opened = open_labelled(model, clouds, label_field, reading, on_error)
    notice_once_each(remark for each in opened for remark in each.remarks())
    return scored(model, opened, votes, report, neighbours, any_of, precision, on_error, one_survey)


def open_labelled(
    model: Segmenter,
    clouds: Iterable[Cloud],
    label_field: str | None,
    reading: ReadOptions,
    on_error: OnError | None,
) -> list[CloudReader]:
    how = model.attributes, True, label_field, reading
    return successes(lambda cloud: CloudReader(cloud, *how), clouds, on_error)


def scored(
    model: Segmenter,
    opened: Sequence[CloudReader],
    votes: int,
    report: Report,
    neighbours: bool = True,
    any_of: Sequence[str] = (),
    precision: str = "float32",
    on_error: OnError | None = None,
    one_survey: bool = False,
) -> Scores:
    labels = Labels(model.classes, any_of)
    scores, predictor = Scores(model.classes), Predictor(model, votes, precision=precision)

    def include(at: int) -> None:
        cloud, own = opened[at], Scores(model.classes)
        for part in predictor.label(cloud, survey.buffer_of(at) if neighbours else (), report):
            labels.score(own, cloud.name, part.records["code"], part.labels)
        scores.include(cloud.name if cloud.source else f"cloud {at + 1}", own)

    survey = Neighbours(tiling_of(model), opened, range(len(opened)), None, one_survey)
    with closing(survey):
        successes(include, range(len(opened)), on_error)
    if math.isnan(scores.accuracy):
        raise ValueError("no point to be scored has a code of the model's classes")
    return scores
