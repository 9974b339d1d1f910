"""Scoring a model on labelled clouds."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from ...notices import notice, notice_once_each
from ..data.clouds import Cloud, Columns, Reading, Records, random_part
from ..data.failures import OnError, caught, successes
from ..model.network import Segmenter, reading_for
from ..prediction.inference import Labeller, Report, quietly
from ..tiling.colour_depth import share_colour_depth_in_training
from ..tiling.neighbours import Neighbours
from ..training.statistics import BLOCK_VOXELS
from .labels import Labels
from .metrics import Scores

if TYPE_CHECKING:
    from pyproj import CRS

_HELD_OUT_POINTS, _HELD_OUT_FILES = 500_000, 20


def evaluate(
    model: Segmenter,
    clouds: Iterable[Cloud],
    *,
    votes: int = 1,
    label_field: str | None = None,
    report: Report = quietly,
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
    reading = reading_for(model, units, columns, exclude, crs)
    opened = _opened(model, clouds, label_field, reading, on_error)
    notice_once_each(remark for each in opened for remark in each.remarks())
    return scored(model, opened, votes, report, neighbours, any_of, precision, on_error, one_survey)


def not_scored(error: Exception) -> None:
    """The `on_error` of a training run, which no file that it only scores may end."""
    notice(f"Not scored: {error}")


def _opened(
    model: Segmenter,
    clouds: Iterable[Cloud],
    label_field: str | None,
    reading: Reading,
    on_error: OnError | None,
) -> list[Columns]:
    how = model.attributes, True, label_field, reading
    return successes(lambda cloud: Columns(cloud, *how), clouds, on_error)


def scored(
    model: Segmenter,
    opened: Sequence[Columns],
    votes: int,
    report: Report,
    neighbours: bool = True,
    any_of: Sequence[str] = (),
    precision: str = "float32",
    on_error: OnError | None = None,
    one_survey: bool = False,
) -> Scores:
    labels = Labels(model.classes, any_of)
    scores, labeller = Scores(model.classes), Labeller(model, votes, precision=precision)

    def include(at: int) -> None:
        cloud, own = opened[at], Scores(model.classes)
        for part in labeller.label(cloud, survey.buffer_of(at) if neighbours else (), report):
            labels.score(own, cloud.name, part.records["code"], part.labels)
        scores.include(cloud.name if cloud.source else f"cloud {at + 1}", own)

    with closing(Neighbours(model, opened, range(len(opened)), None, one_survey)) as survey:
        successes(include, range(len(opened)), on_error)
    if math.isnan(scores.accuracy):
        raise ValueError("no point to be scored has a code of the model's classes")
    return scores


class HeldOut:
    """Labelled clouds that a run does not learn from, and a part of them that is quick to score."""

    def __init__(
        self,
        model: Segmenter,
        clouds: Sequence[Cloud],
        label_field: str | None,
        reading: Reading,
        any_of: Sequence[str],
    ) -> None:
        self._model, self._labels = model, Labels(model.classes, any_of)
        self.clouds = _opened(model, clouds, label_field, reading, not_scored)
        share_colour_depth_in_training(self.clouds)
        count = len(self.clouds)
        self._limit = _HELD_OUT_POINTS // min(count, _HELD_OUT_FILES)
        step = -(-count // _HELD_OUT_FILES)
        self._parts: list[tuple[Columns, Records]] = []
        spread = [self.clouds[at] for at in sorted(range(count), key=lambda at: at % step)]
        successes(self._hold, spread, not_scored)
        if not self._parts:
            raise ValueError("no point of the --val files has a code of these classes")

    def score(self) -> Scores:
        scores, labeller = Scores(self._model.classes), Labeller(self._model)
        for cloud, records in self._parts:
            with caught(not_scored):
                own = Scores(self._model.classes)
                for part in labeller.label_part(cloud, records):
                    self._labels.score(own, cloud.name, part.records["code"], part.labels)
                scores.include(cloud.name, own)
        return scores

    def _hold(self, cloud: Columns) -> None:
        """Keeps a part of the cloud, if one more is wanted and it has a point to score."""
        if len(self._parts) < _HELD_OUT_FILES:
            records = random_part(cloud, self._limit, BLOCK_VOXELS * self._model.voxel_size, [0])
            if (self._labels.of(cloud.name, records["code"]) >= 0).any():
                self._parts.append((cloud, records))
            else:
                cloud.drop_sample()
