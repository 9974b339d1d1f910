"""Scoring a model on labelled clouds."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing

from ..notices import notice_once_each
from .census import BLOCK_VOXELS
from .clouds import Cloud, Columns, Reading, Records, random_part
from .inference import Labeller, Report, quietly
from .labels import Labels
from .metrics import Scores
from .model import Segmenter, reading_for
from .neighbours import Neighbours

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
) -> Scores:
    """Scores the model on every point that is not hidden and whose code is in one of its classes.

    `votes`, `units`, `columns`, `exclude` and `precision` are as in `predict`.

    Args:
        neighbours: whether clouds that adjoin lend each other a margin.
        any_of: codes that may be any of several classes, as in the training setting.
    """
    reading = reading_for(model, units, columns, exclude)
    opened = [Columns(cloud, model.attributes, True, label_field, reading) for cloud in clouds]
    notice_once_each(remark for each in opened for remark in each.remarks())
    return scored(model, opened, votes, report, neighbours, any_of, precision)


def scored(
    model: Segmenter,
    opened: Sequence[Columns],
    votes: int,
    report: Report,
    neighbours: bool = True,
    any_of: Sequence[str] = (),
    precision: str = "float32",
) -> Scores:
    labels = Labels(model.classes, any_of)
    scores, labeller = Scores(model.classes), Labeller(model, votes, precision=precision)
    with closing(Neighbours(model, opened, range(len(opened)))) as survey:
        for at, cloud in enumerate(opened):
            own = Scores(model.classes)
            for part in labeller.label(cloud, survey.lent_to(at) if neighbours else (), report):
                labels.score(own, cloud.name, part.records["code"], part.labels)
            scores.include(cloud.name if cloud.source else f"cloud {at + 1}", own)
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
        self.clouds = [Columns(c, model.attributes, True, label_field, reading) for c in clouds]
        limit = _HELD_OUT_POINTS // min(len(clouds), _HELD_OUT_FILES)
        step = -(-len(clouds) // _HELD_OUT_FILES)
        self._parts: list[tuple[Columns, Records]] = []
        for at in sorted(range(len(clouds)), key=lambda at: at % step):  # Spread over the list.
            if len(self._parts) < _HELD_OUT_FILES:
                cloud = self.clouds[at]
                records = random_part(cloud, limit, BLOCK_VOXELS * model.voxel_size, [0])
                if (self._labels.of(cloud.name, records["code"]) >= 0).any():
                    self._parts.append((cloud, records))
                else:
                    cloud.drop_sample()
        if not self._parts:
            raise ValueError("no point of the --val files has a code of these classes")

    def score(self) -> Scores:
        scores, labeller = Scores(self._model.classes), Labeller(self._model)
        for cloud, records in self._parts:
            for part in labeller.label_part(cloud, records):
                self._labels.score(scores, cloud.name, part.records["code"], part.labels)
        return scores
