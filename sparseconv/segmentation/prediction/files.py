"""Labelling clouds and files."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...io import PointCloud, fields
from ...io.errors import explained
from ...io.files import destination, identity, real
from ...io.formats import label_paths
from ...io.las.editor import LasChanges
from ...io.source import open_cloud
from ...notices import notice, notice_once_each
from ..classes import NOISE, UNLABELLED
from ..data.clouds import Cloud, CloudReader, Records
from ..data.scratch import ScratchFile, zeros_on_disk
from ..data.units import parse_crs
from ..model.network import Segmenter, tiling_of
from ..tiling.neighbours import Neighbours
from .code_mapping import CodeMapping
from .inference import Predictor, Report, no_report
from .options import FIELDS, FOR_A_CLOUD, PredictOptions, with_keywords

CONFIDENCE = "confidence"
_SECOND_CONFIDENCE = "class_confidence"  # for a file whose own field holds whole numbers
HEIGHT = "HeightAboveGround"  # as PDAL names it
_KEPT = np.dtype([("row", "i8"), ("code", "i8")])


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
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} already exists; pass overwrite=True to replace it")
    mapping = CodeMapping(model, options)
    job = Job(model, Path(source), target, mapping)
    paths = [path for path in map(Path, neighbours) if identity(path) != identity(Path(source))]
    others = [open_for(model, path, options) for path in paths]
    notice_once_each(job.reader.remarks())
    target.parent.mkdir(parents=True, exist_ok=True)
    predictor = predictor_for(model, mapping, target.parent)
    clouds = [job.reader, *others]
    survey = Neighbours(tiling_of(model), clouds, [0], target.parent, options.one_survey)
    with closing(survey):
        count = job.run(predictor, survey.buffer_of(0), report)
    notice_unknown_codes(job.unknown)
    return count


def notice_unknown_codes(points: Counter[int]) -> None:
    if points:
        codes = ", ".join(map(str, sorted(points)[:10])) + ", ..." * (len(points) > 10)
        notice(
            f"{points.total():,} points keep codes that the model cannot write ({codes}); "
            "`replace_unknown=` labels them too"
        )


def predictor_for(model: Segmenter, mapping: CodeMapping, folder: Path) -> Predictor:
    is_ground = mapping.is_ground if mapping.needs_heights else None
    return Predictor(model, mapping.options, folder, is_ground)


def open_for(model: Segmenter, path: Path, options: PredictOptions) -> CloudReader:
    """A file that is to be labelled, or to give a buffer."""
    source = open_cloud(path, options.columns)
    field = _field_of_codes(source.fields, source.label_field(options.label_field))
    return CloudReader(source, model.attributes, options.keeps_some, field, options.reading(model))


def _field_of_codes(names: list[str], written: str) -> str | None:
    """Where a file's present codes are: in the field to be written, or else in a usual one."""
    usual = fields.find(names, "classification") or next(iter(fields.label_fields(names)), None)
    return written if written in names else usual


