"""Labelling clouds and files."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..io import PointCloud, fields
from ..io.files import destination
from ..io.kitti import label_paths
from ..io.source import open_cloud
from ..notices import notice_once_each
from .classes import NOISE, UNLABELLED, written_codes
from .clouds import Cloud, Columns, Records, among
from .inference import Labeller, Report, quietly
from .model import Segmenter, reading_for
from .neighbours import Neighbours
from .spool import Spool, zeros_on_disk

CONFIDENCE = "confidence"
_SECOND_CONFIDENCE = "class_confidence"  # for a file whose own field holds whole numbers
_KEPT = np.dtype([("row", "i8"), ("code", "i8")])


def predict(
    model: Segmenter,
    cloud: Cloud,
    *,
    votes: int = 1,
    units: str | None = None,
    columns: Sequence[str] | None = None,
    exclude: Sequence[int] = (),
) -> NDArray[np.int64]:
    """Each point's position among the model's classes, or -1 if it is hidden or not finite.

    Args:
        votes: how many rotations of the cloud to average over.
        units: of a cloud that records none, such as "ft", "m,ft" or "degrees".
        columns: a name for each column of text, a `.bin` or a plain array.
        exclude: codes of points to hide, as those that are withheld or classed as noise are.
    """
    opened = Columns(cloud, model.attributes, reading=reading_for(model, units, columns, exclude))
    notice_once_each(opened.remarks())
    parts = Labeller(model, votes).label(opened)
    found = [(part.records["row"].copy(), part.labels) for part in parts]
    result = np.full(opened.rows, UNLABELLED)
    for rows, labels in found:
        result[rows] = labels
    return result


def predict_file(
    model: Segmenter,
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    votes: int = 1,
    confidence: bool = False,
    label_field: str | None = None,
    overwrite: bool = False,
    report: Report = quietly,
    probability_field: str | None = None,
    units: str | None = None,
    columns: Sequence[str] | None = None,
    exclude: Sequence[int] = (),
    keep: Sequence[int] = (),
    only: Sequence[int] | None = None,
    mark_noise: bool = False,
    neighbours: Iterable[str | os.PathLike[str]] = (),
) -> int:
    """Writes `source` again as `target`, with each point's class code. Returns the points' count.

    Hidden points keep their codes. `votes`, `units`, `columns` and `exclude` are as in `predict`.

    Args:
        confidence: also write the chosen class's probability, in a field of that name. If the
            file has one that cannot hold it, the new field is `class_confidence`.
        probability_field: write that probability, in this field.
        label_field: where the codes go. By default, in the field with a usual name.
        keep: codes to leave as they are.
        only: the only codes to replace.
        mark_noise: give isolated low points the code 7, and isolated high ones 18.
        neighbours: other files of the survey. Those that adjoin `source` lend it a margin.
    """
    target = destination(target)
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} already exists; pass overwrite=True to replace it")
    chance = probability_field or confidence
    options = Options(label_field, chance, units, columns, exclude, keep, only, mark_noise)
    job = Job(model, Path(source), target, options)
    others = [open_for(model, Path(path), options) for path in neighbours]
    notice_once_each(job.columns.remarks())
    labeller = Labeller(model, votes, mark_noise, target.parent)
    with closing(Neighbours(model, [job.columns, *others], [0], target.parent)) as survey:
        return job.run(labeller, survey.lent_to(0), report)


@dataclass(frozen=True)
class Options:
    """Those of `predict_file`. `confidence` may name its field."""

    label_field: str | None
    confidence: bool | str
    units: str | None
    columns: Sequence[str] | None
    exclude: Sequence[int]
    keep: Sequence[int]
    only: Sequence[int] | None
    mark_noise: bool

    def __post_init__(self) -> None:
        if both := {*self.keep, *self.exclude}.intersection(self.only or ()):
            raise ValueError(f"code {min(both)} is both to be relabelled and to be left alone")


def open_for(model: Segmenter, path: Path, options: Options) -> Columns:
    """A file that is to be labelled, or to lend a margin."""
    source = open_cloud(path, options.columns)
    reading = reading_for(model, options.units, options.columns, options.exclude)
    needs_codes = bool(options.keep) or options.only is not None
    field = _field_of_codes(source.fields, source.label_field(options.label_field))
    return Columns(source, model.attributes, needs_codes, field, reading)


def _field_of_codes(names: list[str], written: str) -> str | None:
    """Where a file's present codes are: in the field to be written, or else in a usual one."""
    usual = fields.find(names, "classification") or next(iter(fields.label_fields(names)), None)
    return written if written in names else usual


