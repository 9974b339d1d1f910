"""Scoring a model on labelled clouds."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing

from ...notices import notice_once_each
from ..classes import written_codes
from ..data.clouds import Cloud, CloudReader, ReadOptions, among
from ..data.failures import OnError, successes
from ..model.network import Segmenter, tiling_of
from ..prediction.inference import Predictor, Report, no_report
from ..prediction.options import FOR_SCORING, PredictOptions, with_keywords
from ..tiling.neighbours import Neighbours
from .dtm_error import GroundPair, scored_codes
from .labels import Scorer
from .metrics import Scores


@with_keywords(*FOR_SCORING)
def evaluate(
    model: Segmenter,
    clouds: Iterable[Cloud],
    *,
    report: Report = no_report,
    neighbours: bool = True,
    any_of: Sequence[str] = (),
    on_error: OnError | None = None,
    options: PredictOptions,
) -> Scores:
    """Scores the model on every point that is not hidden and whose code is in one of its classes.

    Args:
        neighbours: whether clouds that adjoin give each other a buffer.
        any_of: codes that may be any of several classes, as in the training setting.
        on_error: is given the error of each cloud that fails, while the others are scored.
            By default, or if all fail, an error is raised.
    """
    opened = open_labelled(model, clouds, options.label_field, options.reading(model), on_error)
    notice_once_each(remark for each in opened for remark in each.remarks())
    return scored(model, opened, options, report, neighbours, any_of, on_error)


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
    options: PredictOptions,
    report: Report,
    neighbours: bool = True,
    any_of: Sequence[str] = (),
    on_error: OnError | None = None,
) -> Scores:
    scorer = Scorer(model, options, any_of)
    scores, predictor = Scores(model.classes), Predictor(model, options)

    def include(at: int) -> None:
        cloud, own = opened[at], Scores(model.classes)
        buffer = survey.buffer_of(at) if neighbours else None
        terrain = scored_codes(model.classes, cloud.is_las) if model.spec.is_metric else []
        with closing(GroundPair()) as grounds:
            for part in predictor.label(cloud, buffer or (), report):
                codes = part.records["code"]
                scorer.add(own, cloud.name, codes, part.labels)
                if terrain:
                    is_ground = among(written_codes(model.classes)[part.labels], terrain)
                    grounds.add(part.records["points"], among(codes, terrain), is_ground)
            own.dtm = grounds.error()
        scores.include(cloud.name if cloud.source else f"cloud {at + 1}", own)

    survey = Neighbours(tiling_of(model), opened, range(len(opened)), None, options.one_survey)
    with closing(survey):
        successes(include, range(len(opened)), on_error)
    if math.isnan(scores.accuracy):
        raise ValueError("no point to be scored has a code of the model's classes")
    return scores