class Job:
    """A file and its labelled copy. Making one raises for what would fail after the work."""

    def __init__(self, model: Segmenter, source: Path, target: Path, mapping: CodeMapping) -> None:
        self._mapping, options = mapping, mapping.options
        if identity(target) == identity(source):
            raise ValueError(f"{target} is the input itself; give the output another name")
        if real(target) in map(real, label_paths(source)):
            raise ValueError(
                f"{target} would be read as the true labels of {source}; write elsewhere"
            )
        self.reader = open_for(model, source, options)
        assert self.reader.source is not None
        self.file, self.target, self._options = self.reader.source, target, options
        self.field = self.file.label_field(options.label_field)
        crs = parse_crs(options.crs) if options.las14 and options.crs is not None else None
        self._changes = LasChanges(options.las14, crs)
        self.height = HEIGHT if options.height_above_ground else None
        self.marked = dict.fromkeys(NOISE, 0)  # the points found to be noise, by its code
        self.probability = options.probability_field or (CONFIDENCE if options.confidence else None)
        try:
            self._check_output()
        except ValueError:
            is_default = options.confidence and not options.probability_field
            if not (is_default and fields.find(self.file.fields, CONFIDENCE)):
                raise
            self.probability = _SECOND_CONFIDENCE
            self._check_output()
        # Only a label field holds codes, and a research data set's prediction keeps none.
        present = self.file.empty.attributes.get(self.field)
        has_codes = present is not None and present.dtype.kind in "iuf"
        has_codes &= bool(fields.label_fields([self.field]))
        is_separate = self.file.is_for_scoring(target)
        self._keeps_unknown = has_codes and not is_separate and not options.replace_unknown
        self.unknown = Counter[int]()  # the points that keep an unknown code, by that code

    def run(self, predictor: Predictor, buffer: Iterable[Records], report: Report) -> int:
        self.target.parent.mkdir(parents=True, exist_ok=True)
        with self.file.decoding_once(self.target.parent):
            results = self._results(predictor, buffer, report)
            report("writing", 0, None)
            self.file.rewrite(self.target, results, self._changes)
        return self.reader.rows

    def _results(
        self, predictor: Predictor, buffer: Iterable[Records], report: Report
    ) -> dict[str, NDArray[Any]]:
        """The columns to write, by their fields."""
        results: dict[str, NDArray[Any]] = {}
        groundless = 0
        self._dtype = self._mapping.codes.dtype  # It widens if a code that is kept needs that.
        with closing(ScratchFile(_KEPT, self.target.parent)) as kept:
            for part in predictor.label(
                self.reader, buffer, report, partial(self._note_kept, kept)
            ):
                results, rows = results or self._blank_results(), part.records["row"]
                results[self.field][rows] = self._mapping.codes_of(part)
                if self.height:
                    heights = self._mapping.heights_of(part)
                    results[self.height][rows] = heights / self.reader.frame.up
                    groundless += int(np.isnan(heights).sum())
                if self.probability:
                    results[self.probability][rows] = part.probabilities
                for code in self.marked if self._options.mark_noise else ():
                    self.marked[code] += int(np.count_nonzero(part.noise == code))
            results = results or self._blank_results()
            for piece in kept.pieces():
                results[self.field][piece["row"]] = piece["code"]
                if self.probability:
                    results[self.probability][piece["row"]] = 0
        if groundless:
            notice(f"{self.file.path}: {groundless:,} points have no ground near, and no height")
        return results

    def _check_output(self) -> None:
        if self.probability and fields.find([self.field], self.probability):
            raise ValueError(
                f"the classes and their probabilities cannot both go in {self.field!r}"
            )
        if self.height and fields.find([self.field, self.probability or ""], self.height):
            raise ValueError(f"the heights go in {self.height!r}, so nothing else can")
        highest = self._mapping.codes.max(keepdims=True).clip(max(NOISE) * self._options.mark_noise)
        samples = {self.field: highest}
        samples |= {self.probability: np.array([0.5], np.float32)} if self.probability else {}
        self.file.check_output(self.target, samples, self._changes)
        if self.height:
            try:
                no_height = np.array([np.nan], np.float32)
                self.file.check_output(
                    self.target, samples | {self.height: no_height}, self._changes
                )
            except ValueError as error:
                raise ValueError(
                    f"{error}; heights need a field of floats, or a new one"
                ) from error

    def _note_kept(self, kept: ScratchFile, chunk: PointCloud, hidden: NDArray[np.bool_]) -> None:
        """Adds the rows of a chunk whose codes are to stay, and those codes."""
        field = _field_of_codes(self.file.fields, self.field)
        if field is None or not (self._keeps_unknown or self._options.keeps_some or hidden.any()):
            return
        with explained(str(self.file.path)):
            codes = chunk.labels(field)
        stays = hidden | self._options.stay(codes)
        if self._keeps_unknown:
            is_unknown = self._mapping.are_unknown(codes) & ~stays
            found, counts = np.unique(codes[is_unknown], return_counts=True)
            self.unknown.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
            stays |= is_unknown
        if stays.any():
            entries = np.empty(stays.sum(), _KEPT)
            entries["row"], entries["code"] = (
                self.reader.rows + np.flatnonzero(stays),
                codes[stays],
            )
            kept.append(entries)
            if not fields.holds(self._dtype, codes[stays]):
                self._dtype = np.dtype(np.int64)

    def _blank_results(self) -> dict[str, NDArray[Any]]:
        types = {self.field: self._dtype}
        types |= {name: np.dtype("f4") for name in (self.probability, self.height) if name}
        rows, folder = self.reader.rows, self.target.parent
        results = {name: zeros_on_disk(rows, dtype, folder) for name, dtype in types.items()}
        if self.height:
            results[self.height][:] = np.nan  # Hidden points have none.
        return results