class Job:
    """A file and its labelled copy. Making one raises for what would fail after the work."""

    def __init__(self, model: Segmenter, source: Path, target: Path, options: Options) -> None:
        if target.exists() and target.samefile(source):
            raise ValueError(f"{target} is the input itself; give the output another name")
        is_kitti = source.suffix.lower() == ".bin"
        if is_kitti and target.resolve() in map(Path.resolve, label_paths(source)):
            raise ValueError(
                f"{target} would be read as the true labels of {source}; write elsewhere"
            )
        self.columns = open_for(model, source, options)
        assert self.columns.source is not None
        self.file, self.target, self._options = self.columns.source, target, options
        self.field = self.file.label_field(options.label_field)
        self._codes = written_codes(model.classes)
        self.marked = dict.fromkeys(NOISE, 0)  # the points found to be noise, by its code
        self.chance = CONFIDENCE if options.confidence is True else options.confidence or None
        try:
            self._check_output()
        except ValueError:
            if options.confidence is not True or not fields.find(self.file.fields, CONFIDENCE):
                raise
            self.chance = _SECOND_CONFIDENCE
            self._check_output()

    def run(self, labeller: Labeller, lent: Iterable[Records], report: Report) -> int:
        self.target.parent.mkdir(parents=True, exist_ok=True)
        results: dict[str, NDArray[Any]] = {}
        self._dtype = self._codes.dtype  # It widens if a code that is kept needs that.
        with closing(Spool(_KEPT, self.target.parent)) as kept:
            for part in labeller.label(self.columns, lent, report, partial(self._note_kept, kept)):
                results, rows = results or self._blank_results(), part.records["row"]
                results[self.field][rows] = np.where(
                    part.noise, part.noise, self._codes[part.labels]
                )
                if self.chance:
                    results[self.chance][rows] = part.probabilities
                for code in self.marked:
                    self.marked[code] += int(np.count_nonzero(part.noise == code))
            results = results or self._blank_results()
            for piece in kept.pieces():
                results[self.field][piece["row"]] = piece["code"]
                if self.chance:
                    results[self.chance][piece["row"]] = 0
        report("writing", 0, None)
        self.file.rewrite(self.target, results)
        return self.columns.rows

    def _check_output(self) -> None:
        if self.chance and fields.find([self.field], self.chance):
            raise ValueError(
                f"the classes and their probabilities cannot both go in {self.field!r}"
            )
        highest = self._codes.max(keepdims=True).clip(max(NOISE) * self._options.mark_noise)
        chance = {self.chance: np.array([0.5], np.float32)} if self.chance else {}
        self.file.check_output(self.target, {self.field: highest} | chance)

    def _note_kept(self, kept: Spool, chunk: PointCloud, hidden: NDArray[np.bool_]) -> None:
        """Adds the rows of a chunk whose codes are to stay, and those codes."""
        keep, only = self._options.keep, self._options.only
        field = _field_of_codes(self.file.fields, self.field)
        if field is None or not (keep or only is not None or hidden.any()):
            return
        codes = chunk.labels(field)
        stays = hidden | among(codes, keep)
        if only is not None:
            stays |= ~among(codes, only)
        if stays.any():
            entries = np.empty(stays.sum(), _KEPT)
            entries["row"], entries["code"] = (
                self.columns.rows + np.flatnonzero(stays),
                codes[stays],
            )
            kept.append(entries)
            if not fields.holds(self._dtype, codes[stays]):
                self._dtype = np.dtype(np.int64)

    def _blank_results(self) -> dict[str, NDArray[Any]]:
        types = {self.field: self._dtype} | ({self.chance: np.dtype("f4")} if self.chance else {})
        rows, folder = self.columns.rows, self.target.parent
        return {name: zeros_on_disk(rows, dtype, folder) for name, dtype in types.items()}
